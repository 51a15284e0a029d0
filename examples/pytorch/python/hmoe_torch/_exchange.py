"""The all-to-all exchange, flat or hierarchical."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from ._groups import resolve
from ._peers import peers_of
from ._place import Place

Counts = Sequence[int] | None


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """The fields of `hmoe::exchange_options`. All ranks give the same values, except for the timeout."""

    algorithm: Literal["automatic", "flat", "leader", "rail"] = "automatic"
    nodes: Sequence[int] = ()  # a label for each rank's node; by default, ranks of one host share a node
    timeout: float = 60.0  # seconds, for each wait
    windows: bool = True


class Communicator:
    """The ranks of an `all_to_all`. Construction is collective and blocking."""

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str = "cpu",
        exchange: Exchange = Exchange(),  # noqa: B008 (it is frozen)
    ) -> None:
        self._place = Place(device)
        peers = peers_of(resolve(group), self._place.device, exchange.timeout)
        self.rank, self.size = peers.rank, peers.size
        self._native = self._place.connect("Communicator", peers, exchange)

    def _exchange(self, send: Tensor, send_counts: Counts, receive_counts: Counts) -> Tensor:
        send = send.contiguous()
        receive = send.new_empty(
            (len(send) if receive_counts is None else sum(receive_counts), *send.shape[1:])
        )
        tensors = {"send": _bytes_of(send), "receive": _bytes_of(receive)}
        if send_counts is None or receive_counts is None:
            self._place.move(self._native.all_to_all, **tensors)
            return receive
        row = math.prod(send.shape[1:]) * send.element_size()
        sizes = [count * row for count in send_counts]
        arrived = self._place.move(lambda sent, room: self._native.all_to_all_v(sent, sizes, room), **tensors)
        if arrived != [count * row for count in receive_counts]:
            raise ValueError(
                f"hmoe: receive_counts is {list(receive_counts)}, with rows of {row} bytes, "
                f"but the ranks sent {arrived} bytes."
            )
        return receive


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Communicator, send: Tensor, sent: Counts, received: Counts) -> Tensor:
        ctx.ranks, ctx.sent, ctx.received = ranks, sent, received
        return ranks._exchange(send, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        return None, _AllToAll.apply(ctx.ranks, gradient, ctx.received, ctx.sent), None, None


@torch.compiler.disable
def all_to_all(
    ranks: Communicator, send: Tensor, send_counts: Counts = None, receive_counts: Counts = None
) -> Tensor:
    """Sends the r-th block of `send`'s first dimension to rank r, and returns the arrivals in rank order.

    Blocks are equal, unless both counts give their rows. Any dtype. Collective, as is its backward pass.
    """
    if send.dim() == 0:
        raise ValueError("hmoe: send is a scalar; it needs a first dimension to split.")
    if send_counts is None and receive_counts is None:
        if len(send) % ranks.size != 0:
            raise ValueError(f"hmoe: send has {len(send)} rows, which is not {ranks.size} equal blocks.")
        return _AllToAll.apply(ranks, send, None, None)
    if send_counts is None or receive_counts is None:
        raise ValueError("hmoe: give both send_counts and receive_counts, or neither.")
    for name, counts in (("send_counts", send_counts), ("receive_counts", receive_counts)):
        if len(counts) != ranks.size or min(counts) < 0:
            raise ValueError(f"hmoe: {name} is {list(counts)}; it needs {ranks.size} counts, none negative.")
    if sum(send_counts) != len(send):
        raise ValueError(f"hmoe: send_counts sums to {sum(send_counts)}, but send has {len(send)} rows.")
    return _AllToAll.apply(ranks, send, tuple(send_counts), tuple(receive_counts))
