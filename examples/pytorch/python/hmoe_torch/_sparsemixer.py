"""Phi-MoE's gate."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._routing_calls import as_mask, call_here, empty_routing

_CHOICES = 2
_SEEDS = 2**63 - 1  # the widest range that torch.randint has


@dataclass(frozen=True)
class _Options:
    jitter: float
    training: bool
    seed: int
    first_token: int


class _SparseMixer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, mask: Tensor | None, options: _Options) -> tuple[Tensor, Tensor]:
        ids, weights = empty_routing(logits, _CHOICES)
        call_here("Gates", "sparsemixer", options, logits=logits, mask=mask, ids=ids, weights=weights)
        ctx.options = options
        ctx.save_for_backward(logits, mask, ids, weights)
        ctx.mark_non_differentiable(ids)
        return ids, weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor, of_weights: Tensor) -> tuple[Tensor, None, None]:
        logits, mask, ids, weights = ctx.saved_tensors
        of_logits = logits.new_empty(logits.shape)
        call_here(
            "Gates",
            "sparsemixer",
            ctx.options,
            logits=logits,
            mask=mask,
            ids=ids,
            weights=weights,
            weights_gradient=of_weights,
            logits_gradient=of_logits,
        )
        return of_logits, None, None


@torch.compiler.disable
def sparsemixer(
    logits: Tensor,
    jitter: float = 0.01,
    *,
    training: bool = False,
    seed: int | None = None,
    first_token: int = 0,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`hmoe::gates::sparsemixer`: gives `[tokens, 2]` int32 ids and float32 weights.

    In training, a token's draws depend on `seed` and on `first_token` plus its row. With no `seed`, each call
    takes one from PyTorch's CPU generator. Local; does not wait for a GPU.
    """
    if seed is None:
        seed = int(torch.randint(_SEEDS, (), device="cpu")) if training else 0
    return _SparseMixer.apply(logits, as_mask(mask), _Options(jitter, training, seed, first_token))
