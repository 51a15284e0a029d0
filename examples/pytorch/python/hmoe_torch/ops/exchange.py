"""The all-to-all exchange, flat or hierarchical."""

import functools
import math
import pickle
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import ucx
from .groups import has_gloo, resolve
from .handles import handle_for, target_of
from .library import operator
from .peers import Alone, Peers
from .place import Place, flat_bytes, require_tensor

T = TypeVar("T")
Counts = Sequence[int] | None

_on_one_host: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()  # which need not be asked again


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """Mostly `hmoe::exchange_options`. All ranks give the same values, except for `timeout` and `ucx`."""

    algorithm: Literal["automatic", "flat", "leader", "rail"] = "automatic"
    nodes: Sequence[int] = ()  # a label for each rank's node; by default, ranks of one host share a node
    timeout: float = 60.0  # seconds, for each wait
    windows: bool = True
    ucx: bool = True  # whether host tensors may cross nodes through UCX; if any rank's cannot, none do


class Communicator:
    """The ranks of an `all_to_all`, or of a gate or loss. Construction is collective and blocking."""

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str = "cpu",
        exchange: Exchange = Exchange(),  # noqa: B008 (it is frozen)
    ) -> None:
        place = Place(device)
        peers = fastest_peers(resolve(group), place.device, exchange)
        self.links = Links(peers, place, exchange)
        self.rank, self.size = peers.rank, peers.size
        self.why_no_ucx = peers.why_no_ucx  # empty if the ranks use it
        self.handle = handle_for(self.links, owns=True)

    def __deepcopy__(self, memo: dict[int, object]) -> "Communicator":
        return self


class Links:
    """A compiled communicator. All of its calls are collective, and have the deadline."""

    def __init__(self, peers: Peers | Alone, place: Place, exchange: Exchange) -> None:
        self.place = place
        self.rank, self.size = peers.rank, peers.size
        self.native = self.place.connect("Communicator", peers, exchange)

    def links_on(self, device: torch.device) -> "Links":
        """A dispatcher's handle answers this too, and so stands in for a communicator's."""
        return self

    def exchange(self, send: Tensor, send_counts: Counts = None, receive_counts: Counts = None) -> Tensor:
        send = send.contiguous()
        receive = _room_for(send, receive_counts)
        tensors = {"send": flat_bytes(send), "receive": flat_bytes(receive)}
        if send_counts is None or receive_counts is None:
            self.place.call(self.native.all_to_all, tensors)
            return receive
        row = math.prod(send.shape[1:]) * send.element_size()
        arrived = self.place.call(self.native.all_to_all_v, tensors, [count * row for count in send_counts])
        if arrived != [count * row for count in receive_counts]:
            raise ValueError(
                f"hmoe: receive_counts is {list(receive_counts)}, with rows of {row} bytes, "
                f"but the ranks sent {arrived} bytes."
            )
        return receive

    def gather(self, mine: Tensor) -> Tensor:
        """Stacks the ranks' tensors, which have one shape."""
        everyone = mine.new_empty(self.size, *mine.shape)
        tensors = {"send": flat_bytes(mine.contiguous()), "receive": flat_bytes(everyone)}
        self.place.call(self.native.all_gather, tensors)
        return everyone

    def gather_objects(self, purpose: str, mine: T) -> list[T]:
        """On the CPU. Ranks that come for different purposes all raise."""
        text = bytearray(pickle.dumps(mine))
        heads = self.gather(torch.tensor([zlib.crc32(purpose.encode()), len(text)], device="cpu"))
        purposes, lengths = heads.T.tolist()
        if len(set(purposes)) > 1:
            raise RuntimeError(
                f"hmoe: rank {self.rank} is here for {purpose}, but a peer is in another call."
            )
        texts = bytearray(max(lengths) * self.size)
        arrived = self.gather(torch.frombuffer(text.ljust(max(lengths)), dtype=torch.uint8))
        torch.frombuffer(texts, dtype=torch.uint8).copy_(arrived.flatten())
        return [pickle.loads(texts[rank * max(lengths) :][:length]) for rank, length in enumerate(lengths)]


def fastest_peers(group: dist.ProcessGroup | None, device: torch.device, exchange: Exchange) -> Peers | Alone:
    """They use UCX for host tensors on several nodes, if all can. Collective."""
    if group is None:
        return Alone()
    peers = Peers(group, device, exchange.timeout)
    if device.type != "cpu" or peers.size == 1 or (group in _on_one_host and not exchange.nodes):
        return peers
    if not has_gloo(group):  # a dispatcher starts on the host, and would open ports that no token uses
        peers.why_no_ucx = "the process group is only for GPUs."
        return peers
    # Unlike the group's own collective calls, these have the deadline, and leave it usable after one.
    over_gloo = Links(peers, Place(device), replace(exchange, windows=False))
    if over_gloo.native.nodes() > 1:
        gather = functools.partial(over_gloo.gather_objects, "the start of UCX")
        peers.ucx, peers.why_no_ucx = ucx.connect(group, gather, exchange.ucx, exchange.timeout)
    elif not exchange.nodes:
        _on_one_host.add(group)
    return peers


def _room_for(send: Tensor, receive_counts: Counts) -> Tensor:
    return send.new_empty(send.shape[0] if receive_counts is None else sum(receive_counts), *send.shape[1:])


@operator(
    "all_to_all(Tensor ranks, Tensor send, SymInt[]? send_counts, SymInt[]? receive_counts) -> Tensor",
    lambda ranks, send, send_counts, receive_counts: _room_for(send, receive_counts),
)
def _all_to_all(ranks: Tensor, send: Tensor, send_counts: Counts, receive_counts: Counts) -> Tensor:
    return target_of(ranks).links_on(send.device).exchange(send, send_counts, receive_counts)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.ranks, _, ctx.sent, ctx.received = inputs


_all_to_all.register_autograd(
    lambda ctx, gradient: (None, _all_to_all(ctx.ranks, gradient, ctx.received, ctx.sent), None, None),
    setup_context=_remember,
)


def all_to_all(
    ranks: Communicator, send: Tensor, send_counts: Counts = None, receive_counts: Counts = None
) -> Tensor:
    """Sends the r-th block of `send`'s first dimension to rank r, and returns the arrivals in rank order.

    Blocks are equal, unless both counts give their rows. Any dtype. Collective, as is its backward pass.
    """
    require_tensor("send", send)
    if send.dim() == 0:
        raise ValueError("hmoe: send is a scalar; it needs a first dimension to split.")
    if send_counts is None and receive_counts is None:
        if len(send) % ranks.size != 0:
            raise ValueError(f"hmoe: send has {len(send)} rows, which is not {ranks.size} equal blocks.")
        return _all_to_all(ranks.handle, send, None, None)
    if send_counts is None or receive_counts is None:
        raise ValueError("hmoe: give both send_counts and receive_counts, or neither.")
    for name, counts in (("send_counts", send_counts), ("receive_counts", receive_counts)):
        if len(counts) != ranks.size or min(counts) < 0:
            raise ValueError(f"hmoe: {name} is {list(counts)}; it needs {ranks.size} counts, none negative.")
    if sum(send_counts) != len(send):
        raise ValueError(f"hmoe: send_counts sums to {sum(send_counts)}, but send has {len(send)} rows.")
    return _all_to_all(ranks.handle, send, list(send_counts), list(receive_counts))
