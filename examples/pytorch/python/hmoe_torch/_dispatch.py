"""Moves tokens to their experts and back."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._coded_calls import send_planned
from ._formats import Coded, CodedRows, RowFormat, TokensToQuantize, native_format
from ._place import require_matrix

if TYPE_CHECKING:
    from ._dispatcher import Dispatcher


class Plan:
    """One routing, agreed among the ranks. Keep it as long as any CUDA graph that captured it."""

    def __init__(self, dispatcher: "Dispatcher", native: Any, weights: Tensor) -> None:
        self._dispatcher = dispatcher
        self._moe = dispatcher._native  # which the dispatcher may replace before the backward pass
        self._place = dispatcher._place
        self._move = dispatcher._place.move
        self._native = native
        self._weights = weights

    @property
    def tokens(self) -> int:
        return self._native.tokens()

    @property
    def inbox_rows(self) -> int:
        """The rows that `dispatch` returns, padding included."""
        return self._native.inbox_rows()

    @property
    def offsets(self) -> Tensor:
        """Each local expert's first row, and then the end. int32, on the device; do not write to it."""
        return torch.from_dlpack(self._native.offsets())[0]

    @property
    def counts(self) -> Tensor:
        """Each local expert's rows, without padding. int32, on the device; do not write to it."""
        return torch.from_dlpack(self._native.counts())[0]

    @property
    def host_offsets(self) -> list[int]:
        """`offsets`, with no wait for the GPU. A GPU plan with fixed sizes has none."""
        return self._native.host_offsets()

    @property
    def host_counts(self) -> list[int]:
        """`counts`, with no wait for the GPU. A GPU plan with fixed sizes has none."""
        return self._native.host_counts()


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, tokens: Tensor) -> Tensor:
        ctx.plan = plan
        rows = tokens.new_empty((plan.inbox_rows, tokens.shape[1]))
        plan._move(plan._moe.dispatch_into, plan._native, tokens=tokens, rows=rows)
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows_gradient: Tensor) -> tuple[None, Tensor]:
        return None, return_gradient(ctx.plan, rows_gradient)


class StraightThrough(torch.autograd.Function):
    """Decoded rows, with the gradient that they would have if nothing had been rounded."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, _tokens: Tensor, decoded: Tensor) -> Tensor:
        ctx.plan = plan
        return decoded.detach()  # unlike a view, it may be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows_gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, return_gradient(ctx.plan, rows_gradient), None


def keep_coded(plan: Plan, sent: Coded, rows: Any) -> Any:
    """What a quantised dispatch returns. Codes are copied, if autograd or another stream may hold them."""
    if isinstance(rows, CodedRows):
        return rows.clone() if torch.is_grad_enabled() or rows.codes.is_cuda else rows
    assert isinstance(sent, TokensToQuantize)
    return StraightThrough.apply(plan, sent.tokens, rows)


def return_gradient(plan: Plan, rows_gradient: Tensor) -> Tensor:
    """The tokens' gradient, from that of the rows that they became."""
    gradient = rows_gradient.new_empty((plan.tokens, rows_gradient.shape[1]))
    plan._move(plan._moe.dispatch_backward, plan._native, rows_gradient=rows_gradient, gradient=gradient)
    return gradient


@torch.compiler.disable
def dispatch(plan: Plan, tokens: Tensor | Coded) -> Tensor | Any:
    """Sends `[tokens, hidden]` to the experts. Collective, as is its backward pass.

    Returns this rank's rows, ordered by expert, then source rank, then token. On the CPU with gradients off
    they lie in one of the dispatcher's inboxes, which is in use until the tensor is gone. `tokens` may also
    be `CodedRows` or `quantize(...)`, and then `CodedRows` arrive, unless `quantize` asks to decode them.
    """
    if isinstance(tokens, Coded):
        return keep_coded(plan, tokens, send_planned(plan, tokens)[0])
    require_matrix("tokens", tokens)
    # `record_stream` protects only PyTorch's own memory, and the caller may read the rows on another stream.
    if torch.is_grad_enabled() or tokens.is_cuda:
        return _Dispatch.apply(plan, tokens)
    return dispatch_to_inbox(plan, tokens)[0]


def dispatch_to_inbox(plan: Plan, tokens: Tensor) -> list[Tensor]:
    """`dispatch` with no gradient and no copy: the rows, and their weights if the experts apply those."""
    return [torch.from_dlpack(lent) for lent in plan._move(plan._moe.dispatch, plan._native, tokens=tokens)]


def _sum_rows(plan: Plan, rows: Tensor, addend: Tensor | None, between_nodes: str) -> Tensor:
    output = rows.new_empty((plan.tokens, rows.shape[1]))
    call = partial(plan._moe.combine, between_nodes=between_nodes)
    plan._move(call, plan._native, rows=rows, addend=addend, output=output)
    return output


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, rows: Tensor, _weights: Tensor, addend: Tensor | None, between_nodes: str
    ) -> Tensor:
        # The plan has its own copy of the weights; they are an input so that their gradient has a path.
        ctx.plan = plan
        ctx.save_for_backward(rows)
        return _sum_rows(plan, rows, addend, between_nodes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, Tensor | None, None]:
        plan = ctx.plan
        (rows,) = ctx.saved_tensors
        weights_gradient = plan._weights.new_empty(plan._weights.shape)
        rows_gradient = rows.new_empty(rows.shape)
        plan._move(
            plan._moe.combine_backward,
            plan._native,
            gradient=gradient,
            rows=rows,
            weights_gradient=weights_gradient,
            rows_gradient=rows_gradient,
        )
        return None, rows_gradient, weights_gradient, gradient if ctx.needs_input_grad[3] else None, None


@torch.compiler.disable
def combine(
    plan: Plan, rows: Tensor, addend: Tensor | None = None, *, between_nodes: RowFormat | None = None
) -> Tensor:
    """Returns each token's weighted sum of its `rows`, plus `addend`. Collective, as is its backward pass.

    `rows` are in the order that `dispatch` gave, and may have their own dtype and width. A format for
    `between_nodes` quantises the partial sums that cross the network; the gradients ignore that rounding.
    """
    require_matrix("rows", rows)
    on_wire = native_format("between_nodes", between_nodes)
    if torch.is_grad_enabled():
        return _Combine.apply(plan, rows, plan._weights, addend, on_wire)
    return _sum_rows(plan, rows, addend, on_wire)
