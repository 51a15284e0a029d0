"""Limits each expert's choices."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from ..ops.library import operator
from ..ops.place import packed, require_matrix
from .calls import Options, Ranks, as_ids, call, handle_of, options_from


@dataclass(frozen=True, kw_only=True)
class Capacity(Options):
    """The fields of `hmoe::capacity_options`."""

    experts: int
    factor: float = 1.0
    minimum: int = 0
    keep: Literal["token_order", "choice_order", "highest_weight"] = "token_order"
    renormalize_after_drop: bool = False


@operator(
    "apply_capacity(Tensor ids, Tensor weights, str capacity, Tensor? ranks) -> (Tensor, Tensor)",
    lambda ids, weights, *_: (packed(weights), packed(ids)),  # opcheck wants floats first
)
def _apply(ids: Tensor, weights: Tensor, capacity: str, ranks: Tensor | None) -> tuple[Tensor, Tensor]:
    kept_ids, kept_weights = packed(ids), packed(weights)
    call("capacity", ranks, options_from(capacity), {"ids": kept_ids, "weights": kept_weights})
    return kept_weights, kept_ids


@operator(
    "capacity_backward(Tensor gradient, Tensor kept_ids, Tensor weights, str capacity) -> Tensor",
    lambda gradient, *_: packed(gradient),
    ordered=False,
)
def _backward(gradient: Tensor, kept_ids: Tensor, weights: Tensor, capacity: str) -> Tensor:
    of_weights = packed(gradient)
    tensors = {"ids": kept_ids, "weights": weights, "weights_gradient": of_weights}
    call("capacity", None, options_from(capacity), tensors)
    return of_weights


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, weights, ctx.capacity, _ = inputs
    ctx.save_for_backward(output[1], weights)


_apply.register_autograd(
    lambda ctx, gradient, _: (None, _backward(gradient, *ctx.saved_tensors, ctx.capacity), None, None),
    setup_context=_remember,
)


def apply_capacity(
    ids: Tensor, weights: Tensor, capacity: Capacity, ranks: Ranks | None = None
) -> tuple[Tensor, Tensor]:
    """Gives new int32 ids and float32 weights, with -1 and 0 for the choices past each expert's capacity.

    With `ranks` it is collective, and keeps what one rank holding all their tokens would. The backward pass
    is local. Does not wait for a GPU.
    """
    require_matrix("weights", weights)
    kept_weights, kept_ids = _apply(
        as_ids("ids", ids), weights.float(), capacity.description, handle_of(ranks)
    )
    return kept_ids, kept_weights
