"""Lets the ranks of a server sleep until there is work."""

import math
from datetime import timedelta

import torch
import torch.distributed as dist

from .exchange import Exchange
from .groups import resolve
from .peers import Alone, Peers
from .place import compiled_module

# Gloo ends any wait at its group's timeout, unless it is given another. It counts nanoseconds in 64 bits.
A_CENTURY = timedelta(days=36525)


class WorkSignal:
    """`hmoe::work_signal` on a process group's Gloo. Construction is collective and blocking."""

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        exchange: Exchange = Exchange(),  # noqa: B008 (it is frozen)
    ) -> None:
        group = resolve(group)
        peers = Alone() if group is None else Peers(group, torch.device("cpu"), exchange.timeout, A_CENTURY)
        self._native = compiled_module("cpu").WorkSignal(peers, exchange)

    def wait(self, work: int = 0, longest_idle: float = math.inf) -> int:
        """Sleeps until every rank has called it, and returns the largest `work`; 0 means none. Collective.

        A rank that knows of no work waits for up to `longest_idle` seconds, and others for the timeout.
        """
        return self._native.wait(work, longest_idle)
