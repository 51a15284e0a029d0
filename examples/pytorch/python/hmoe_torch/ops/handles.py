"""Operators take only tensors and numbers, so a plan or a dispatcher reaches them as a tensor that names it.

A graph treats a handle as an input. So it is not specialised to a layer, and it frees a plan as it frees any
other tensor, whether or not a backward pass comes.
"""

import itertools
import weakref
from array import array
from typing import Any

import torch
from torch import Tensor

# `opcheck` wants close outputs from two runs of a call. Multiples of this are exact, and all close to zero.
_UNIT = 2.0**-80
_numbers = itertools.count(1)


class _Cell(array):
    """The memory of a handle, which lives until the last tensor on it is gone."""

    target: object


_targets: weakref.WeakValueDictionary[float, Any] = weakref.WeakValueDictionary()


def new_key(target: object) -> float:
    """For `target_of`. It does not keep the target alive."""
    key = next(_numbers) * _UNIT
    _targets[key] = target
    return key


def handle_for(target: object, *, owns: bool) -> Tensor:
    """Unless it `owns` the target, the target may hold the handle."""
    cell = _Cell("d", [new_key(target)])
    cell.target = target if owns else None
    return torch.frombuffer(cell, dtype=torch.float64)


def fake_handle() -> Tensor:
    return torch.empty(1, dtype=torch.float64, device="cpu")


def target_of(handle: Tensor | float) -> Any:
    if (target := _targets.get(handle if isinstance(handle, float) else handle.item())) is None:
        raise ValueError(
            "hmoe: this plan or dispatcher is gone. A graph does not keep a dispatcher alive, and a copy of "
            "a plan's handle, as offloading makes, does not keep the plan."
        )
    return target
