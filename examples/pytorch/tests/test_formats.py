"""The row formats on one rank, against ml_dtypes, torchao and the definitions in docs/formats.md."""

import math
import runpy
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

import hmoe_torch as hmoe

E4M3, E2M1, E8M0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
BLOCKS = {"fp8": 128, "fp8-pow2": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16, "int8": None}
DTYPES = {
    "fp8": (E4M3, torch.float32, None),
    "fp8-pow2": (E4M3, E8M0, None),
    "mxfp8": (E4M3, E8M0, None),
    "mxfp4": (E2M1, E8M0, None),
    "nvfp4": (E2M1, E4M3, torch.float32),
    "int8": (torch.int8, None, torch.float32),
}
CALLS = ["planned", "dispatch", "dispatch_tokens", "dispatch_shared"]
ONE = np.float32(1)


def tokens_of(count, hidden, dtype=torch.bfloat16):
    """Values of many sizes, in rows of many sizes."""
    torch.manual_seed(hidden)
    sizes = torch.randn(count, hidden).exp() * 2.0 ** torch.randint(-6, 6, (count, 1))
    return (torch.randn(count, hidden) * sizes).to(dtype)


def dispatcher_for(tokens, **options):
    hidden, dtype = tokens.shape[1], tokens.dtype
    return hmoe.Dispatcher(experts=1, top_k=1, hidden=hidden, dtype=dtype, max_tokens=256, **options)


def send(dispatcher, sent, call="planned"):
    """All to the one expert, so that the rows keep their order."""
    count = len(getattr(sent, "tokens", sent))
    routing = torch.zeros(count, 1, dtype=torch.int32), torch.ones(count, 1)
    if call == "planned":
        return hmoe.dispatch(dispatcher.plan(*routing), sent)
    return getattr(dispatcher, call)(*routing, sent).rows


def parts_of(rows):
    return rows.codes, rows.scales, rows.row_scales


def bits(part):
    if isinstance(part, torch.Tensor):
        part = part.view(torch.uint8).numpy()
    return None if part is None else np.ascontiguousarray(part).view(np.uint8).tolist()


