"""Tells apart the layers that share a dispatcher, with no communication."""

import zlib


class LayerTag:
    """A copy's tag follows from the original's, so a copy made on one rank shifts no other layer's."""

    def __init__(self, value: int) -> None:
        self.value = value
        self._copies = 0

    def __deepcopy__(self, memo: dict[int, object]) -> "LayerTag":
        self._copies += 1
        return LayerTag(zlib.crc32(f"copy {self._copies} of {self.value}".encode()))
