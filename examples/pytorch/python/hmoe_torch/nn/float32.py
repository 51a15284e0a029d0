"""Keeps a router's bias in float32 when its module is cast. Rounding it would send tokens elsewhere."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ..ops.private import member

Conversion = Callable[[Tensor], Tensor]


def sparing(convert: Conversion, tensors: Iterable[Tensor | None]) -> Conversion:
    """`convert`, except that these tensors only change their device."""
    spared = {id(tensor) for tensor in tensors if tensor is not None and tensor.dtype == torch.float32}

    def convert_others(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        if id(tensor) in spared and converted.dtype != tensor.dtype:
            return tensor.to(converted.device)
        return converted

    return convert_others


def apply_sparing(
    module: nn.Module, names: list[str], convert: Conversion, recurse: bool = True
) -> nn.Module:
    """Stands in for the `_apply` of a module whose class is not ours."""
    return member(type(module), "_apply", "casting a swapped model")(
        module, sparing(convert, (getattr(module, name) for name in names)), recurse
    )
