"""Reads quantised rows. All of it is local."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .engine import Channel
from .formats import DTYPES, PARTS, CodedRows, bytes_of, check_parts
from .handles import target_of
from .library import operator

ScaleLayout = Literal["by_block", "packed_by_block", "tiled"]
LAYOUTS = get_args(ScaleLayout)
ALIGNED_ROWS = 4  # DeepGEMM's loads need 16 bytes
BLOCKS_TOGETHER = 4  # in an int32, and in a tile's row
TILE_ROWS = 128
_CODED = "Tensor channel, Tensor codes, Tensor? scales, Tensor? row_scales, str row_format"


def _values_like(
    channel: Tensor,
    codes: Tensor,
    scales: Any,
    row_scales: Any,
    row_format: str,
    hidden: int,
    dtype: torch.dtype,
) -> Tensor:
    return codes.new_empty(codes.shape[0], hidden, dtype=dtype)


def _write(method: str, output: Tensor, channel: Tensor, parts: tuple[Any, ...], *settings: str) -> None:
    place, native = target_of(channel).engine.built
    place.call(getattr(native, method), dict(zip(PARTS, parts, strict=True)) | {"output": output}, *settings)


@operator(f"decode({_CODED}, int hidden, ScalarType dtype) -> Tensor", _values_like, ordered=False)
def _decode(
    channel: Tensor, codes: Tensor, scales: Any, row_scales: Any, row_format: str, *form: Any
) -> Tensor:
    values = _values_like(channel, codes, scales, row_scales, row_format, *form)
    _write("decode", values, channel, (codes, scales, row_scales), row_format)
    return values


def _rounded_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def _arranged_like(
    channel: Tensor, codes: Tensor, scales: Any, row_scales: Any, row_format: str, layout: str
) -> Tensor:
    stored = DTYPES[row_format].scales
    blocks = 1 if stored is None or scales is None else scales.shape[1] // stored.itemsize
    if layout == "tiled":
        size = _rounded_up(codes.shape[0], TILE_ROWS) * _rounded_up(blocks, BLOCKS_TOGETHER)
        return codes.new_empty(size)
    rows = _rounded_up(codes.shape[0], ALIGNED_ROWS)
    if layout == "by_block":
        return codes.new_empty(blocks, rows, dtype=torch.float32)
    return codes.new_empty(_rounded_up(blocks, BLOCKS_TOGETHER) // BLOCKS_TOGETHER, rows, dtype=torch.int32)


@operator(f"arrange_scales({_CODED}, str layout) -> Tensor", _arranged_like, ordered=False)
def _arrange(channel: Tensor, codes: Tensor, scales: Any, row_scales: Any, *settings: str) -> Tensor:
    arranged = _arranged_like(channel, codes, scales, row_scales, *settings)
    _write(
        "arrange_scales", arranged.view(-1).view(torch.uint8), channel, (codes, scales, row_scales), *settings
    )
    return arranged


def _arguments(channel: Channel, rows: CodedRows) -> tuple[Any, ...]:
    if not isinstance(rows, CodedRows):
        raise ValueError(f"hmoe: rows is a {type(rows).__name__}; it must be CodedRows.")
    check_parts(rows)
    if rows.format is None:
        raise ValueError("hmoe: these rows have no format, so their codes and scales mean nothing to hmoe.")
    scales = None if rows.scales is None else bytes_of(rows.scales)
    row_scales = None if rows.row_scales is None else rows.row_scales.detach()
    return channel.handle, bytes_of(rows.codes), scales, row_scales, rows.format


def decode(channel: Channel, rows: CodedRows, hidden: int, dtype: torch.dtype) -> Tensor:
    return _decode(*_arguments(channel, rows), hidden, dtype)


def arrange_scales(channel: Channel, rows: CodedRows, layout: ScaleLayout) -> Tensor:
    if layout not in LAYOUTS:
        raise ValueError(f"hmoe: layout is {layout!r}; it must be one of {', '.join(LAYOUTS)}.")
    arguments = _arguments(channel, rows)
    arranged = _arrange(*arguments, layout)
    return arranged.view(DTYPES[arguments[-1]].scales) if layout == "tiled" else arranged
