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
        matrix = re.fullmatch(r"llvm\.amdgcn\.(wmma|mfma)\.f32\.([\dx]+)\.?([a-z]\w+)(?:\.1k|\.(\w+))?", name)
        assert matrix, f"no stand-in for {name}"
        family, shape, a, b = matrix.groups()
        dtypes = formats[a], formats[b or a]
        assert all(int(modifier) == 0 for modifier in call.args[4:])
        return functools.partial(
            _multiply, table(family, shape, np.dtype(dtypes[0]).itemsize), dtypes, operands[:3]
        )

    return make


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
