"""Splits the experts of a transformers model that is already in memory. transformers is not imported."""

import os
import re
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...nn.casting import apply_sparing
from ...nn.checks import channel_for
from ...nn.held import held_by, held_within
from ...nn.holding import hold
from ...nn.split_tensor import keep_rows
from ...nn.state import refuse_unlabelled
from ...ops.dispatcher import Dispatcher
from ...ops.private import member
from .experts_call import ExpertsCall

# Within a block: what version 1 of the state_dict called a tensor, and what transformers does.
_VERSION_1_NAMES = {
    "experts.gate_up": "experts.gate_up_proj",
    "experts.down": "experts.down_proj",
    "bias": "gate.e_score_correction_bias",
}
_VERSION_1_MODULES = {"router": "gate", "shared_expert": "shared_experts"}


def swap_moe_blocks(
    model: nn.Module, max_tokens: int | None = None, *, check_weights: bool = True, **options: Any
) -> Dispatcher:
    """Leaves each rank its own experts of each MoE block, and sends tokens to them with hmoe. Collective.

    The model keeps its modules, parameter objects and names. `options` go to the `Dispatcher` that the layers
    share, which is returned. Without `max_tokens` it grows as needed. The model may be on the meta device.
    `check_weights` is as for `MoE`.
    """
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError(
            "hmoe: this job has several ranks but no process group yet, so each would keep all experts. "
            "Call init_process_group, or make the TrainingArguments, before swap_moe_blocks."
        )
    found = _find_experts(model)
    dispatchers: dict[int, Dispatcher] = {}
    for name, experts in found.items():
        _check_splittable(name, experts)
    for experts in found.values():
        if experts.num_experts not in dispatchers:
            dispatchers[experts.num_experts] = _dispatcher_for(experts, max_tokens, options)
    for number, (name, experts) in enumerate(found.items()):
        path, _, child = name.rpartition(".")
        block, dispatcher = model.get_submodule(path), dispatchers[experts.num_experts]
        routers = _routers_in(block, child)
        if number == 0:  # it watches the rest of the model too
            routers = [f"{path}.{each}".removeprefix(".") for each in routers]
        _split(experts, dispatcher)
        watched = model if number == 0 else block
        experts.hmoe_channel = channel_for(dispatcher.engine, experts, watched, routers, check_weights)
        block.register_load_state_dict_pre_hook(partial(_check_or_migrate, child))
        _keep_biases_in_float32(block, experts)
    return next(iter(dispatchers.values()))


def _routers_in(block: nn.Module, child: str) -> list[str]:
    """The prefixes of the block's other members that have a weight for each expert."""
    count = block.get_submodule(child).num_experts
    names = (name for name, parameter in block.named_parameters() if parameter.shape[:1] == (count,))
    members = {name.partition(".")[0] + ("." if "." in name else "") for name in names}
    return sorted(members - {f"{child}."})


def _find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Those that the expert-parallel plan names, and any others with transformers' experts interface."""
    planned = {
        id(module)
        for owner in model.modules()
        if hasattr(owner, "base_model_prefix") and (plan := member(owner, "_ep_plan", "swap_moe_blocks"))
        for name, module in owner.named_modules()
        if plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)) == "ep_dispatch_experts"
    }
    found = {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "num_experts")
        and (id(module) in planned or hasattr(module, "_is_expert_parallel"))
    }
    if not found:
        raise ValueError(
            f"hmoe: {type(model).__name__} has no experts that transformers can split over ranks. "
            "For a model of your own, use MoE."
        )
    return found


def _check_splittable(name: str, experts: nn.Module) -> None:
    if held_by(experts) is not None or any(isinstance(p, DTensor) for p in experts.parameters()):
        raise ValueError(f"hmoe: {name} is already split over ranks. Swap once, and before fully_shard.")
    for key, parameter in experts.named_parameters():
        if not _has_a_row_per_expert(experts, key, parameter) and parameter.dim() > 1:
            raise ValueError(
                f"hmoe: {name}.{key} has the shape {list(parameter.shape)}, not a row for each of the "
                f"{experts.num_experts} experts, so it cannot be split."
            )


def _has_a_row_per_expert(experts: nn.Module, name: str, tensor: Tensor) -> bool:
    """A submodule's vector, such as a norm's weight, serves all experts, however long it is."""
    return tensor.shape[:1] == (experts.num_experts,) and (tensor.dim() > 1 or "." not in name)


def _dispatcher_for(experts: nn.Module, max_tokens: int | None, options: dict[str, Any]) -> Dispatcher:
    """The dispatcher follows the first tokens if the configuration has other names for their shape."""
    config, weight = getattr(experts, "config", None), next(experts.parameters())
    top_k = getattr(config, "num_experts_per_tok", None)
    return Dispatcher(
        experts=experts.num_experts,
        top_k=top_k if isinstance(top_k, int) else 1,
        hidden=getattr(config, "hidden_size", 1),
        max_tokens=max_tokens,
        dtype=weight.dtype if weight.dtype in (torch.bfloat16, torch.float16) else torch.float32,
        device="cpu" if weight.is_meta else weight.device,
        **options,
    )


def _split(experts: nn.Module, dispatcher: Dispatcher) -> None:
    own, layout = dispatcher.local_experts, dispatcher.engine.layout
    common = []
    for name, tensor in (*experts.named_parameters(), *experts.named_buffers()):
        if not _has_a_row_per_expert(experts, name, tensor):
            common.append(name)
        elif dispatcher.size > 1:
            keep_rows(tensor, layout, lambda whole: whole[own])
    experts.num_experts = len(own)
    held = hold(experts, dispatcher.engine, common)
    held.whole_samples = held.earlier_samples
    experts.forward = ExpertsCall(experts, experts.forward, dispatcher)


def _keep_biases_in_float32(block: nn.Module, experts: nn.Module) -> None:
    """A routing bias is a buffer, or has a name of its own; a product's is just `bias`."""
    inside = set(experts.modules())
    for module in (each for each in block.modules() if each not in inside):
        names = [name for name, _ in module.named_buffers(recurse=False) if "bias" in name]
        names += [
            name for name, _ in module.named_parameters(recurse=False) if "bias" in name and name != "bias"
        ]
        if names:
            vars(module)["_apply"] = partial(apply_sparing, module, names)


def _check_or_migrate(child: str, block: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Version 1 had other names, so a plain tensor of one rank's experts under today's is never from it."""
    if prefix + "experts.gate_up" in state:
        _migrate_version_1(state, prefix)
        return
    for held in held_within(getattr(block, child)):
        for name, own in held.tensors().items():
            if isinstance(stored := state.get(key := f"{prefix}{child}.{name}"), Tensor) and held.group:
                refuse_unlabelled(held, key, stored, own)


def _migrate_version_1(state: dict[str, Any], prefix: str) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        name = key.removeprefix(prefix)
        module, dot, rest = name.partition(".")
        renamed = _VERSION_1_NAMES.get(name) or _VERSION_1_MODULES.get(module, module) + dot + rest
        state[prefix + renamed] = state.pop(key)
