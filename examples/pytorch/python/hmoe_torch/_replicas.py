"""Moves experts' weights between placements, and measures the loads that placements are made from."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from ._dispatcher import Dispatcher
from ._exchange import _bytes_of
from ._groups import with_gloo
from ._placement import Placement


def _transfer(
    dispatcher: Dispatcher, summed: bool, before: Placement, rows: Tensor, after: Placement
) -> Tensor:
    if rows.dim() == 0:
        raise ValueError("hmoe: rows is a scalar; it needs a first dimension for the slots.")
    rank = 0 if dispatcher._group is None else dispatcher._group.rank()
    slots = len(after.experts_of_rank[rank]) if rank < len(after.experts_of_rank) else 0  # or it is refused
    moved = rows.new_empty((slots, *rows.shape[1:]))
    width = math.prod(rows.shape[1:])

    def as_matrix(tensor: Tensor) -> Tensor:
        if summed:
            return tensor.view(len(tensor), width)
        return _bytes_of(tensor).view(len(tensor), width * tensor.element_size())

    call = dispatcher._native.sum_replicas if summed else dispatcher._native.move_experts
    dispatcher._place.move(call, before, after, rows=as_matrix(rows.contiguous()), moved=as_matrix(moved))
    return moved


@torch.compiler.disable
def move_experts(dispatcher: Dispatcher, before: Placement, rows: Tensor, after: Placement) -> Tensor:
    """Returns the expert's row for each of this rank's slots in `after`. Collective.

    `rows` has a row for each of its slots in `before`, of any shape and dtype. The result has no gradient.
    """
    return _transfer(dispatcher, False, before, rows.detach(), after)


@torch.compiler.disable
def sum_replicas(dispatcher: Dispatcher, before: Placement, rows: Tensor, after: Placement) -> Tensor:
    """As `move_experts`, with the sum of the expert's rows over its slots in `before`: for gradients."""
    return _transfer(dispatcher, True, before, rows.detach(), after)


def expert_loads(dispatcher: Dispatcher, ids: Tensor) -> Tensor:
    """How often all ranks' `ids` name each expert, on the CPU. Collective, with the group's deadline."""
    counts = torch.bincount(ids[ids >= 0].cpu(), minlength=dispatcher.experts)
    # The last word says whether any rank has a bad id, so that all raise.
    words = torch.cat([counts[: dispatcher.experts], counts[dispatcher.experts :].sum().view(1)])
    if dispatcher._group is not None:
        dist.all_reduce(words, group=with_gloo(dispatcher._group))
    if words[-1] != 0:
        raise ValueError(f"hmoe: some rank's ids go past the last expert, which is {dispatcher.experts - 1}.")
    return words[:-1]
