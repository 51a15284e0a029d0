"""Connects a group's ranks through UCX, or has them all agree on why they cannot."""

import contextlib
import fcntl
import importlib
import os
import socket
import struct
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

Gather = Callable[[Any], list[Any]]  # gives every rank's value, in rank order

MODULE = "hmoe_torch._ucx"
CONNECT_SECONDS = 10  # ample for ranks that have just met, and all that a firewall can cost
# Linux's request for a device's address, and its argument: the device's name, and an IPv4 address.
SIOCGIFADDR = 0x8915
IFREQ = struct.Struct("16s4x4s16x")

# So that a group's later dispatchers do not each wait for the same failure.
_failures: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


def connect(group: dist.ProcessGroup, gather: Gather, wanted: bool, timeout: float) -> tuple[object, str]:
    """Gives a transport and "" on all ranks, or None and the same reason on all. Collective."""
    own = _obstacle() if wanted else "Exchange has ucx=False."
    hosts, obstacles, failures = zip(*gather((socket.gethostname(), own, _failures.get(group))), strict=True)
    if reason := _first(obstacles) or next(filter(None, failures), ""):
        return None, reason
    devices = default_devices(hosts)
    if reason := _first(gather("" if devices else "no device has the host's address; set UCX_NET_DEVICES.")):
        return None, reason

    transport, failure = None, ""
    try:
        transport = importlib.import_module(MODULE).connect(
            lambda mine: b"".join(gather(mine)),
            group.rank(),
            group.size(),
            min(CONNECT_SECONDS, timeout / 2),  # ranks that did connect wait in the next gather meanwhile
            devices,
        )
    except ConnectionError as error:
        failure = "UCX could not connect: " + str(error).removeprefix("hmoe: ")
    if reason := _first(gather(failure)):
        _failures[group] = reason
        return None, reason
    return transport, ""


def default_devices(hosts: tuple[str, ...]) -> str:
    """UCX listens on every device that it may use, so it keeps to the network that Gloo listens on.

    Gives "" if that cannot be told.
    """
    if named := os.environ.get("UCX_NET_DEVICES") or os.environ.get("GLOO_SOCKET_IFNAME"):
        return named
    if len(set(hosts)) == 1:
        return "lo"
    with contextlib.suppress(OSError):
        own = socket.gethostbyname(socket.gethostname())
        for _, device in socket.if_nameindex():
            if _address_of(device) == own:
                return device
    return ""


def _address_of(device: str) -> str:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as any_socket:
        reply = fcntl.ioctl(any_socket, SIOCGIFADDR, IFREQ.pack(device.encode(), b""))
        return socket.inet_ntoa(IFREQ.unpack(reply)[1])
    return ""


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
