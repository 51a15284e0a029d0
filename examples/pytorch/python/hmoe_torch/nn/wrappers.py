"""Steps in when a data-parallel wrapper is put around experts, before it can overwrite them."""

import functools
import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ..ops.private import member
from .averaging import USE_THE_HOOK
from .comm_hooks import CommHook, checking_scale
from .held import HeldExperts, held_within, live_held


@functools.cache
def install() -> None:
    register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    if model is None or not live_held:
        return
    if isinstance(wrapper, DistributedDataParallel) and name == "module":
        _keep_out_of(wrapper, model)
    elif name == "_fsdp_wrapped_module" and any(held.group for held in held_within(model)):
        raise ValueError(
            "hmoe: FullyShardedDataParallel would mix the ranks' experts. "
            f"Use fully_shard or DistributedDataParallel, or {USE_THE_HOOK}."
        )


def _keep_out_of(ddp: DistributedDataParallel, model: nn.Module) -> None:
    """DDP sets its module after it has read what to ignore, and before it broadcasts and makes buckets."""
    if not (found := _held_in(model)):
        return
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    for held in found:
        own = {id(tensor) for tensor in held.tensors().values()}
        _require_all_or_none_ignored(
            ddp, [n for n, p in named if id(p) in own and isinstance(p, nn.Parameter)]
        )
        for name in (name for name, tensor in named if id(tensor) in own):
            ddp.parameters_to_ignore |= {name, f".{name}"}  # as its buckets name the root's own parameters
        held.wrappers.add(ddp, model, held.group)
    ignored = {id(tensor) for name, tensor in named if name in ddp.parameters_to_ignore}
    if not any(p.requires_grad and id(p) not in ignored for p in model.parameters()):
        raise ValueError(
            "hmoe: only experts train in this model, so DistributedDataParallel has nothing to average. "
            "Leave it out, and divide the loss by the number of ranks."
        )
    averaged = member(ddp, "_module_parameters", "training under DistributedDataParallel")
    averaged[:] = [p for p in averaged if id(p) not in ignored]
    ddp.register_comm_hook = functools.partial(_register_checked, weakref.ref(ddp))


def _register_checked(wrapper: weakref.ref[DistributedDataParallel], state: object, hook: CommHook) -> None:
    if (ddp := wrapper()) is not None:
        checked = checking_scale(hook, ddp.process_group) if callable(hook) else hook
        type(ddp).register_comm_hook(ddp, state, checked)


def _require_all_or_none_ignored(ddp: DistributedDataParallel, names: list[str]) -> None:
    left = [name for name in names if name not in ddp.parameters_to_ignore]
    if 0 < len(left) < len(names):
        raise ValueError(
            f"hmoe: DistributedDataParallel ignores some of the experts' parameters, but not {left}. "
            "If every rank has the same values in those, name them in MoE(..., common=...)."
        )


def _held_in(model: nn.Module) -> list[HeldExperts]:
    """In the model's order, which is the same on all ranks."""
    found = list(held_within(model))
    if isinstance(model, nn.ParameterList):  # from the composable `replicate`
        owners = {id(p): held for held in live_held for p in held.module.parameters()}
        found = list(dict.fromkeys(owners[id(p)] for p in model if id(p) in owners))
    return [held for held in found if held.group is not None]
