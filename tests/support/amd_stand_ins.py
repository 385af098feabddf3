"""AMD's matrix instructions for `simt`, built from AMD's own tables and from nothing of the package."""

import csv
import functools
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tvm

_ROOT = Path(__file__).parents[2]
_FOLDERS = (
    os.environ.get("TVM_FP8_AMD_LAYOUTS"),
    _ROOT / "shared/amd-layouts",
    _ROOT.parent / "shared/amd-layouts",
)
_FORMATS = {"fp8": "float8_e4m3fn", "bf8": "float8_e5m2"}
_SCALED_FORMATS = ("float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")
_HALVES = {"f16": "float16", "bf16": "bfloat16"}
_FNUZ = {"fp8": "float8_e4m3fnuz", "bf8": "float8_e5m2fnuz"}


@functools.cache
def table(family, shape, itemsize):
    """For each of A, B and D, the arrays (row, column, lane, byte of that lane). B's row is k."""
    types = "fp8_fp8" if itemsize == 1 else "f16"
    name = f"{'rdna4' if family == 'wmma' else 'cdna3'}_v_{family}_f32_{shape}_{types}.csv"
    path = next((p for folder in _FOLDERS if folder and (p := Path(folder, name)).exists()), None)
    if path is None:
        pytest.skip(f"needs AMD's table {name}: see docs/amd.md")
    rows = list(csv.DictReader(path.read_text().splitlines()))

    def entry(x):
        return int(x["row"]), int(x["col"]), int(x["lane"]), 4 * int(x["register"]) + int(x["byte"])

    return {matrix: np.array([entry(x) for x in rows if x["matrix"] == matrix]).T for matrix in "ABD"}


def stand_ins(arch):
    formats = _HALVES | (_FNUZ if arch == "gfx942" else _FORMATS)

    def make(call, compiler):
        name = tvm.target.codegen.llvm_get_intrinsic_name(int(call.args[0]))
        operands = [compiler.expression(arg) for arg in call.args[1:]]
        if re.fullmatch(r"llvm\.amdgcn\.s\.wait(cnt|\.dscnt)", name):
            return lambda wave: None
        if name == "llvm.fmuladd":
            return lambda wave: operands[0](wave) * operands[1](wave) + operands[2](wave)
        if name == "llvm.exp":
            return lambda wave: np.exp(operands[0](wave))
        if name == "llvm.amdgcn.fmed3":
            return lambda wave: np.median(np.broadcast_arrays(*[x(wave) for x in operands]), 0)
        if pair := re.fullmatch(r"llvm\.amdgcn\.cvt\.pk\.(?:f32\.(\w+)|(\w+)\.f32)", name):
            assert int(call.args[-1]) == 0  # the low half of the word
            convert = _widen if pair[1] else _narrow
            return lambda wave: convert(formats[pair[1] or pair[2]], *[x(wave) for x in operands[:-1]])
        if name == "llvm.amdgcn.mfma.scale.f32.16x16x128.f8f6f4":
            return lambda wave: _multiply_scaled(wave, *[operand(wave) for operand in operands])
        matrix = re.fullmatch(r"llvm\.amdgcn\.(wmma|mfma)\.f32\.([\dx]+)\.?([a-z]\w+)(?:\.1k|\.(\w+))?", name)
        assert matrix, f"no stand-in for {name}"
        family, shape, a, b = matrix.groups()
        dtypes = formats[a], formats[b or a]
        assert all(int(modifier) == 0 for modifier in call.args[4:])
        return functools.partial(
            _multiply, table(family, shape, np.dtype(dtypes[0]).itemsize), dtypes, operands[:3]
        )

    return make


def _widen(dtype, word):
    return np.ascontiguousarray(word).view(dtype)[:, :2].astype("float32")


def _narrow(dtype, first, second, old):
    codes = np.hstack(np.broadcast_arrays(first, second)).astype(dtype)
    return old & ~0xFFFF | np.ascontiguousarray(codes).view(np.uint16)


def _multiply_scaled(wave, a, b, c, a_format, b_format, a_byte, a_scales, b_byte, b_scales):
    """AMD's calculator has no CDNA4. These are the register maps of Composable Kernel's mx_mfma_op test.

    The order of the bits is that of AMD's emulator, rocjitsu, and the formats' numbers are LLVM's.
    """
    assert wave.active.all() and wave.size == 64
    row, k = np.ogrid[:16, :128]

    def matrix(registers, code, byte, scales):
        dtype = _SCALED_FORMATS[code.item()]
        size = int(dtype[5])
        bits = np.unpackbits(np.ascontiguousarray(registers).view(np.uint8), 1, bitorder="little")
        codes = np.packbits(bits.reshape(64, 32, size), 2, bitorder="little")[..., 0]
        group, at = (k // 16 % 4, k // 64 * 16 + k % 16) if size == 8 else (k // 32, k % 32)
        scale = np.ascontiguousarray(scales).view("float8_e8m0fnu")[k // 32 * 16 + row, byte.item()]
        return codes[group * 16 + row, at].view(dtype).astype("float64") * scale.astype("float64")

    products = matrix(a, a_format, a_byte, a_scales) @ matrix(b, b_format, b_byte, b_scales).T
    lane, register = np.ogrid[:64, :4]
    return (c + products[lane // 16 * 4 + register, lane % 16]).astype("float32")


def _multiply(layouts, dtypes, operands, wave):
    assert wave.active.all() and wave.size == layouts["D"][2].max() + 1
    matrices = []
    for (row, column, lane, byte), dtype, operand in zip(
        layouts.values(), (*dtypes, "f4"), operands, strict=True
    ):
        held = np.ascontiguousarray(operand(wave)).view(dtype)
        matrices.append(np.empty((row.max() + 1, column.max() + 1)))
        matrices[-1][row, column] = held[lane, byte // held.itemsize].astype("float64")
    a, b, c = matrices
    result = np.empty_like(held)
    result[lane, byte // 4] = (c + a @ b)[row, column]
    return result
