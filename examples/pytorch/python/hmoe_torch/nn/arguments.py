"""Reads and changes the arguments of an operator."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from ..ops.private import member


def tensors_in(given: Any) -> Iterator[Tensor]:
    if isinstance(given, Tensor):
        yield given
    elif isinstance(given, (list, tuple, dict)):
        for each in given.values() if isinstance(given, dict) else given:
            yield from tensors_in(each)


def map_tensors(change: Callable[[Tensor], Any], given: Any) -> Any:
    if isinstance(given, Tensor):
        return change(given)
    if isinstance(given, dict):
        return {name: map_tensors(change, each) for name, each in given.items()}
    if type(given) in (list, tuple):
        return type(given)(map_tensors(change, each) for each in given)
    return given


def named_arguments(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All that the schema has, with their defaults."""
    declared = schema_of(operation).arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | {each.name: given for each, given in zip(declared, args, strict=False)} | kwargs


def schema_of(operation: Any) -> Any:
    return member(operation, "_schema", "an operation on the experts' parameters")


def written(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operation changes."""
    if not (schema := schema_of(operation)).is_mutable:
        return []
    given = named_arguments(operation, args, kwargs)
    return [given[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write]
