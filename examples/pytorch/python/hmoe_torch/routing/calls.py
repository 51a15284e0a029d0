"""What gates, capacity and losses share: their compiled object, and the forms of their arguments."""

import contextlib
import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, TypeAlias

import torch
from torch import Tensor

from ..ops.handles import target_of
from ..ops.place import Place, Tensors, require_matrix, require_tensor

_INT32_MAX = 2**31 - 1
_TOKENS_APART = 2**32
_SEEDS = 2**64
Seed: TypeAlias = int | Tensor | None


class Ranks(Protocol):
    """A `Communicator` or a `Dispatcher`. A call that is given one looks at the tokens of all its ranks."""

    handle: Tensor
    rank: int
    size: int


@dataclass(frozen=True)
class Options:
    """Fields of one of the library's structs. Operators take them as the text `description`."""

    kind: ClassVar[str] = ""
    description: ClassVar[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "description", describe(self.kind, **vars(self)))


def describe(kind: str, **fields: object) -> str:
    return "|".join([f"kind={kind}", *(f"{name}={value}" for name, value in fields.items())])


@functools.lru_cache
def options_from(description: str) -> SimpleNamespace:
    pairs = (field.partition("=") for field in description.split("|"))
    return SimpleNamespace(**{name: _value_from(text) for name, _, text in pairs})


def _value_from(text: str) -> object:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return {"True": True, "False": False}.get(text, text)


@functools.cache
def _made_on(device: torch.device) -> tuple[Place, Any]:
    place = Place(device)
    return place, place.make("Routing")


def call(method: str, ranks: Tensor | None, options: object, tensors: Tensors, *settings: object) -> None:
    """Runs on the device of the first tensor. With the handle of some `ranks`, it may be collective."""
    device = next(tensor.device for tensor in tensors.values() if tensor is not None)
    place, native = _made_on(device)
    over = None
    if ranks is not None:
        links = target_of(ranks).links_on(device)
        place, over = links.place, links.native
    place.call(lambda views: getattr(native, method)(over, options, views, *settings), tensors)


def handle_of(ranks: Ranks | None) -> Tensor | None:
    return None if ranks is None else ranks.handle


def check_logits(logits: Tensor, top_k: int) -> None:
    require_matrix("logits", logits)
    if not 1 <= top_k <= logits.shape[1]:
        raise ValueError(f"hmoe: top_k is {top_k}; it must be from 1 to the {logits.shape[1]} experts.")


def empty_routing(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def first_token_of(given: int | None, ranks: Ranks | None) -> int:
    """By default the ranks' tokens are numbered far apart, so that one seed gives each rank other draws."""
    if given is not None:
        return given
    return 0 if ranks is None else ranks.rank * _TOKENS_APART


def draw_seed() -> Tensor:
    """From PyTorch's CPU generator, so `manual_seed` and checkpointing work as they do for dropout."""
    return torch.randint(_SEEDS // 2 - 1, (1,), device="cpu")


def as_seed(seed: Seed) -> Tensor | None:
    if seed is None or isinstance(seed, Tensor):
        return seed
    return torch.full((1,), seed if seed < _SEEDS // 2 else seed - _SEEDS, dtype=torch.int64, device="cpu")


def number_of(seed: Tensor | None) -> int | None:
    return None if seed is None else int(seed) % _SEEDS


def as_floats(name: str, given: Tensor | None) -> Tensor | None:
    if given is None:
        return None
    require_tensor(name, given)
    return given.float()


def require_integers(name: str, given: Tensor) -> None:
    require_tensor(name, given)
    if given.is_floating_point() or given.dtype == torch.bool:
        raise ValueError(f"hmoe: {name} is {given.dtype}; it must hold integers.")


def as_ids(name: str, ids: Tensor) -> Tensor:
    """As int32. An id that does not fit stays out of range."""
    require_integers(name, ids)
    return ids if ids.dtype == torch.int32 else ids.long().clamp(-_INT32_MAX, _INT32_MAX).int()


def as_mask(mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    require_tensor("mask", mask)
    if mask.is_floating_point():
        raise ValueError(
            f"hmoe: mask is {mask.dtype}, as an additive mask would be; give booleans or integers, "
            "with 0 for padding."
        )
    return (mask != 0).int().flatten()
