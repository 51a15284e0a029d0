"""Split calls, which return at once and move their rows while the caller computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from .engine import Built

T = TypeVar("T")


@dataclass(eq=False)
class Begun:
    """What a split call's handle names. If that is dropped, `native` waits before the tensors go."""

    native: Any
    built: Built
    tensors: dict[str, Tensor]

    def end(self) -> Any:
        native, self.native = self.native, None
        try:
            return self.built.native.wait(native)
        except BaseException:
            self.built.place.release_later(self.tensors)
            raise

    def __del__(self) -> None:
        self.native = None


class Pending(Generic[T]):
    """A call that has begun. Leave its inputs unchanged until `wait`."""

    def __init__(self, end: Callable[[], T]) -> None:
        self._end: Callable[[], T] | None = end

    def wait(self) -> T:
        """Gives what the blocking call would have. On a GPU the stream waits, and the host does not."""
        end, self._end = self._end, None
        if end is None:
            raise ValueError("hmoe: this split call was already waited for.")
        return end()
