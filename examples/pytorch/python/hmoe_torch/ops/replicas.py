"""Moves experts' weights between placements, and measures the loads that placements are made from."""

import functools
import math

import torch
from torch import Tensor

from .dispatcher import Dispatcher
from .engine import Engine
from .handles import target_of
from .library import operator
from .place import flat_bytes, require_tensor
from .placement import Placement


def table_text(table: Placement) -> str:
    """As an operator takes it."""
    return f"{table.experts};" + ";".join(",".join(map(str, held)) for held in table.experts_of_rank)


@functools.lru_cache
def table_from(text: str) -> Placement:
    experts, *ranks = text.split(";")
    return Placement(int(experts), [[int(expert) for expert in held.split(",") if expert] for held in ranks])


def transfer(
    engine: Engine, before: Placement, rows: Tensor, after: Placement, summed: bool, in_place: bool = False
) -> Tensor:
    """The dispatcher's device carries the rows, which a model that has not run yet may not be on.

    A rank may work `in_place` if its own slots stay as they are, and the others only gain some.
    """
    place, native = engine.built
    sent = rows.to(place.device).contiguous()
    moved = sent if in_place else sent.new_empty(_slots(engine, after), *rows.shape[1:])
    width = math.prod(rows.shape[1:])

    def as_matrix(tensor: Tensor) -> Tensor:
        if summed:
            return tensor.view(len(tensor), width)
        return flat_bytes(tensor).view(len(tensor), width * tensor.element_size())

    tensors = {"rows": as_matrix(sent), "moved": as_matrix(moved)}
    place.call(native.sum_replicas if summed else native.move_experts, tensors, before, after)
    return moved.to(rows.device)


def _slots(engine: Engine, table: Placement) -> int:
    """A table for fewer ranks is refused by the call."""
    return len(table.experts_of_rank[engine.rank]) if engine.rank < len(table.experts_of_rank) else 0


@operator(
    "move_experts(Tensor channel, str before, Tensor rows, str after, int slots, bool summed) -> Tensor",
    lambda channel, before, rows, after, slots, summed: rows.new_empty(slots, *rows.shape[1:]),
)
def _move(channel: Tensor, before: str, rows: Tensor, after: str, slots: int, summed: bool) -> Tensor:
    return transfer(target_of(channel).engine, table_from(before), rows, table_from(after), summed)


def _call(dispatcher: Dispatcher, before: Placement, rows: Tensor, after: Placement, summed: bool) -> Tensor:
    require_tensor("rows", rows)
    if rows.dim() == 0:
        raise ValueError("hmoe: rows is a scalar; it needs a first dimension for the slots.")
    slots = _slots(dispatcher.engine, after)
    return _move(dispatcher.handle, table_text(before), rows.detach(), table_text(after), slots, summed)


def move_experts(dispatcher: Dispatcher, before: Placement, rows: Tensor, after: Placement) -> Tensor:
    """Returns the expert's row for each of this rank's slots in `after`. Collective.

    `rows` has a row for each of its slots in `before`, of any shape and dtype. The result has no gradient.
    A `SplitTensor` gives a `SplitTensor`.
    """
    return _call(dispatcher, before, rows, after, False)


def sum_replicas(dispatcher: Dispatcher, before: Placement, rows: Tensor, after: Placement) -> Tensor:
    """As `move_experts`, with the sum of the expert's rows over its slots in `before`: for gradients.

    A `SplitTensor` has one value for each expert, so it is only moved.
    """
    return _call(dispatcher, before, rows, after, True)


def expert_loads(dispatcher: Dispatcher, ids: Tensor) -> Tensor:
    """How often all ranks' `ids` name each expert, on the CPU. Collective."""
    counts = torch.bincount(ids[ids >= 0].cpu(), minlength=dispatcher.experts)
    # The last word says whether any rank has a bad id, so that all raise.
    words = torch.cat([counts[: dispatcher.experts], counts[dispatcher.experts :].sum().view(1)])
    words = dispatcher.engine.links_on(words.device).gather(words).sum(0)
    if words[-1] != 0:
        raise ValueError(f"hmoe: some rank's ids go past the last expert, which is {dispatcher.experts - 1}.")
    return words[:-1]
