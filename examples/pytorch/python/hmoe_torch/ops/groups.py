"""Process groups that hmoe needs beside the one that it is given."""

import hashlib
import weakref
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from .private import member

T = TypeVar("T")
Ranks = tuple[int, ...]  # of the default group

# By default group, because the others end with it.
_made: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[Ranks, str | None], dist.ProcessGroup]]
_made = weakref.WeakKeyDictionary()
_times_made: weakref.WeakKeyDictionary[dist.ProcessGroup, Counter[Ranks]] = weakref.WeakKeyDictionary()


def resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """None means the default group, if there is one."""
    if group is None:
        return dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"hmoe: group is {group!r}; it must be a process group that this rank is in.")
    return group


def ranks_of(group: dist.ProcessGroup) -> Ranks:
    return tuple(dist.get_process_group_ranks(group))


def group_of(ranks: Sequence[int], backend: str | None = None) -> dist.ProcessGroup:
    """Collective over these ranks alone, the first time."""
    groups = _made.setdefault(dist.group.WORLD, {})
    key = (tuple(ranks), backend)
    if key not in groups or not _is_alive(groups[key]):
        if list(ranks) != sorted(ranks):
            raise ValueError(f"hmoe: the group's ranks are {list(ranks)}; they must be in rising order.")
        groups[key] = _new_group_among(tuple(ranks), backend)
    return groups[key]


def _new_group_among(ranks: Ranks, backend: str | None) -> dist.ProcessGroup:
    """PyTorch would name it by a count of groups, which members may disagree on and the others would miss."""
    times = _times_made.setdefault(dist.group.WORLD, Counter())
    times[ranks] += 1
    name = hashlib.sha256(f"hmoe {ranks} {times[ranks]}".encode()).hexdigest()
    c10d, naming = dist.distributed_c10d, "_process_group_name"
    usual = member(c10d, naming, "a process group of hmoe's own")
    setattr(c10d, naming, lambda *_, **__: name)
    try:
        return dist.new_group(list(ranks), backend=backend, use_local_synchronization=True)
    finally:
        setattr(c10d, naming, usual)


def _is_alive(group: dist.ProcessGroup) -> bool:
    try:
        dist.get_backend(group)
    except ValueError:
        return False
    return True


def has_gloo(group: dist.ProcessGroup) -> bool:
    return "cpu:gloo" in dist.get_backend_config(group).split(",")


def with_gloo(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Ranks agree in host memory, which a group made with NCCL alone cannot carry."""
    return group if has_gloo(group) else group_of(ranks_of(group), "gloo")


def gather_objects(group: dist.ProcessGroup | None, mine: T) -> list[T]:
    """Every rank's value, in rank order. Collective, with the group's own deadline."""
    if group is None:
        return [mine]
    everyone = [mine] * group.size()
    dist.all_gather_object(everyone, mine, group=with_gloo(group))
    return everyone


def await_all_ranks(gloo: dist.ProcessGroup, timeout: float) -> None:
    try:
        dist.all_reduce(torch.zeros(1, device="cpu"), group=gloo, async_op=True).wait(
            timedelta(seconds=timeout)
        )
    except RuntimeError as failure:
        raise TimeoutError(
            f"hmoe: rank {gloo.rank()} waited {timeout:g} s for the others to start NCCL: {failure}"
        ) from failure
