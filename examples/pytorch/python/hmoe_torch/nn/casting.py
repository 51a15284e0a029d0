"""What `.to()` and its kin do to a router's bias, and to split experts."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ..ops.private import member
from .split_tensor import SplitTensor, become_split

Conversion = Callable[[Tensor], Tensor]


def sparing(convert: Conversion, tensors: Iterable[Tensor | None]) -> Conversion:
    """`convert`, except that these only change their device. A rounded bias would send tokens elsewhere."""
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


def apply_in_place(experts: nn.Module, convert: Conversion, recurse: bool = True) -> nn.Module:
    """Stands in for `_apply`, which cannot convert a subclass that a compiled graph or a tool refers to."""
    modules = experts.modules() if recurse else [experts]
    tables = [member(module, "_parameters", "casting split experts") for module in modules]
    splits = [(table, key, p) for table in tables for key, p in table.items() if isinstance(p, SplitTensor)]
    try:
        for table, key, parameter in splits:
            table[key] = None
            with torch.no_grad():
                converted = convert(parameter)
            if converted is not parameter:
                become_split(
                    parameter, converted, None if parameter.grad is None else convert(parameter.grad)
                )
        return member(type(experts), "_apply", "casting split experts")(experts, convert, recurse)
    finally:
        for table, key, parameter in splits:
            table[key] = parameter
