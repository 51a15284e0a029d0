"""What gates, capacity and losses share: their compiled objects, and the forms of their tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._exchange import Communicator
from ._place import Place, require_matrix

_INT32_MAX = 2**31 - 1


@functools.cache
def _made_on(device: torch.device, class_name: str) -> tuple[Place, Any]:
    place = Place(device)
    return place, place.make(class_name)


def _move(place: Place, method: Callable[..., None], tensors: dict[str, Tensor | None]) -> None:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    place.move(lambda *views: method(dict(zip(given, views, strict=True))), **given)


def call_here(class_name: str, method: str, options: object, **tensors: Tensor | None) -> None:
    """Runs on the device of `ids`."""
    place, native = _made_on(_device_of(tensors), class_name)
    _move(place, functools.partial(getattr(native, method), options), tensors)


def call_over(ranks: Communicator | None, method: str, *options: object, **tensors: Tensor | None) -> None:
    """Calls a method of `Balancing`, which is collective if there are `ranks`."""
    place, native = _made_on(_device_of(tensors), "Balancing")
    bound = functools.partial(getattr(native, method), None if ranks is None else ranks._native, *options)
    _move(place if ranks is None else ranks._place, bound, tensors)


def _device_of(tensors: dict[str, Tensor | None]) -> torch.device:
    ids = tensors["ids"]
    assert ids is not None
    return ids.device


def empty_routing(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    require_matrix("logits", logits)
    if not 1 <= top_k <= logits.shape[1]:
        raise ValueError(f"hmoe: top_k is {top_k}; it must be from 1 to the {logits.shape[1]} experts.")
    shape = len(logits), top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def as_ids(name: str, ids: Tensor) -> Tensor:
    """As int32. An id that does not fit stays out of range."""
    if ids.dtype == torch.int32:
        return ids
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"hmoe: {name} is {ids.dtype}; it must hold integers.")
    return ids.long().clamp(-_INT32_MAX, _INT32_MAX).int()


def as_mask(mask: Tensor | None) -> Tensor | None:
    if mask is not None and mask.is_floating_point():
        raise ValueError(
            f"hmoe: mask is {mask.dtype}, as an additive mask would be; give booleans or integers, "
            "with 0 for padding."
        )
    return None if mask is None else (mask != 0).int().flatten()
