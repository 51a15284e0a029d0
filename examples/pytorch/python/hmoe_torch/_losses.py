"""The auxiliary losses. They carry no coefficient."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._exchange import Communicator
from ._routing_calls import as_ids, as_mask, call_over, empty_routing


@dataclass(frozen=True)
class _BalanceOptions:
    formula: str
    score: str


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        top_k: int,
        call: Callable[..., None],
        inputs: dict[str, Tensor | None],
        running_counts: Tensor | None,
    ) -> Tensor:
        ids, weights = empty_routing(logits, top_k)  # the library reads k from their shape
        loss = weights.new_empty(())
        call(
            logits=logits,
            ids=ids,
            weights=weights,
            loss=loss.view(1),
            running_counts=running_counts,
            **inputs,
        )
        ctx.top_k, ctx.call, ctx.names = top_k, call, list(inputs)
        ctx.save_for_backward(logits, *inputs.values())
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, *inputs = ctx.saved_tensors
        ids, weights = empty_routing(logits, ctx.top_k)
        # In float32, since a 16-bit gradient could underflow before a loss scale multiplies it.
        gradient = weights.new_zeros(logits.shape)
        ctx.call(
            logits=logits,
            ids=ids,
            weights=weights,
            logits_gradient=gradient,
            **dict(zip(ctx.names, inputs, strict=True)),
        )
        return gradient.mul_(of_loss).to(logits.dtype), None, None, None, None


@torch.compiler.disable
def balance_loss(
    logits: Tensor,
    top_k: int,
    *,
    formula: Literal["all_choices", "all_choices_times_k", "first_choice"] = "all_choices",
    score: Literal["softmax", "sigmoid", "softmax_of_top_k", "sqrt_softplus"] = "softmax",
    routed_ids: Tensor | None = None,
    earlier_counts: Tensor | None = None,
    running_counts: Tensor | None = None,
    mask: Tensor | None = None,
    ranks: Communicator | None = None,
) -> Tensor:
    """`hmoe::losses::balance`, as a float32 scalar. Does not wait for a GPU.

    It counts `routed_ids`, or else each token's `top_k` largest logits. The counts are `[experts + 1]` int64;
    `running_counts` is overwritten, and may be the same tensor as `earlier_counts`. With `ranks` it is the
    loss of all their tokens, and collective, as is its backward pass.
    """
    if running_counts is not None and not running_counts.is_contiguous():
        raise ValueError("hmoe: running_counts is written in place, so it must be contiguous.")
    inputs = {
        "routed_ids": None if routed_ids is None else as_ids("routed_ids", routed_ids),
        # A copy, because later micro-batches may change them before this one's backward pass.
        "earlier_counts": None if earlier_counts is None else earlier_counts.clone(),
        "mask": as_mask(mask),
    }
    call = functools.partial(call_over, ranks, "balance_loss", _BalanceOptions(formula, score))
    return _Loss.apply(logits, top_k, call, inputs, running_counts)


@torch.compiler.disable
def z_loss(logits: Tensor, *, mask: Tensor | None = None, ranks: Communicator | None = None) -> Tensor:
    """The mean of `logsumexp(logits) ** 2` over the real tokens. Otherwise as `balance_loss`."""
    return _Loss.apply(
        logits, 1, functools.partial(call_over, ranks, "z_loss"), {"mask": as_mask(mask)}, None
    )
