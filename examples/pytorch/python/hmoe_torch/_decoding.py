"""What the calls that plan on the way deliver, and the gradients that go back from it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._dispatch import Plan, combine, keep_coded, return_gradient
from ._formats import Coded, CodedRows, RowFormat, TokensToQuantize, native_format
from ._place import require_matrix


class Inbox(NamedTuple):
    """A row for each choice of this rank's experts, as from `dispatch`."""

    plan: Plan
    rows: Tensor | Any  # or `CodedRows`, as from `dispatch`


class TokenInbox(NamedTuple):
    """A row for each token that chose an expert of this rank, by source rank and then token."""

    plan: Plan
    rows: Tensor | Any  # or `CodedRows`, as from `dispatch`
    slots: Tensor  # [rows, top_k] int32: an index into `local_experts`, or -1 for a choice held elsewhere
    weights: Tensor  # [rows, top_k] float32, and 0 where `slots` has -1


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, _tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.plan = plan
        return rows.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows_gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, return_gradient(ctx.plan, rows_gradient), None


class _ArriveWithWeights(torch.autograd.Function):
    """One function for both gradients, so that every rank sends them, and in the same order."""

    @staticmethod
    def forward(
        ctx: Any, _tokens: Tensor, _weights: Tensor, plan: Plan, rows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.plan = plan
        return rows.clone(), weights.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_rows: Tensor, of_arrived: Tensor) -> tuple[Tensor | None, ...]:
        plan, of_tokens, of_weights = ctx.plan, None, None
        if ctx.needs_input_grad[0]:
            of_tokens = return_gradient(plan, of_rows)
        if ctx.needs_input_grad[1]:
            of_weights = plan._weights.new_empty(plan._weights.shape)
            arrived = of_arrived.flatten() if plan._dispatcher._experts_weigh else of_arrived
            plan._move(plan._moe.weights_backward, plan._native, arrived=arrived, gradient=of_weights)
        return of_tokens, of_weights, None, None, None


def keep(plan: Plan, tokens: Tensor | Coded, lent: Sequence[Any]) -> Sequence[Any]:
    """An inbox's rows, and perhaps weights: copied, if autograd or another stream may hold on to them."""
    if isinstance(tokens, Coded):
        return _keep_coded(plan, tokens, *lent)
    if not (torch.is_grad_enabled() or tokens.is_cuda):
        return lent
    if len(lent) == 1:
        return [_Arrive.apply(plan, tokens, *lent)]
    return _ArriveWithWeights.apply(tokens, plan._weights, plan, *lent)


def _keep_coded(plan: Plan, sent: Coded, rows: Any, weights: Tensor | None = None) -> Sequence[Any]:
    if weights is None:
        return [keep_coded(plan, sent, rows)]
    if isinstance(rows, CodedRows):
        nothing = weights.new_empty(0)  # codes have no gradient, but the weights do
        return keep_coded(plan, sent, rows), keep(plan, nothing, (nothing, weights))[1]
    assert isinstance(sent, TokensToQuantize)
    return keep(plan, sent.tokens, (rows, weights))


class _SumWeighedRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Callable[..., None], plan: Plan, rows: Tensor, addend: Tensor | None
    ) -> Tensor:
        ctx.plan = plan
        output = rows.new_empty((plan.tokens, rows.shape[1]))
        plan._move(call, plan._native, rows=rows, addend=addend, output=output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor, Tensor | None]:
        plan = ctx.plan
        of_rows = gradient.new_empty((plan.inbox_rows, gradient.shape[1]))
        plan._move(plan._moe.unweighted_combine_backward, plan._native, gradient=gradient, of_rows=of_rows)
        return None, None, of_rows, gradient if ctx.needs_input_grad[3] else None


def combine_results(plan: Plan, rows: Tensor) -> Tensor:
    """`combine`, also for a dispatcher whose experts apply the weights."""
    if plan._dispatcher._experts_weigh and torch.is_grad_enabled():
        return _SumWeighedRows.apply(plan._moe.combine, plan, rows, None)
    return combine(plan, rows)


@torch.compiler.disable
def combine_tokens(
    plan: Plan, sums: Tensor, addend: Tensor | None = None, *, between_nodes: RowFormat | None = None
) -> Tensor:
    """Returns each token's sum of its rows on all ranks, plus `addend`. Collective, as is its backward pass.

    `sums` are in the order that `dispatch_tokens` gave, with the weights already applied. `between_nodes`
    is as in `combine`.
    """
    require_matrix("sums", sums)
    call = partial(plan._moe.combine_tokens, between_nodes=native_format("between_nodes", between_nodes))
    return _SumWeighedRows.apply(call, plan, sums, addend)
