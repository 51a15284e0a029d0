"""What a dispatcher has done on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Counters:
    """Totals since construction. The lists are by rank; messages and bytes leave out what windows carry."""

    choices: int
    dropped: int
    rows_received: list[int]
    messages_sent: list[int]
    bytes_sent: list[int]
    messages_received: list[int]
    bytes_received: list[int]
    wait_seconds: list[float]


def add_up(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Sums the counters of several compiled dispatchers."""

    def total(values: list[Any]) -> Any:
        return (
            [sum(each) for each in zip(*values, strict=True)] if isinstance(values[0], list) else sum(values)
        )

    return {name: total([part[name] for part in parts]) for name in parts[0]}
