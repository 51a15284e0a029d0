"""Moves hmoe's batches of messages over a process group. src/process_group.hpp makes it a transport."""

import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .groups import await_all_ranks, with_gloo
from .waiter import GROUPS_TIMEOUT, Finish, Waiter, Works

Messages = list[tuple[int, Any]]  # a peer, and a DLPack capsule of bytes

GLOO_TAGS = 2**31  # a tag is an int that is not negative


class Alone:
    """One rank, which sends nothing."""

    rank = 0
    size = 1
    has_nccl = False
    short_receives = False
    release_later = None
    ucx = None
    why_no_ucx = "the ranks are on one node."


class Peers:
    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        timeout: float,
        patience: timedelta = GROUPS_TIMEOUT,
    ) -> None:
        self.rank = group.rank()
        self.size = group.size()
        self.has_nccl = device.type == "cuda" and "cuda:nccl" in dist.get_backend_config(group).split(",")
        # Over TCP, its default, Gloo takes a message that is shorter than its receive.
        self.short_receives = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") == "TCP"
        self.ucx: object = None  # a compiled transport, which then carries every batch
        self.why_no_ucx = Alone.why_no_ucx if device.type == "cpu" else "the tensors are on a GPU."
        self._group = group
        self._gloo = with_gloo(group)
        self._device = device
        if self.has_nccl:
            # A group's first NCCL call must include every rank, which a batch need not, and has no deadline.
            await_all_ranks(self._gloo, timeout)
            dist.all_reduce(torch.zeros(1, device=device), group=group)
        self._waiter = Waiter(patience)
        self.release_later = self._waiter.release_later
        weakref.finalize(self, self._waiter.close)

    def start(self, sends: Messages, receives: Messages, tag: int, finish: Finish) -> None:
        tag %= GLOO_TAGS
        works: Works = []
        for post, messages in ((self._gloo.recv, receives), (self._gloo.send, sends)):
            for peer, data in messages:
                try:
                    works.append((peer, post([torch.from_dlpack(data)], peer, tag)))
                except RuntimeError as failure:  # the connection is already closed
                    finish(f"Gloo failed: {failure}", [peer])
                    return
        self._waiter.add(works, finish)

    def enqueue(self, sends: Messages, receives: Messages, stream: int) -> None:
        operations = [
            dist.P2POp(operation, torch.from_dlpack(data), group=self._group, group_peer=peer)
            for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
            for peer, data in messages
        ]
        ordered = torch.cuda.stream(torch.cuda.ExternalStream(stream, self._device) if stream else None)
        with ordered:
            for work in dist.batch_isend_irecv(operations):
                work.wait()  # with NCCL the stream waits, and the host does not


def peers_of(group: dist.ProcessGroup | None, device: torch.device, timeout: float) -> Peers | Alone:
    return Alone() if group is None else Peers(group, device, timeout)
