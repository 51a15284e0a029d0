"""Deals a batch that several ranks hold, as after tensor-parallel attention, so each token is sent once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ._exchange import Communicator


def _longest_slice(ranks: Communicator, tokens: int) -> int:
    return -(-tokens // ranks.size)


def _own_slice(ranks: Communicator, batch: Tensor) -> Tensor:
    longest = _longest_slice(ranks, len(batch))
    return batch[ranks.rank * longest : (ranks.rank + 1) * longest]


def _join_slices(ranks: Communicator, mine: Tensor, tokens: int) -> Tensor:
    padded = functional.pad(mine, (0, 0, 0, _longest_slice(ranks, tokens) - len(mine)))
    return ranks._exchange(padded.repeat(ranks.size, 1), None, None)[:tokens]


class _Slice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Communicator, batch: Tensor) -> Tensor:
        ctx.ranks, ctx.tokens = ranks, len(batch)
        return _own_slice(ranks, batch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _join_slices(ctx.ranks, gradient, ctx.tokens)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Communicator, mine: Tensor, tokens: int) -> Tensor:
        ctx.ranks = ranks
        return _join_slices(ranks, mine, tokens).detach()  # unlike a view, it may be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, _own_slice(ctx.ranks, gradient), None


def own_slice(ranks: Communicator, batch: Tensor) -> Tensor:
    """This rank's run of a matrix's rows. Its backward pass is collective."""
    training = torch.is_grad_enabled() and batch.requires_grad
    return _Slice.apply(ranks, batch) if training else _own_slice(ranks, batch)


def join_slices(ranks: Communicator, mine: Tensor, tokens: int) -> Tensor:
    """The inverse of `own_slice`. Collective."""
    return _Join.apply(ranks, mine, tokens) if mine.requires_grad else _join_slices(ranks, mine, tokens)
