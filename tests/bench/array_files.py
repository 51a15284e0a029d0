"""Writes and reads the tools' arrays with the standard library alone."""

import ast
import json
import math
import struct

CODES = {"<f4": "f", "<f8": "d", "<i2": "h", "<u2": "H", "<i4": "i", "|b1": "?"}


def save(path, shape, values, dtype="<f8"):
    header = repr({"descr": dtype, "fortran_order": False, "shape": shape}).encode() + b"\n"
    data = struct.pack(f"<{len(values)}{CODES[dtype]}", *values)
    path.write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + data)


def load(data):
    end = 10 + struct.unpack("<H", data[8:10])[0]
    header = ast.literal_eval(data[10:end].decode())
    return list(struct.unpack(f"<{math.prod(header['shape'])}{CODES[header['descr']]}", data[end:]))


def bfloat16_bits(values):
    """Rounded towards zero."""
    return [struct.unpack("<HH", struct.pack("<f", value))[1] for value in values]


def save_bfloat16(path, shape, values):
    data = struct.pack(f"<{len(values)}H", *bfloat16_bits(values))
    tensors = {"tensor": {"dtype": "BF16", "shape": shape, "data_offsets": [0, len(data)]}}
    header = json.dumps(tensors).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
