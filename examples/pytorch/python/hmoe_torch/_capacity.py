"""Limits each expert's choices."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._exchange import Communicator
from ._routing_calls import as_ids, call_here, call_over


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The fields of `hmoe::capacity_options`."""

    experts: int
    factor: float = 1.0
    minimum: int = 0
    keep: Literal["token_order", "choice_order", "highest_weight"] = "token_order"
    renormalize_after_drop: bool = False


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class _ApplyCapacity(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weights: Tensor, capacity: Capacity, ranks: Communicator | None
    ) -> tuple[Tensor, Tensor]:
        kept_ids, kept_weights = _copy(ids), _copy(weights)
        call_over(ranks, "apply_capacity", capacity, ids=kept_ids, weights=kept_weights)
        ctx.capacity = capacity
        ctx.save_for_backward(kept_ids, weights)
        ctx.mark_non_differentiable(kept_ids)
        return kept_ids, kept_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor, of_kept: Tensor) -> tuple[None, Tensor, None, None]:
        ids, weights = ctx.saved_tensors
        gradient = _copy(of_kept)
        call_here(
            "Balancing",
            "capacity_backward",
            ctx.capacity,
            ids=ids,
            weights=weights,
            weights_gradient=gradient,
        )
        return None, gradient, None, None


@torch.compiler.disable
def apply_capacity(
    ids: Tensor, weights: Tensor, capacity: Capacity, ranks: Communicator | None = None
) -> tuple[Tensor, Tensor]:
    """Gives new int32 ids and float32 weights, with -1 and 0 for the choices past each expert's capacity.

    With `ranks` it is collective, and keeps what one rank holding all their tokens would. The backward pass
    is local. Does not wait for a GPU.
    """
    return _ApplyCapacity.apply(as_ids("ids", ids), weights.float(), capacity, ranks)
