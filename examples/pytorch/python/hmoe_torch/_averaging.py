"""What the experts need under a wrapper that averages the other gradients over its ranks."""

import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem
from torch.distributed._composable_state import _get_module_state, _module_state_mapping

from ._groups import Ranks, gather_objects, group_of, ranks_of

USE_THE_HOOK = 'load the model with DistributedConfig(..., ep_implementation="hmoe")'
_NOT_FOR_FSDP = "replicate"  # fully_shard passes over a module that is registered under this name


@dataclass(frozen=True)
class Averaging:
    scale: float = 1.0  # for the experts' gradients, which are already a sum over their group's tokens
    replicas: dist.ProcessGroup | None = None  # the wrapper's ranks that hold the same experts, if several
    dtype: torch.dtype | None = None  # in which the wrapper computes, if not the parameters' own


NO_AVERAGING = Averaging()


def average_over(
    ranks: Ranks,
    experts: nn.Module,
    group: dist.ProcessGroup | None,
    divisor: float | None = None,
    dtype: torch.dtype | None = None,
) -> Averaging:
    """For a wrapper that sums over `ranks`, and divides by `divisor` or else their number. Collective."""
    sharing = (dist.get_rank(),) if group is None else ranks_of(group)
    copies = [dist.get_rank()]
    if set(ranks) != set(sharing):
        place = sharing.index(dist.get_rank())
        everyone = gather_objects(group_of(sorted(ranks)), (dist.get_rank(), place, sharing))
        if len(copies := [rank for rank, theirs, _ in everyone if theirs == place]) < len(ranks):
            if not all(set(theirs) <= set(ranks) and len(theirs) == len(sharing) for *_, theirs in everyone):
                raise ValueError(
                    f"hmoe: gradients are averaged over ranks {list(ranks)}, but the experts are on ranks "
                    f"{list(sharing)}. Give the wrapper a group that holds whole groups of experts."
                )
    replicas = group_of(copies) if len(copies) > 1 else None
    if replicas is not None:
        for tensor in (*experts.parameters(), *experts.buffers()):
            dist.broadcast(tensor.data, copies[0], group=replicas)
    return Averaging(len(copies) / (divisor or len(ranks)), replicas, dtype)


def hide_from_fully_shard(experts: nn.Module, hidden: bool) -> None:
    """It would take every rank's experts for copies of one tensor, and keep a slice of each."""
    registry = experts.__dict__.setdefault(REGISTRY_KEY, OrderedDict())
    if hidden:
        registry[_NOT_FOR_FSDP] = RegistryItem()
    else:
        registry.pop(_NOT_FOR_FSDP, None)


def wrapped_modules() -> list[weakref.ref[nn.Module]]:
    """Changes whenever `fully_shard` is applied."""
    return _module_state_mapping.keyrefs()


def enclosing_fsdp_state(experts: nn.Module) -> Any:
    """That of the nearest module around the experts whose parameters `fully_shard` manages, or None."""
    inside = set(experts.modules())
    around = []
    for module in list(_module_state_mapping):
        state, tree = _get_module_state(module), set(module.modules())
        if inside.isdisjoint(tree) or (group := getattr(state, "_fsdp_param_group", None)) is None:
            continue
        if any(parameter._module_info.module in inside for parameter in group.fsdp_params):
            raise ValueError(
                "hmoe: fully_shard has split a rank's experts. Build the layer first, and apply fully_shard "
                f"only to modules around the experts; or {USE_THE_HOOK}."
            )
        around.append((len(tree), state))
    return min(around, key=lambda entry: entry[0])[1] if around else None
