"""Makes the compiled dispatcher's calls for quantised rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from ._formats import (
    DTYPES,
    PARTS,
    Coded,
    CodedRows,
    TokensToQuantize,
    bytes_of,
    check_parts,
    is_format,
    native_format,
)
from ._place import Place, require_matrix

if TYPE_CHECKING:
    from ._dispatch import Plan

ScaleLayout = Literal["by_block", "packed_by_block", "tiled"]
LAYOUTS = ("by_block", "packed_by_block", "tiled")
ALIGNED_ROWS = 4  # DeepGEMM's loads need 16 bytes


def check_sent(sent: Coded) -> None:
    if isinstance(sent, CodedRows):
        return check_parts(sent)
    if sent.format is None:
        raise ValueError(f"hmoe: format is None; it must be one of {', '.join(DTYPES)}.")
    native_format("format", sent.format)
    if not isinstance(sent.largest_magnitude, int | float):
        raise ValueError(f"hmoe: largest_magnitude is {sent.largest_magnitude!r}; it must be a number.")
    if not isinstance(sent.tokens, Tensor):
        raise ValueError(f"hmoe: tokens is a {type(sent.tokens).__name__}; it must be a tensor.")
    return require_matrix("tokens", sent.tokens)


def _native_parts(rows: CodedRows) -> dict[str, Tensor | None]:
    scales = None if rows.scales is None else bytes_of(rows.scales)
    return {"codes": bytes_of(rows.codes), "scales": scales, "row_scales": rows.row_scales}


def _arguments(sent: Coded) -> tuple[tuple[str, float], dict[str, Tensor | None]]:
    if isinstance(sent, CodedRows):
        return (sent.format or "none", 0.0), {"tokens": None, **_native_parts(sent)}
    return (sent.format, float(sent.largest_magnitude)), {"tokens": sent.tokens, **dict.fromkeys(PARTS)}


def views_of(sent: Coded, place: Place) -> list[object]:
    settings, tensors = _arguments(sent)
    return [*settings, *(place.view(name, tensor) for name, tensor in tensors.items())]


def arrivals(native: Any, place: Place, sent: Coded, lent: Sequence[Any]) -> list[Any]:
    """The inbox's rows in the form that was asked for, and then its other tensors."""
    if isinstance(sent, CodedRows):
        dtypes = [None if part is None else part.dtype for part in sent._parts()]
    else:
        dtypes = list(DTYPES[sent.format])
    codes, scales, row_scales = (
        None if part is None else torch.from_dlpack(part).view(dtype)
        for part, dtype in zip(lent[0], dtypes, strict=True)
    )
    rows = CodedRows(codes, scales, row_scales, sent.format)
    if isinstance(sent, TokensToQuantize) and sent.decode:
        rows = decode(native, place, rows, sent.tokens.shape[1], sent.tokens.dtype)
    return [rows, *map(torch.from_dlpack, lent[1:])]


def send_planned(plan: "Plan", sent: Coded) -> list[Any]:
    check_sent(sent)
    settings, tensors = _arguments(sent)
    lent = plan._move(plan._moe.dispatch_coded, plan._native, *settings, **tensors)
    return arrivals(plan._moe, plan._place, sent, lent)


def refuse(native: Any, path: str, sent: Coded, cause: str) -> None:
    """Raises on all ranks. It returns if the format is unknown, since the others' call then is too."""
    if isinstance(sent, CodedRows) and sent.format is None:
        codes, scales, row_scales = map(_row_bytes, sent._parts())
        native.refuse_coded(path, cause, "none", codes, scales, row_scales // torch.float32.itemsize)
    elif is_format(sent.format):
        native.refuse_coded(path, cause, sent.format, 0, 0, 0)


def _row_bytes(part: object) -> int:
    return part.shape[-1] * part.element_size() if isinstance(part, Tensor) and part.dim() > 0 else 0


def _views_to_read(place: Place, rows: CodedRows) -> list[object]:
    if not isinstance(rows, CodedRows):
        raise ValueError(f"hmoe: rows is a {type(rows).__name__}; it must be CodedRows.")
    check_parts(rows)
    if rows.format is None:
        raise ValueError("hmoe: these rows have no format, so their codes and scales mean nothing to hmoe.")
    return [rows.format, *(place.view(name, part) for name, part in _native_parts(rows).items())]


def decode(native: Any, place: Place, rows: CodedRows, hidden: int, dtype: torch.dtype) -> Tensor:
    views = _views_to_read(place, rows)
    values = torch.empty(len(rows), hidden, dtype=dtype, device=place.device)
    native.decode(*views, place.view("output", values))
    return values


def arrange_scales(native: Any, place: Place, rows: CodedRows, layout: ScaleLayout) -> Tensor:
    if layout not in LAYOUTS:
        raise ValueError(f"hmoe: layout is {layout!r}; it must be one of {', '.join(LAYOUTS)}.")
    size = native.arranged_bytes(layout, *_views_to_read(place, rows))
    arranged = torch.empty(size, dtype=torch.uint8, device=place.device)
    # A view is a capsule, which serves one call.
    native.arrange_scales(layout, *_views_to_read(place, rows), place.view("output", arranged))
    assert rows.format is not None
    stored = DTYPES[rows.format].scales
    if layout == "tiled":
        return arranged.view(stored)
    blocks = 1 if stored is None else _row_bytes(rows.scales) // stored.itemsize
    all_rows = len(rows) + -len(rows) % ALIGNED_ROWS
    if layout == "by_block":
        return arranged.view(torch.float32).view(blocks, all_rows)
    return arranged.view(torch.int32).view(-(-blocks // torch.int32.itemsize), all_rows)
