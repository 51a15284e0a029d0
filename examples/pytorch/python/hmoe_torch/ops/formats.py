"""Quantised rows, and tokens that a dispatch is to quantise. docs/formats.md defines the formats."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .place import packed, require_matrix

RowFormat = Literal["fp8", "fp8-pow2", "mxfp8", "mxfp4", "nvfp4", "int8"]
PARTS = ("codes", "scales", "row_scales")


class Dtypes(NamedTuple):
    codes: torch.dtype | None
    scales: torch.dtype | None
    row_scales: torch.dtype | None = None


DTYPES: dict[str, Dtypes] = {
    "fp8": Dtypes(torch.float8_e4m3fn, torch.float32),
    "fp8-pow2": Dtypes(torch.float8_e4m3fn, torch.float8_e8m0fnu),
    "mxfp8": Dtypes(torch.float8_e4m3fn, torch.float8_e8m0fnu),
    "mxfp4": Dtypes(torch.float4_e2m1fn_x2, torch.float8_e8m0fnu),
    "nvfp4": Dtypes(torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float32),
    "int8": Dtypes(torch.int8, None, torch.float32),
}
BLOCKS = {"fp8": 128, "fp8-pow2": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}  # values with one scale


def part_widths(name: str, hidden: int) -> tuple[int, int, int]:
    """For fake kernels: the bytes of a row's codes and of its scales, and its number of row scales."""
    codes, scales, row_scales = DTYPES[name]
    return (
        (hidden + 1) // 2 if codes == torch.float4_e2m1fn_x2 else hidden,
        0 if scales is None else (hidden + BLOCKS[name] - 1) // BLOCKS[name] * scales.itemsize,
        0 if row_scales is None else 1,
    )


@dataclass(frozen=True, eq=False)
class CodedRows:
    """Codes and their scales, as matrices with a row for each row of values. They carry no gradient.

    A dispatch sends them as they are. Without a `format`, `codes` and `scales` may have any dtype and width.
    With one, they have its dtypes or uint8. `rows[first:end]` gives some of them, such as one expert's.
    A format's codes are float8_e4m3fn, float4_e2m1fn_x2 or int8, and its scales float32, float8_e8m0fnu or
    float8_e4m3fn.
    """

    codes: Tensor
    scales: Tensor | None = None  # of each row's blocks
    row_scales: Tensor | None = None  # [rows, 1] float32: int8's scale, or NVFP4's divisor
    format: RowFormat | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "CodedRows":
        return self._map(lambda part: part[rows])

    def clone(self) -> "CodedRows":
        """A copy with contiguous parts, which holds no inbox."""
        return self._map(lambda part: packed(bytes_of(part)).view(part.dtype))

    def parts(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.scales, self.row_scales

    def _map(self, change: Callable[[Tensor], Tensor]) -> "CodedRows":
        parts = zip(PARTS, self.parts(), strict=True)
        return replace(self, **{name: change(part) for name, part in parts if part is not None})


@dataclass(frozen=True, eq=False)
class TokensToQuantize:
    """What `quantize` gives."""

    tokens: Tensor
    format: RowFormat
    largest_magnitude: float
    decode: bool


Coded = CodedRows | TokensToQuantize


def quantize(
    tokens: Tensor, format: RowFormat, largest_magnitude: float = 0.0, *, decode: bool = False
) -> TokensToQuantize:
    """Takes the place of `tokens` in any dispatch, which quantises them. Nothing is computed or checked here.

    The rows arrive as `CodedRows`. With `decode` they arrive as values of the tokens' dtype, whose gradient
    goes straight through to the tokens. For "nvfp4", a `largest_magnitude` above 0 replaces each row's own.
    """
    return TokensToQuantize(tokens, format, largest_magnitude, decode)


def is_format(name: object) -> bool:
    return isinstance(name, str) and name in DTYPES


def native_format(argument: str, name: str | None) -> str:
    """The name as the compiled module takes it. It refuses an unknown one."""
    if name is not None and not is_format(name):
        raise ValueError(f"hmoe: {argument} is {name!r}; it must be one of {', '.join(DTYPES)}.")
    return name or "none"


def check_coded(sent: Coded) -> None:
    if isinstance(sent, CodedRows):
        return check_parts(sent)
    if sent.format is None:
        raise ValueError(f"hmoe: format is None; it must be one of {', '.join(DTYPES)}.")
    native_format("format", sent.format)
    if not isinstance(sent.largest_magnitude, (int, float)):
        raise ValueError(f"hmoe: largest_magnitude is {sent.largest_magnitude!r}; it must be a number.")
    return require_matrix("tokens", sent.tokens)


def check_parts(rows: CodedRows) -> None:
    """The compiled module checks their shapes."""
    native_format("format", rows.format)
    natural = DTYPES[rows.format] if rows.format else Dtypes(None, None)
    for name, part, dtype in zip(PARTS, rows.parts(), natural, strict=True):
        if part is None and name != "codes":
            continue
        require_matrix(name, part)
        assert part is not None
        if name == "row_scales" and part.dtype != torch.float32:
            raise ValueError(f"hmoe: row_scales are {part.dtype}; they must be float32.")
        if dtype is not None and part.dtype not in (dtype, torch.uint8):
            raise ValueError(
                f"hmoe: {name} are {part.dtype}; in {rows.format} they must be {dtype} or uint8."
            )


def bytes_of(part: Tensor) -> Tensor:
    # Only rows with a stride of 1 can be viewed as another size, even if they have one element.
    return (part if part.stride(1) == 1 else packed(part)).detach().view(torch.uint8)
