"""Which experts each rank holds, and tables made from loads. All of it is local."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from .place import compiled_module

Loads: TypeAlias = Tensor | Sequence[float]  # by expert, summed over all ranks


def _host() -> Any:
    return compiled_module("cpu")


@dataclass(frozen=True)
class Placement:
    """The expert in each slot of each rank. An expert in several slots has replicas. It can be pickled."""

    experts: int
    experts_of_rank: Sequence[Sequence[int]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "experts_of_rank", tuple(tuple(held) for held in self.experts_of_rank))
        _host().check_placement(self)

    @staticmethod
    def even(experts: int, ranks: int) -> "Placement":
        """The default: consecutive, near-equal runs."""
        return Placement(experts, _host().even_placement(experts, ranks))


@dataclass(frozen=True)
class Layout:
    """A placement as one rank sees it. Compiled graphs compare and store it, so it only names its engine."""

    placement: Placement
    rank: int
    engine_key: float

    @property
    def experts(self) -> Sequence[int]:
        """The one in each of this rank's slots."""
        return self.placement.experts_of_rank[self.rank]

    @property
    def total(self) -> int:
        return self.placement.experts

    @property
    def ranks(self) -> int:
        return len(self.placement.experts_of_rank)

    @property
    def has_replicas(self) -> bool:
        return sum(map(len, self.placement.experts_of_rank)) > self.total

    @cached_property
    def is_even(self) -> bool:
        return self.placement == Placement.even(self.total, self.ranks)

    def matches(self, other: "Layout") -> bool:
        return self is other or (self.rank == other.rank and self.placement == other.placement)

    @cached_property
    def first_slots(self) -> list[list[int]]:
        """By rank, the slots whose expert is in no earlier slot. Together they hold each expert once."""
        first: dict[int, tuple[int, int]] = {}
        return [
            [
                slot
                for slot, expert in enumerate(held)
                if first.setdefault(expert, (rank, slot)) == (rank, slot)
            ]
            for rank, held in enumerate(self.placement.experts_of_rank)
        ]


@dataclass(frozen=True, kw_only=True)
class Balance:
    """The fields of `hmoe::balance_options`."""

    slots: int = 0
    groups: int = 1
    min_replicas: int = 1
    tolerance: float = 0.02
    planned_only: bool = False


class RebalanceReport(NamedTuple):
    """How near a rebalance came to a table made from scratch. Loads are as `rank_loads` gives them."""

    within_tolerance: bool  # if not, `balanced_placement` does better, but moves most experts
    busiest_load: float
    busiest_from_scratch: float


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
    return Placement(len(loads), _host().balanced_placement(_floats(loads), list(nodes), options))


def rebalanced_placement(
    loads: Loads,
    nodes: Sequence[int],
    current: Placement,
    options: Balance = Balance(),  # noqa: B008 (it is frozen)
    *,
    return_report: bool = False,
) -> Any:
    """As `balanced_placement`, but changes few of the slots of `current`, and so may miss the tolerance.

    With `return_report` it gives a `RebalanceReport` too, which says whether it did.
    """
    lists, *report = _host().rebalanced_placement(_floats(loads), list(nodes), current, options)
    table = Placement(current.experts, lists)
    return (table, RebalanceReport(*report)) if return_report else table


def shadowed_placement(loads: Loads, base: Placement, costs: object) -> Placement:
    """`costs` has the fields of `hmoe::shadow_options`, with `nodes` for its topology."""
    return Placement(base.experts, _host().shadowed_placement(_floats(loads), base, costs))


def placement_without(table: Placement, lost: Iterable[int]) -> Placement:
    """The other ranks, numbered in order, with their slots. Raises, naming the experts, if some are gone."""
    return Placement(table.experts, _host().placement_without(table, list(lost)))


def placement_with(table: Placement, new_ranks: int) -> Placement:
    """The table with more ranks after the last, which have no slots."""
    return Placement(table.experts, _host().placement_with(table, new_ranks))


def rank_loads(loads: Loads, table: Placement) -> list[float]:
    """Each rank's load, when an expert's is split equally among its slots."""
    return _host().rank_loads(_floats(loads), table)


def experts_to_move(before: Placement, after: Placement) -> int:
    """How many experts' weights `move_experts` would send between ranks."""
    return _host().experts_to_move(before, after)
