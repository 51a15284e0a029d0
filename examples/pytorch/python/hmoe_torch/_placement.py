"""Which experts each rank holds, and tables made from loads. All of it is local."""

import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

Loads: TypeAlias = Tensor | Sequence[float]  # by expert, summed over all ranks


def host_module() -> Any:
    return importlib.import_module("._host", __package__)


@dataclass(frozen=True)
class Placement:
    """The expert in each slot of each rank. An expert in several slots has replicas. It can be pickled."""

    experts: int
    experts_of_rank: Sequence[Sequence[int]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "experts_of_rank", tuple(tuple(held) for held in self.experts_of_rank))
        host_module().check_placement(self)

    @staticmethod
    def even(experts: int, ranks: int) -> "Placement":
        """The default: consecutive, near-equal runs."""
        return Placement(experts, host_module().even_placement(experts, ranks))


@dataclass(frozen=True, kw_only=True)
class Balance:
    """The fields of `hmoe::balance_options`."""

    slots: int = 0
    groups: int = 1
    min_replicas: int = 1
    tolerance: float = 0.02
    planned_only: bool = False


def _floats(loads: Loads) -> list[float]:
    if isinstance(loads, Tensor) and loads.dim() != 1:
        raise ValueError(f"hmoe: loads has the shape {list(loads.shape)}; it must have 1 dimension.")
    return [float(load) for load in (loads.tolist() if isinstance(loads, Tensor) else loads)]


def balanced_placement(
    loads: Loads,
    nodes: Sequence[int],
    options: Balance = Balance(),  # noqa: B008 (it is frozen)
) -> Placement:
    """Replicates hot experts and spreads the slots. `nodes` has a label for each rank's node."""
    return Placement(len(loads), host_module().balanced_placement(_floats(loads), list(nodes), options))


def rebalanced_placement(
    loads: Loads,
    nodes: Sequence[int],
    current: Placement,
    options: Balance = Balance(),  # noqa: B008 (it is frozen)
) -> Placement:
    """As `balanced_placement`, but changes few of the slots of `current`."""
    lists = host_module().rebalanced_placement(_floats(loads), list(nodes), current, options)
    return Placement(current.experts, lists)


def placement_without(table: Placement, lost: Iterable[int]) -> Placement:
    """The other ranks, numbered in order, with their slots. Raises, naming the experts, if some are gone."""
    return Placement(table.experts, host_module().placement_without(table, list(lost)))


def placement_with(table: Placement, new_ranks: int) -> Placement:
    """The table with more ranks after the last, which have no slots."""
    return Placement(table.experts, host_module().placement_with(table, new_ranks))


def rank_loads(loads: Loads, table: Placement) -> list[float]:
    """Each rank's load, when an expert's is split equally among its slots."""
    return host_module().rank_loads(_floats(loads), table)


def experts_to_move(before: Placement, after: Placement) -> int:
    """How many experts' weights `move_experts` would send between ranks."""
    return host_module().experts_to_move(before, after)
