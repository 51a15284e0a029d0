"""Tells PyTorch's tools that a module holds one rank's experts, and is no copy of its peers'.

The parameters stay plain tensors, so optimizers and kernels take them as they are.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from . import _averaging as averaging
from ._averaging import NO_AVERAGING, Averaging
from ._backward import ScaleGradient, depending_on, summing_gradients
from ._dispatcher import Dispatcher, live_dispatchers
from ._gradients import ExpertGradient, mark
from ._place import hidden_from_modes
from ._shard import SAVE_WHOLE, ExpertShard, Part, take_part

_ATTRIBUTE = "_hmoe_held"
_FORMAT_KEY, _FORMAT = "hmoe_format", 2  # in a state_dict's metadata; version 1 wrote no such key

live_held: weakref.WeakSet["HeldExperts"] = weakref.WeakSet()


class HeldExperts:
    """`common` names the module's tensors that all experts use, and which are the same on every rank."""

    def __init__(self, module: nn.Module, common: Sequence[str] = ()) -> None:
        self.__setstate__({"module": module, "dispatcher": None, "common": common})
        module.__dict__[_ATTRIBUTE] = self
        module.register_state_dict_post_hook(_label_state)
        module.register_load_state_dict_pre_hook(_take_own_state)
        averaging.hide_from_fully_shard(module, True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is under no wrapper until it is wrapped."""
        return {"module": self.module, "dispatcher": self.dispatcher, "common": self.common}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module: nn.Module = state["module"]
        self.dispatcher: Dispatcher | None = state["dispatcher"]
        self.common: Sequence[str] = state["common"]
        self.under_ddp: weakref.WeakKeyDictionary[nn.Module, Averaging] = weakref.WeakKeyDictionary()
        self._wrapped_modules: list[weakref.ref[nn.Module]] = []
        self._fsdp_state: Any = None
        self._under_fsdp: dict[float | None, Averaging] = {}  # by the gradients' divisor, which users may set
        self._called_ddp: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        live_held.add(self)

    def bind(self, dispatcher: Dispatcher) -> None:
        if dispatcher is not self.dispatcher:
            self.dispatcher = dispatcher
            averaging.hide_from_fully_shard(self.module, self.group is not None)

    def retire(self) -> None:
        """A module around this one has taken over."""
        del self.module.__dict__[_ATTRIBUTE]
        live_held.discard(self)

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The ranks over which the experts are split; None if this one has them all."""
        dispatcher = self.dispatcher or self._only_fitting_dispatcher()
        group = None if dispatcher is None else dispatcher._group
        return group if group is not None and group.size() > 1 else None

    def _only_fitting_dispatcher(self) -> Dispatcher | None:
        """Experts outside a layer meet their dispatcher in their first call, but may be saved before it."""
        count = len(next(self.module.parameters()))
        fitting = {(d._group, d.experts): d for d in live_dispatchers if len(d._local_experts) == count}
        if len(fitting) > 1:
            raise ValueError(
                f"hmoe: several dispatchers give this rank {count} experts, so it is unclear which experts "
                f"{type(self.module).__name__} holds. Give it dispatcher=..., or put it in an MoE."
            )
        self.dispatcher = next(iter(fitting.values()), None)
        return self.dispatcher

    def tensors(self) -> dict[str, Tensor]:
        """Those that differ from rank to rank, by name."""
        if self.group is None:
            return {}
        named = (
            *self.module.named_parameters(remove_duplicate=False),
            *self.module.named_buffers(remove_duplicate=False),
        )
        return {
            name: each for name, each in named if name not in self.common and not isinstance(each, DTensor)
        }

    def parameters(self) -> list[nn.Parameter]:
        return [tensor for tensor in self.tensors().values() if isinstance(tensor, nn.Parameter)]

    def _experts(self) -> Part:
        assert self.dispatcher is not None
        held = self.dispatcher._local_experts
        return Part(held[0] if held else 0, len(held), self.dispatcher.experts)

    def has_row_per_expert(self, tensor: Tensor) -> bool:
        """Whether the tensor and all the parameters do, so that they are rows of the whole model's."""
        rows = (self._experts().length,)
        return all(each.shape[:1] == rows for each in (tensor, *self.parameters()))

    def _part_of(self, tensor: Tensor) -> tuple[Part, torch.Size]:
        """Rows of experts are part of a tensor with all rows. Anything else gets a dimension for the rank."""
        experts, group = self._experts(), self.group
        assert group is not None and self.dispatcher is not None
        if self.dispatcher._placement is not None:
            raise ValueError(
                "hmoe: experts are saved and loaded in the even placement; move them there, and set it first."
            )
        if self.has_row_per_expert(tensor):
            return experts, torch.Size([experts.total, *tensor.shape[1:]])
        return Part(group.rank(), 1, group.size()), torch.Size([group.size(), *tensor.shape])

    def shard(self, tensor: Tensor) -> ExpertShard:
        """It shares the tensor's memory."""
        part, whole_shape = self._part_of(tensor)
        local = tensor.detach().as_subclass(Tensor)
        local = local if tensor.dim() == len(whole_shape) else local.unsqueeze(0)
        mesh = DeviceMesh.from_group(self.group, "cuda" if tensor.is_cuda else "cpu")
        return ExpertShard(local, mesh, part.first, part.total)

    def own_part(self, name: str, stored: Tensor, like: Tensor) -> Tensor:
        part, whole_shape = self._part_of(like)
        return take_part(name, stored, part, like.shape, whole_shape)

    def refuse_unlabelled(self, key: str, stored: Tensor, like: Tensor) -> None:
        """Raises if a stored tensor holds one rank's experts without saying which."""
        plain = isinstance(like, nn.Parameter) and not isinstance(stored, DTensor)
        if plain and stored.shape == like.shape != self._part_of(like)[1]:
            raise ValueError(
                f"hmoe: {key} holds one rank's experts, and does not say which. Load the whole model's "
                f"tensors or this rank's own state_dict(), or save with {SAVE_WHOLE}."
            )

    def run(self, experts: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """`experts(rows)`, with the parameters' gradients in step with the wrapper's, if there is one."""
        wrapper = self._averaging()
        training = torch.is_grad_enabled()
        cast = torch.autocast(rows.device.type, wrapper.dtype) if wrapper.dtype else contextlib.nullcontext()
        if not training or (group := self.group) is None:
            with cast:
                return experts(rows)
        # Both scales are looked up in the backward pass, since a wrapper's first call may be yet to come.
        rows = ScaleGradient.apply(rows, lambda: 1 / self._averaging().scale, None)
        with cast, summing_gradients(self.module, self.common, group):
            output = experts(rows)
            if len(rows) == 0 or not output.requires_grad:
                output = depending_on(output, rows, self.module)
        return ScaleGradient.apply(output, lambda: self._averaging().scale, self._finish_gradients)

    @torch.compiler.disable
    def _averaging(self) -> Averaging:
        if self.group is None:
            return NO_AVERAGING
        with hidden_from_modes():
            return self._ddp_averaging() or self._fsdp_averaging() or NO_AVERAGING

    def _ddp_averaging(self) -> Averaging | None:
        """A wrapper in use averages all gradients, those of calls that went around it too."""
        active = DistributedDataParallel._get_active_ddp_module()
        if active is not None and active in self.under_ddp:
            self._called_ddp.add(active)
            return self.under_ddp[active]
        if active is not None and self.parameters() and self.module in active.modules():
            raise ValueError(
                "hmoe: this DistributedDataParallel has not seen the experts split, and would mix them. "
                "Swap the blocks, or copy the wrapper's module, first; and wrap the model afterwards."
            )
        for ddp, found in self.under_ddp.items():
            # The composable `replicate` wraps a list of the parameters, which is never called.
            if ddp in self._called_ddp or isinstance(ddp.module, nn.ParameterList):
                return found
        return None

    def _fsdp_averaging(self) -> Averaging | None:
        if (wrapped := averaging.wrapped_modules()) != self._wrapped_modules:
            self._fsdp_state = averaging.enclosing_fsdp_state(self.module)
            self._wrapped_modules = wrapped
        if self._fsdp_state is None:
            return None
        fsdp, dtype = self._fsdp_state._fsdp_param_group, self._fsdp_state._mp_policy.param_dtype
        divisor = getattr(fsdp, "gradient_divide_factor", None)
        if divisor not in self._under_fsdp:
            ranks = tuple(fsdp.mesh_info.mesh.mesh.flatten().tolist())
            dtype = None if dtype == torch.float32 else dtype
            self._under_fsdp[divisor] = averaging.average_over(ranks, self.module, self.group, divisor, dtype)
        return self._under_fsdp[divisor]

    def _finish_gradients(self) -> None:
        """After the backward pass, so that replicas take the parameters in one order whichever got rows."""
        replicas = self._averaging().replicas
        for name, parameter in self.module.named_parameters():
            if not parameter.requires_grad or isinstance(parameter, DTensor):
                continue
            if replicas is not None:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dist.all_reduce(parameter.grad.div_(replicas.size()), group=replicas)
            if (
                name not in self.common
                and parameter.grad is not None
                and not isinstance(parameter.grad, ExpertGradient)
            ):
                parameter.grad = mark(parameter.grad, self.group)


def held_by(module: nn.Module) -> HeldExperts | None:
    return module.__dict__.get(_ATTRIBUTE)


def held_within(model: nn.Module) -> Iterator[HeldExperts]:
    return (held for module in model.modules() if (held := held_by(module)) is not None)


def expert_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Those whose gradients already cover every rank's tokens, and so must not be summed over the ranks."""
    return [parameter for held in held_within(model) for parameter in held.module.parameters()]


def _tensors_in(
    state: dict[str, Any], prefix: str, module: nn.Module
) -> Iterator[tuple[HeldExperts, str, Tensor]]:
    if (held := held_by(module)) is None:
        return
    for name, tensor in held.tensors().items():
        # Wrappers for checkpointing leave their own name out of the keys.
        for key in {prefix + name, prefix + name.replace("_checkpoint_wrapped_module.", "")}:
            if isinstance(state.get(key), Tensor):
                yield held, key, tensor


def _label_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    for held, key, _ in _tensors_in(state, prefix, module):
        metadata[_FORMAT_KEY] = _FORMAT
        # With `keep_vars` the caller wants the parameters themselves.
        if not isinstance(state[key], nn.Parameter):
            state[key] = held.shard(state[key])


def _take_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Takes the rank's own shard, the whole model's tensor, or version 1's plain tensor of its experts."""
    for held, key, tensor in _tensors_in(state, prefix, module):
        # Version 1 may have lost its metadata, as in a safetensors file, but then it holds no Parameter.
        from_named_parameters = not metadata.get("version") and isinstance(state[key], nn.Parameter)
        if _FORMAT_KEY in metadata or from_named_parameters:
            held.refuse_unlabelled(key, state[key], tensor)
        state[key] = held.own_part(key, state[key], tensor)
