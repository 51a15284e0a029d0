"""Connects a group's ranks through UCX, or has them all agree on why they cannot."""

import importlib
import os
import socket
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

Gather = Callable[[Any], list[Any]]  # gives every rank's value, in rank order

MODULE = "hmoe_torch._ucx"
CONNECT_SECONDS = 10  # ample for ranks that have just met, and all that a firewall can cost

# So that a group's later dispatchers do not each wait for the same failure.
_failures: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


def connect(group: dist.ProcessGroup, gather: Gather, wanted: bool, timeout: float) -> tuple[object, str]:
    """Gives a transport and "" on all ranks, or None and the same reason on all. Collective."""
    own = _obstacle() if wanted else "Exchange has ucx=False."
    hosts, obstacles, failures = zip(*gather((socket.gethostname(), own, _failures.get(group))), strict=True)
    if reason := _first(obstacles) or next(filter(None, failures), ""):
        return None, reason

    transport, failure = None, ""
    try:
        transport = importlib.import_module(MODULE).connect(
            lambda mine: b"".join(gather(mine)),
            group.rank(),
            group.size(),
            min(CONNECT_SECONDS, timeout / 2),  # ranks that did connect wait in the next gather meanwhile
            default_devices(hosts),
        )
    except ConnectionError as error:
        failure = "UCX could not connect: " + str(error).removeprefix("hmoe: ")
    if reason := _first(gather(failure)):
        _failures[group] = reason
        return None, reason
    return transport, ""


def default_devices(hosts: tuple[str, ...]) -> str:
    """UCX listens on every device that it may use, so it keeps to the network that Gloo was given."""
    return os.environ.get("GLOO_SOCKET_IFNAME") or ("lo" if len(set(hosts)) == 1 else "")


def _obstacle() -> str:
    try:
        importlib.import_module(MODULE)
    except ModuleNotFoundError:
        return "hmoe_torch was built without UCX; install libucx-dev, and then the package again."
    except ImportError as failure:
        return f"UCX cannot be loaded: {failure}."
    return ""


def _first(causes: list[str] | tuple[str, ...]) -> str:
    return next((f"on rank {rank}, {cause}" for rank, cause in enumerate(causes) if cause), "")
