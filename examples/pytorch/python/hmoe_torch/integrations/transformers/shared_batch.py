"""Deals a batch that several ranks hold, as after tensor-parallel attention, so each token is sent once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ...ops.exchange import Communicator, all_to_all
from ...ops.private import hidden_from_modes

# Ranks compare this many columns of every token. Different tokens differ in nearly all of theirs.
COMPARED_COLUMNS = 8
# As a share of a token's largest compared value. It is well above rounding in bfloat16, by which the ranks'
# copies of one token may differ.
TOLERANCE = 1 / 16

_REMEDY = (
    "With tp_size, give them the same input and, for sampling or dropout, the same seed. "
    "For a batch on each rank, use fsdp_size."
)


def compared_columns(batch: Tensor) -> Tensor:
    return batch[..., :: max(1, batch.shape[-1] // COMPARED_COLUMNS)]


def explain(failure: RuntimeError | TimeoutError) -> None:
    """Raises a fuller error if batches of unequal lengths, which make different calls, may be the cause."""
    if isinstance(failure, TimeoutError) or getattr(failure, "out_of_order", False):
        raise type(failure)(f"{failure} The ranks' batches may differ in length. {_REMEDY}") from failure


def _longest_slice(ranks: Communicator, tokens: int) -> int:
    return -(-tokens // ranks.size)


def _own_slice(ranks: Communicator, batch: Tensor) -> Tensor:
    longest = _longest_slice(ranks, len(batch))
    return batch[ranks.rank * longest : (ranks.rank + 1) * longest]


def _gather(ranks: Communicator, mine: Tensor, tokens: int, extra: Tensor) -> tuple[Tensor, Tensor]:
    """The joined slices, and a row with each rank's `extra` vector, from one exchange."""
    padded = functional.pad(mine, (0, 0, 0, _longest_slice(ranks, tokens) - len(mine)))
    block = torch.cat([padded.flatten(), extra.to(mine.dtype)])
    slices, extras = all_to_all(ranks, block.detach().repeat(ranks.size, 1)).split(
        [padded.numel(), len(extra)], dim=1
    )
    return slices.reshape(ranks.size * len(padded), mine.shape[1])[:tokens], extras


class SharedBatch:
    """The ranks that hold one batch. Joining the slices also checks that they do, with no further message."""

    def __init__(self, ranks: Communicator) -> None:
        self.ranks = ranks
        self._differed: Tensor | None = None

    def own_slice(self, batch: Tensor) -> Tensor:
        """This rank's run of a matrix's rows. Its backward pass is collective."""
        training = torch.is_grad_enabled() and batch.requires_grad
        return _Slice.apply(self.ranks, batch) if training else _own_slice(self.ranks, batch)

    def join_slices(self, mine: Tensor, batch: Tensor) -> Tensor:
        """All ranks' results for their slices of `batch`, in its order. Collective."""
        return (
            _Join.apply(self, mine, batch.detach())
            if mine.requires_grad
            else self.join_and_check(mine, batch)
        )

    def join_and_check(self, mine: Tensor, batch: Tensor) -> Tensor:
        self._raise_if_differed()  # this layer's plan has waited for the GPU, so an earlier answer is here
        sample = compared_columns(batch.detach())
        joined, samples = _gather(self.ranks, mine, len(batch), sample.flatten())
        with hidden_from_modes():
            samples = samples.float().unflatten(1, sample.shape)
            allowed = TOLERANCE * samples[0].abs().amax(1, keepdim=True)
            differ = ((samples - samples[0]).abs() > allowed).any()
            self._differed = differ.to("cpu", non_blocking=True)
            if joined.is_cuda:
                # The answer is not waited for: the next layer raises, and this one's output is NaN.
                return joined.masked_fill_(differ, torch.nan)
        self._raise_if_differed()
        return joined

    def _raise_if_differed(self) -> None:
        differed, self._differed = self._differed, None
        with hidden_from_modes():
            if differed is not None and differed.item():
                raise ValueError(f"hmoe: ranks that should share a batch hold different tokens. {_REMEDY}")


class _Slice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Communicator, batch: Tensor) -> Tensor:
        ctx.ranks, ctx.tokens = ranks, len(batch)
        return _own_slice(ranks, batch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _gather(ctx.ranks, gradient, ctx.tokens, gradient.new_empty(0))[0]


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: SharedBatch, mine: Tensor, batch: Tensor) -> Tensor:
        ctx.ranks = shared.ranks
        return shared.join_and_check(mine, batch).detach()  # unlike a view, it may be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, _own_slice(ctx.ranks, gradient), None
