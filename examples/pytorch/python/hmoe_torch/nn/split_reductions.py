"""Reductions over the experts of a `SplitTensor`. They are collective, and give every rank the same bits."""

from typing import Any

import torch
from torch import Tensor

from ..ops.handles import target_of
from ..ops.library import operator
from ..ops.placement import Layout
from .arguments import map_tensors, named_arguments, written
from .split_operands import own_part
from .split_tensor import SplitTensor

# How the ranks' results are joined. Any other reduction first gathers the whole tensor.
_JOINED_BY = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero", "dot"), torch.sum),
    **dict.fromkeys(("amax", "max", "any"), torch.amax),
    **dict.fromkeys(("amin", "min", "all", "equal", "allclose"), torch.amin),
}
_NORMS = {"linalg_vector_norm": "ord", "norm": "p"}  # with the name of their order
REDUCTIONS = {*_JOINED_BY, *_NORMS, "mean", "median"}


@operator(
    "gather_parts(Tensor mine, float engine, int ranks) -> Tensor",
    lambda mine, engine, ranks: mine.new_empty(ranks, *mine.shape),
)
def gather_parts(mine: Tensor, engine: float, ranks: int) -> Tensor:
    try:
        return target_of(engine).links_on(mine.device).gather(mine)
    except TimeoutError as failure:
        raise TimeoutError(
            f"{failure} A reduction over a tensor of experts, such as its norm, needs every rank. "
            "For this rank's experts alone, reduce to_local()."
        ) from failure


def _from_all_ranks(mine: Tensor, layout: Layout) -> Tensor:
    return gather_parts(mine, layout.engine_key, layout.ranks)


def _counted(split: SplitTensor, rows: Tensor, at_least: int) -> Tensor:
    """This rank's rows but for replicas that count elsewhere, and then zeros up to a number of experts."""
    layout = split.expert_layout
    slots = layout.first_slots[layout.rank]
    if len(slots) == len(layout.experts) >= at_least:
        return rows
    rows = rows.unflatten(0, (len(layout.experts), len(split) // layout.total))[slots]
    return torch.cat([rows, rows.new_zeros(max(at_least - len(slots), 0), *rows.shape[1:])]).flatten(0, 1)


def gather_whole(split: SplitTensor) -> Tensor:
    layout = split.expert_layout
    most = max(map(len, layout.first_slots))
    parts = _from_all_ranks(_counted(split, split.local_rows, most), layout)
    places = {
        layout.placement.experts_of_rank[rank][slot]: rank * most + place
        for rank, slots in enumerate(layout.first_slots)
        for place, slot in enumerate(slots)
    }
    by_slot = parts.flatten(0, 1).unflatten(0, (layout.ranks * most, len(split) // layout.total))
    return by_slot[[places[expert] for expert in range(layout.total)]].flatten(0, 1)


def reduce_over_experts(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    name, layout = operation.overloadpacket.__name__, split.expert_layout
    if any(isinstance(target, SplitTensor) for target in written(operation, args, kwargs)):
        split.refuse(operation)
    given = named_arguments(operation, args, kwargs)
    has_indices = name in ("max", "min") and "dim" in given
    if name not in (*_JOINED_BY, *_NORMS, "mean") or has_indices or "out" in given:
        whole = map_tensors(lambda each: gather_whole(each) if isinstance(each, SplitTensor) else each, args)
        return operation(*whole, **kwargs)

    def counted(operand: Tensor) -> Tensor:
        rows = own_part(split, operand, operation)
        return _counted(split, rows, 1) if operand.shape[:1] == split.shape[:1] else rows

    mine = operation(*map_tensors(counted, args), **kwargs)
    parts = _from_all_ranks(torch.as_tensor(mine, device=split.device), layout)
    counts = [len(slots) for slots in layout.first_slots]
    if 0 in counts:
        parts = parts[[rank for rank, count in enumerate(counts) if count]]
    if name == "mean":
        joined = torch.stack(
            [part * (n / layout.total) for part, n in zip(parts, filter(None, counts), strict=True)]
        )
        return joined.sum(0)
    if name in _NORMS:
        order = 2 if given.get(_NORMS[name]) is None else given[_NORMS[name]]
        return torch.linalg.vector_norm(parts, order or 1, dim=0)  # the order 0 counts, and counts add up
    joined = _JOINED_BY[name](parts, 0).to(parts.dtype)
    return joined if isinstance(mine, Tensor) else bool(joined)


def check_for_overflow(operation: Any, split: SplitTensor, args: Any, kwargs: dict[str, Any]) -> None:
    """`GradScaler` must skip a step on all ranks or on none."""
    gradients, found, scale = args
    splits = [each for each in gradients if isinstance(each, SplitTensor)]
    operation(
        [each.local_rows if isinstance(each, SplitTensor) else each for each in gradients], found, scale
    )
    for layout in dict.fromkeys(each.expert_layout for each in splits):
        found.copy_(_from_all_ranks(found, layout).amax(0))