def rounded(values, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return values.clip(-largest, largest).astype(dtype)


def by_definition(tokens, name, largest=None):
    """The codes, scales and row scales, and then each value as decoded and each block's scale."""
    x = tokens.float().numpy()
    count, width = x.shape
    block = BLOCKS[name] or width
    blocks = np.pad(x, ((0, 0), (0, -width % block))).reshape(count, -1, block)
    a = np.abs(blocks).max(2)
    code = ml_dtypes.float4_e2m1fn if name.endswith("4") else ml_dtypes.float8_e4m3fn
    top, stored, of_row = np.float32(ml_dtypes.finfo(code).max), None, None
    if name == "int8":
        scale = of_row = a / 127
        multiplier = 127 / a
    elif name == "fp8":
        scale = stored = a / top
        multiplier = top / a
    elif name == "nvfp4":
        of_row = 2688 / (a.max(1, keepdims=True) if largest is None else np.full((count, 1), largest, "f"))
        stored = rounded(a * (of_row * (ONE / 6)), ml_dtypes.float8_e4m3fn)
        scale = stored.astype("f") / of_row
        with np.errstate(divide="ignore"):
            multiplier = np.minimum(ONE / (stored.astype("f") * (ONE / of_row)), np.finfo("f").max)
    else:
        ratio = np.maximum(a, np.float32(1e-4 if name == "fp8-pow2" else 0)) / top
        scale = np.exp2(np.ceil(np.log2(ratio.astype("d")))).astype("f")
        stored, multiplier = scale.astype(ml_dtypes.float8_e8m0fnu), ONE / scale
    scaled = blocks * multiplier[..., None]
    codes = np.rint(scaled).astype(np.int8) if name == "int8" else rounded(scaled, code)
    values = (codes.astype("f") * scale[..., None]).reshape(count, -1)[:, :width]
    codes = codes.reshape(count, -1)[:, :width].view(np.uint8)
    if name.endswith("4"):
        halves = np.pad(codes, ((0, 0), (0, width % 2)))
        codes = halves[:, 0::2] | halves[:, 1::2] << 4
    return (codes, stored, of_row), torch.from_numpy(values), torch.from_numpy(scale)


@pytest.mark.parametrize("name", BLOCKS)
def test_every_call_gives_the_codes_and_scales_of_ml_dtypes(name):
    for hidden, dtype in ((1, torch.bfloat16), (301, torch.float16), (512, torch.float32)):
        tokens = tokens_of(9, hidden, dtype)
        dispatcher = dispatcher_for(tokens)
        parts, values, _ = by_definition(tokens, name)
        for call in CALLS:
            rows = send(dispatcher, hmoe.quantize(tokens, name), call)
            assert tuple(getattr(part, "dtype", None) for part in parts_of(rows)) == DTYPES[name]
            assert list(map(bits, parts_of(rows))) == list(map(bits, parts))
            assert torch.equal(dispatcher.decode(rows, torch.float32), values)
            decoded = send(dispatcher, hmoe.quantize(tokens, name, decode=True), call)
            assert decoded.dtype == dtype
            assert torch.equal(decoded, values.to(dtype))


def test_nvfp4_takes_a_largest_magnitude():
    tokens = tokens_of(9, 64)
    rows = send(dispatcher_for(tokens), hmoe.quantize(tokens, "nvfp4", 5.0))
    assert list(map(bits, parts_of(rows))) == list(map(bits, by_definition(tokens, "nvfp4", 5.0)[0]))


@pytest.mark.parametrize("name", ["fp8-pow2", "mxfp8", "mxfp4"])
def test_power_of_two_formats_are_those_of_torchao(name):
    tokens, code, block = tokens_of(64, 1024), DTYPES[name][0], BLOCKS[name]
    dispatcher = dispatcher_for(tokens)
    scales, codes = to_mx(tokens, code, block, ScaleCalculationMode.RCEIL)
    rows = send(dispatcher, hmoe.quantize(tokens, name))
    assert (bits(rows.codes), bits(rows.scales)) == (bits(codes), bits(scales))
    theirs = send(dispatcher, hmoe.CodedRows(codes, scales, format=name))
    values = to_dtype(codes, scales, code, block, torch.float32)
    assert torch.equal(dispatcher.decode(theirs, torch.float32), values)


def test_nvfp4_is_that_of_torchao_but_for_the_order_of_operations():
    torch.manual_seed(0)
    tokens = torch.randn(64, 1024).bfloat16()
    dispatcher = dispatcher_for(tokens)
    largest = tokens.abs().max().float()
    scales, codes = nvfp4_quantize(tokens, 16, largest / 2688)
    rows = send(dispatcher, hmoe.quantize(tokens, "nvfp4", float(largest)))
    for ours, theirs in ((rows.codes, codes), (rows.scales, scales)):
        assert np.not_equal(bits(ours), bits(theirs)).mean() < 0.01
    # With 2688 / A a power of two, and blocks whose scale is one too, no order rounds anything.
    tokens = tokens.clamp(-6, 6)
    tokens[:, ::16] = 6
    scales, codes = nvfp4_quantize(tokens, 16, torch.tensor(1 / 64))
    rows = send(dispatcher, hmoe.quantize(tokens, "nvfp4", 2688 / 64))
    assert (bits(rows.codes), bits(rows.scales)) == (bits(codes), bits(scales))


@pytest.mark.parametrize("name", BLOCKS)
def test_scales_are_arranged_as_products_read_them(name):
    tokens = tokens_of(133, 600)
    dispatcher = dispatcher_for(tokens)
    arrived = send(dispatcher, hmoe.quantize(tokens, name))
    all_scales = by_definition(tokens, name)[2]
    for first, end in ((0, 133), (5, 12), (3, 3)):
        rows, scales, padding = arrived[first:end], all_scales[first:end], -(end - first) % 4
        by_block = dispatcher.arrange_scales(rows, "by_block")
        assert torch.equal(by_block, torch.nn.functional.pad(scales.T, (0, padding)))
        if DTYPES[name][1] == E8M0:
            exponents = (scales.log2() + 127).to(torch.uint8)
            words = torch.nn.functional.pad(exponents, (0, -scales.shape[1] % 4, 0, padding))
            assert torch.equal(dispatcher.arrange_scales(rows, "packed_by_block"), words.view(torch.int32).T)
        if DTYPES[name][1] in (E8M0, E4M3) and len(rows) > 0:
            tiled = dispatcher.arrange_scales(rows, "tiled")
            assert tiled.dtype == rows.scales.dtype
            assert bits(tiled) == bits(to_blocked(rows.scales.view(torch.uint8)).flatten())


@pytest.mark.parametrize("name", BLOCKS)
def test_a_nan_or_an_infinity_shows_in_its_own_row(name):
    tokens = tokens_of(4, 200)
    tokens[1, 7], tokens[2, 199], tokens[3] = math.nan, -math.inf, 0
    decoded = send(dispatcher_for(tokens), hmoe.quantize(tokens, name, decode=True))
    assert not decoded[1, 7].isfinite()
    assert not decoded[2, 199].isfinite()
    assert decoded[0].isfinite().all()
    assert not decoded[3].any()


@pytest.mark.parametrize("call", CALLS)
def test_codes_of_any_dtype_and_stride_travel_as_they_are(call):
    dispatcher = dispatcher_for(tokens_of(0, 64))
    codes = torch.randint(-999, 999, (7, 5), dtype=torch.int16).T
    for own in (
        hmoe.CodedRows(codes),
        hmoe.CodedRows(codes, torch.randn(1, 5).double().T, torch.randn(5, 4)[:, ::2]),
        hmoe.CodedRows(codes[:0], torch.randn(0, 3), torch.randn(0, 1)),
    ):
        for sent, arrived in zip(parts_of(own), parts_of(send(dispatcher, own, call)), strict=True):
            assert arrived is sent is None or (arrived.dtype == sent.dtype and torch.equal(arrived, sent))


@pytest.mark.parametrize("call", CALLS)
def test_any_part_holds_its_inbox_and_copies_do_not(call):
    tokens = tokens_of(5, 64)
    dispatcher, expected = dispatcher_for(tokens, inboxes=2), by_definition(tokens, "mxfp8")[0][1]
    kept = [send(dispatcher, hmoe.quantize(tokens, "mxfp8"), call) for _ in range(3)]
    with torch.no_grad():
        kept += [send(dispatcher, hmoe.quantize(tokens, "mxfp8", decode=True), call) for _ in range(3)]
        scales = send(dispatcher, hmoe.quantize(tokens, "mxfp8"), call).scales
        for _ in range(3):
            send(dispatcher, hmoe.quantize(tokens * 8, "mxfp8"), call)
    assert bits(scales) == bits(kept[0].scales) == bits(expected)


def test_misuse_is_named():
    tokens = tokens_of(3, 64)
    dispatcher = dispatcher_for(tokens)
    rows = send(dispatcher, hmoe.quantize(tokens, "fp8"))
    for sent, text in (
        (hmoe.quantize(tokens, "fp6"), "format is 'fp6'; it must be one of fp8, fp8-pow2"),
        (hmoe.quantize(tokens, None), "format is None"),
        (hmoe.quantize(tokens, "fp8", 2.0), "only nvfp4 takes a largest_magnitude"),
        (hmoe.quantize(tokens, "nvfp4", "2"), "it must be a number"),
        (hmoe.CodedRows(rows.codes, format="fp8"), "scales has the shape"),
        (hmoe.CodedRows(rows.codes, rows.scales, format="mxfp8"), "scales are torch.float32; in mxfp8"),
        (hmoe.CodedRows(rows.codes, None, rows.scales.double()), "row_scales are torch.float64"),
        (hmoe.CodedRows(torch.zeros(3, 999)), "raise max_row_bytes"),
    ):
        for call in CALLS:
            with pytest.raises(ValueError, match=text):
                send(dispatcher, sent, call)
    for misuse, text in (
        (lambda: dispatcher.decode(hmoe.CodedRows(rows.codes)), "no format"),
        (lambda: dispatcher.decode(tokens), "it must be CodedRows"),
        (lambda: dispatcher.decode(rows, torch.int8), "dtype must be float32"),
        (lambda: dispatcher.arrange_scales(rows, "tiled"), "scales of one byte"),
        (lambda: dispatcher.arrange_scales(rows, "swizzled"), "layout is 'swizzled'"),
        (lambda: hmoe.MoE(dispatcher, hmoe.MIXTRAL, None, None, combine_format="e5m2"), "combine_format is"),
    ):
        with pytest.raises(ValueError, match=text):
            misuse()


def test_the_script_prints_the_errors_of_the_definitions(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["format_errors.py", "--rows", "8", "--hidden", "256"])
    runpy.run_path(str(Path(__file__).parents[1] / "format_errors.py"), run_name="__main__")
    table = capsys.readouterr().out
    torch.manual_seed(0)
    tokens = torch.randn(8, 256).bfloat16().float()
    for name in BLOCKS:
        error = (by_definition(tokens, name)[1] - tokens).norm() / tokens.norm()
        assert f"| `{name}` | {error:.2%} | {-10 * math.log10(error**2):.1f} dB |" in table
