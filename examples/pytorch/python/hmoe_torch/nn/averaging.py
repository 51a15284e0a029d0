"""What the experts need under a wrapper that averages the other gradients over its ranks."""

import contextlib
import sys
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..ops.groups import Ranks, gather_objects, group_of, ranks_of
from ..ops.private import global_name, member

USE_THE_HOOK = 'load the model with DistributedConfig(..., ep_implementation="hmoe")'
_CONTRACT, _STATES = "torch.distributed._composable.contract", "torch.distributed._composable_state"
_FSDP, _DDP = "training under fully_shard", "training under DistributedDataParallel"
_NOT_FOR_FSDP = "replicate"  # fully_shard passes over a module that is registered under this name


@dataclass(frozen=True)
class Averaging:
    scale: float = 1.0  # for the experts' gradients, which are already a sum over their group's tokens
    copies: dist.ProcessGroup | None = None  # the wrapper's ranks that hold the same experts, if several


def average_over(
    ranks: Ranks, experts: nn.Module, group: dist.ProcessGroup, divisor: float | None = None
) -> Averaging:
    """For a wrapper that sums over `ranks`, and divides by `divisor` or else their number. Collective."""
    sharing, alike = ranks_of(group), [dist.get_rank()]
    if set(ranks) != set(sharing):
        place = sharing.index(dist.get_rank())
        everyone = gather_objects(group_of(sorted(ranks)), (dist.get_rank(), place, sharing))
        if len(alike := [rank for rank, theirs, _ in everyone if theirs == place]) < len(ranks):
            if not all(set(theirs) <= set(ranks) and len(theirs) == len(sharing) for *_, theirs in everyone):
                raise ValueError(
                    f"hmoe: gradients are averaged over ranks {list(ranks)}, but the experts are on ranks "
                    f"{list(sharing)}. Give the wrapper a group that holds whole groups of experts."
                )
    copies = group_of(alike) if len(alike) > 1 else None
    if copies is not None:
        for tensor in (*experts.parameters(), *experts.buffers()):
            dist.broadcast(tensor.data, alike[0], group=copies)
    return Averaging(len(alike) / (divisor or len(ranks)), copies)


def hide_from_fully_shard(experts: nn.Module, hidden: bool) -> None:
    """It would take every rank's experts for copies of one tensor, and keep a slice of each."""
    # Without these names, fully_shard takes the experts, and then it or their first call raises.
    with contextlib.suppress(RuntimeError):
        registry = vars(experts).setdefault(global_name(_CONTRACT, "REGISTRY_KEY", _FSDP), OrderedDict())
        if hidden:
            registry[_NOT_FOR_FSDP] = global_name(_CONTRACT, "RegistryItem", _FSDP)()
        else:
            registry.pop(_NOT_FOR_FSDP, None)


def _is_fully_shard_in_use() -> bool:
    """It gives each class of module that it shards a subclass."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and bool(fsdp.FSDPModule.__subclasses__())


class Wrappers:
    """The data-parallel wrappers around one module of experts."""

    def __init__(self, experts: nn.Module) -> None:
        self._experts = experts
        self._ddps: weakref.WeakKeyDictionary[nn.Module, Averaging] = weakref.WeakKeyDictionary()
        self._in_use: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._sharded_modules: list[weakref.ref[nn.Module]] = []
        self._fsdp_state: Any = None
        self._under_fsdp: dict[float | None, Averaging] = {}  # by the gradients' divisor, which users may set

    def add(self, ddp: DistributedDataParallel, model: nn.Module, group: dist.ProcessGroup) -> None:
        """Collective."""
        self._ddps[ddp] = average_over(ranks_of(ddp.process_group), self._experts, group)
        if isinstance(model, nn.ParameterList):  # from the composable `replicate`, which never calls it
            self._in_use.add(ddp)

    def note_call(self, group: dist.ProcessGroup, training: bool) -> None:
        """Collective in the first call under `fully_shard`."""
        self.averaging(group)
        if not (training or self._ddps):
            return
        active = member(DistributedDataParallel, "_get_active_ddp_module", _DDP)()
        if active is not None and active in self._ddps:
            self._in_use.add(active)
        elif active is not None and self._experts in active.modules():
            raise ValueError(
                "hmoe: this DistributedDataParallel has not seen the experts split, and would mix them. "
                "Swap the blocks, or copy the wrapper's module, first; and wrap the model afterwards."
            )

    def averaging(self, group: dist.ProcessGroup) -> Averaging:
        """A wrapper in use averages all gradients, those of calls that went around it too."""
        for ddp in self._in_use:
            return self._ddps[ddp]
        if (state := self._enclosing_fsdp_state()) is None:
            return Averaging()
        fsdp = member(state, "_fsdp_param_groups", _FSDP)[0]
        divisor = member(fsdp, "gradient_divide_factor", _FSDP)
        if divisor not in self._under_fsdp:
            ranks = tuple(member(fsdp, "mesh_info", _FSDP).mesh.mesh.flatten().tolist())
            self._under_fsdp[divisor] = average_over(ranks, self._experts, group, divisor)
        return self._under_fsdp[divisor]

    def compute_dtype(self) -> torch.dtype | None:
        """That of `fully_shard`'s mixed precision, which does not cast parameters that it passes over."""
        state = self._enclosing_fsdp_state()
        dtype = None if state is None else member(state, "_mp_policy", _FSDP).param_dtype
        return None if dtype == torch.float32 else dtype

    def _enclosing_fsdp_state(self) -> Any:
        """That of the nearest module around the experts whose parameters `fully_shard` manages, or None."""
        if not _is_fully_shard_in_use():
            return None
        states = global_name(_STATES, "_module_state_mapping", _FSDP)
        if (sharded := states.keyrefs()) != self._sharded_modules:
            self._fsdp_state = self._find_fsdp_state(list(states))
            self._sharded_modules = sharded
        return self._fsdp_state

    def _find_fsdp_state(self, candidates: list[nn.Module]) -> Any:
        from torch.distributed.fsdp import FSDPModule

        inside, around = set(self._experts.modules()), []
        for module in candidates:
            if not isinstance(module, FSDPModule) or inside.isdisjoint(tree := set(module.modules())):
                continue
            state = member(module, "_get_fsdp_state", _FSDP)()
            groups = member(state, "_fsdp_param_groups", _FSDP)
            parameters = [each for group in groups for each in member(group, "fsdp_params", _FSDP)]
            if any(member(each, "_module_info", _FSDP).module in inside for each in parameters):
                raise ValueError(
                    "hmoe: fully_shard has split a rank's experts. Build the layer first, and apply "
                    f"fully_shard only to modules around the experts; or {USE_THE_HOOK}."
                )
            around += [(len(tree), state)] if groups else []
        return min(around, key=lambda entry: entry[0])[1] if around else None
