"""Experts whose work is a few matrix products."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.dispatcher import Dispatcher
from ..ops.handles import target_of
from ..ops.library import operator
from ..ops.plan import Plan
from .holding import hold, run_held


def _by_slot(plan: Tensor, *matrices: Tensor) -> list[tuple[Any, ...]]:
    """Each slot that has rows, with its rows of each matrix. The slot None has those that hold no data."""
    offsets = target_of(plan).native.host_offsets()
    sizes: dict[int | None, int] = {slot: b - a for slot, (a, b) in enumerate(pairwise(offsets)) if b > a}
    if matrices[0].shape[0] != offsets[-1]:
        sizes[None] = matrices[0].shape[0] - offsets[-1]
    return list(zip(sizes, *(each.split_with_sizes(list(sizes.values())) for each in matrices), strict=True))


@operator(
    "grouped_linear(Tensor rows, Tensor weights, Tensor plan) -> Tensor",
    lambda rows, weights, plan: rows.new_empty(rows.shape[0], weights.shape[1]),
    ordered=False,
)
def _grouped_linear(rows: Tensor, weights: Tensor, plan: Tensor) -> Tensor:
    output, transposed = rows.new_empty(rows.shape[0], weights.shape[1]), weights.mT
    for slot, own, result in _by_slot(plan, rows, output):
        result.zero_() if slot is None else torch.mm(own, transposed[slot], out=result)
    return output


@operator(
    "grouped_linear_weights_backward(Tensor gradient, Tensor rows, Tensor plan, SymInt slots) -> Tensor",
    lambda gradient, rows, plan, slots: rows.new_empty(slots, gradient.shape[1], rows.shape[1]),
    ordered=False,
)
def _weights_backward(gradient: Tensor, rows: Tensor, plan: Tensor, slots: int) -> Tensor:
    of_weights = rows.new_empty(slots, gradient.shape[1], rows.shape[1])
    busy = {slot: parts for slot, *parts in _by_slot(plan, gradient, rows)}
    for slot, result in enumerate(of_weights):
        torch.mm(busy[slot][0].T, busy[slot][1], out=result) if slot in busy else result.zero_()
    return of_weights


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    rows, weights, ctx.plan = inputs
    ctx.save_for_backward(rows if weights.requires_grad else None, weights)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights = ctx.saved_tensors
    return (
        _grouped_linear(gradient, weights.transpose(1, 2), ctx.plan) if ctx.needs_input_grad[0] else None,
        _weights_backward(gradient, rows, ctx.plan, weights.shape[0]) if ctx.needs_input_grad[1] else None,
        None,
    )


_grouped_linear.register_autograd(_differentiate, setup_context=_remember)


def grouped_linear(rows: Tensor, weights: Tensor, plan: Plan) -> Tensor:
    """`linear` of each slot's rows with its own matrix of `[slots, out, in]`. It suits any routing."""
    if weights.shape[0] != len(plan.layout.experts):
        raise ValueError(
            f"hmoe: the module has {len(weights)} experts, but this rank holds {len(plan.layout.experts)}."
        )
    if torch.is_autocast_enabled(rows.device.type):
        dtype = torch.get_autocast_dtype(rows.device.type)
        rows, weights = rows.to(dtype), weights.to(dtype)
    return _grouped_linear(rows, weights, plan.handle)


class SwiGLUExperts(nn.Module):
    """One rank's experts: `gate_up` is `[experts, 2 * inner, hidden]`, `down` `[experts, hidden, inner]`.

    Outside an `MoE`, `dispatcher` says whose experts they are, if more than one dispatcher could fit.
    """

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        activation: Callable[[Tensor], Tensor] = functional.silu,
        *,
        dispatcher: Dispatcher | None = None,
    ) -> None:
        super().__init__()
        # A parameter stays the same object, since an optimizer may already hold it.
        self.gate_up = gate_up if isinstance(gate_up, nn.Parameter) else nn.Parameter(gate_up)
        self.down = down if isinstance(down, nn.Parameter) else nn.Parameter(down)
        self.activation = activation
        hold(self, None if dispatcher is None else dispatcher.engine)

    def forward(self, rows: Tensor, plan: Plan) -> Tensor:
        return run_held(self, self._multiply, rows, plan)

    def _multiply(self, rows: Tensor, plan: Plan) -> Tensor:
        gate, up = grouped_linear(rows, self.gate_up, plan).chunk(2, dim=1)
        inner = self.activation(gate) * up
        if plan.engine.options.weighting == "expert":
            inner = inner * plan.row_weights[:, None].to(inner.dtype)
        return grouped_linear(inner, self.down, plan)
