"""Runs a `GemmSpec` under a given schedule, and compares it with float64."""

import ctypes
from typing import NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir

import tvm_fp8
from tests.support.gemm_oracle import assert_equal, integers, nvfp4_scales, poison, product, scales, widened
from tvm_fp8.hardware.formats import SUB_BYTE
from tvm_fp8.kernels.gemm import GemmSpec, Order, gemm_func
from tvm_fp8.legalize import pack
from tvm_fp8.match.matmul import recognize
from tvm_fp8.ops.program import _DLTensor
from tvm_fp8.schedule import hopper

HOPPER = tvm_fp8.target("sm_90a")
ROWS = {"scale_a": "row", "scale_b": "row"}
BLOCKS = {"scale_a": "1x128", "scale_b": "128x128"}
FAST = {"accumulate": "fast"}
SPARE_ROWS = 3  # after the output, to catch stores past its end


def spec(n=200, k=464, out_dtype="float32", **fields):
    return GemmSpec(n, k, out_dtype=out_dtype, **fields)


def scheduled(func, config, tensorize=True):
    func = gemm_func(func) if isinstance(func, GemmSpec) else func
    sch = s_tir.Schedule(func)
    hopper.apply(sch, recognize(func), config, HOPPER, tensorize)
    return sch


def stored(kind, scale):
    """A scale as the kernel wants it. NaN fills the padding."""
    if kind == "1x128":
        padding = [(0, 0)] * (scale.ndim - 1) + [(0, -scale.shape[-2] % 4)]
        return np.pad(scale.swapaxes(-1, -2), padding, constant_values=np.nan)
    if kind == "1x32":
        return np.pad(scale, [(0, 0)] * (scale.ndim - 1) + [(0, -scale.shape[-1] % 4)], constant_values=1)
    return scale.reshape(1) if kind == "tensor" else scale


class Pitched(NamedTuple):
    """The first `columns` of each row of `storage`."""

    storage: np.ndarray
    columns: int


def laid_out(operand, order):
    """NaN fills the gaps between its rows."""
    if order == Order():
        return operand
    rows = operand.swapaxes(-1, -2) if order.transposed else operand
    columns = rows.shape[-1]
    storage = poison(
        (*rows.shape[:-1], order.pitch or columns + -columns % (16 // rows.itemsize)), str(rows.dtype)
    )
    storage[..., :columns] = rows
    return Pitched(storage, columns)


def problem(spec, m):
    """(the kernel's inputs, the result: NaN where nothing may be stored)"""
    lead = () if spec.grouping == "plain" else (spec.groups,)
    shapes = (*(() if spec.grouping == "contiguous" else lead), m, spec.k), (*lead, spec.n, spec.k)
    kinds, dtypes = (spec.scale_a, spec.scale_b), (spec.a_dtype, spec.b_dtype)
    q = [integers(shapes[i], dtypes[i], seed=i) for i in range(2)]
    s = [scales(kinds[i], shapes[i], seed=i + 2) for i in range(2)]
    blocks = [nvfp4_scales(shapes[i], seed=i + 6) for i in range(2)] if spec.nvfp4 else []
    wide = [x.astype("f8") * y.astype("f8").repeat(16, -1) for x, y in zip(q, blocks, strict=False)] or q
    result = product(*(widened(wide[i], kinds[i], s[i]) for i in range(2)))
    inputs = q + blocks + [stored(kinds[i], s[i]) for i in range(2) if s[i] is not None]
    if spec.bias:
        inputs.append(integers((*lead, spec.n), spec.bias, seed=4))
        result += inputs[-1].astype("float64")[..., None, :]
    if spec.activation:
        assert spec.activation == "relu"  # the others are not exact
        result = result.clip(min=0)
    if spec.residual:
        inputs.append(integers(result.shape, spec.residual, seed=5))
        result += inputs[-1].astype("float64")
    for at, order in enumerate((spec.a_order, spec.b_order)):
        inputs[at] = laid_out(inputs[at], order)
    random, row = np.random.default_rng(m), np.arange(m)[:, None]
    if spec.grouping == "masked":
        inputs.append(np.array([0, m, *random.integers(0, m + 1, spec.groups - 2)], "int32"))
        result = np.where(row < inputs[-1][:, None, None], result, np.nan)
    if spec.grouping == "contiguous":
        ends = np.sort(random.integers(0, m + 1, spec.groups))
        inputs.append(np.array([ends[0], *ends], "int32"))
        groups = [(first <= row) & (row < end) for first, end in zip(inputs[-1], ends, strict=False)]
        result = np.select(groups, list(result), np.nan)
    return inputs, result


def tensor(array, device):
    if isinstance(array, Pitched):
        return strided_view(tensor(array.storage, device), array.columns)
    upload = pack if str(array.dtype) in SUB_BYTE else tvm.runtime.tensor
    return upload(np.ascontiguousarray(array), device)


def strided_view(whole, columns):
    """TVM cannot slice a tensor, so this narrows the shape in a DLPack capsule of it."""
    capsule = whole.__dlpack__()
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    raw = _DLTensor.from_address(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))
    raw.shape[raw.ndim - 1] = columns
    return tvm_ffi.from_dlpack(capsule)


def run(kernel, inputs, shape, dtype, device):
    count = int(np.prod(shape))
    room = tvm.runtime.tensor(poison(count + SPARE_ROWS * shape[-1], dtype), device)
    kernel(*[tensor(x, device) for x in inputs], room._create_view(shape))
    got = room.numpy()
    assert np.isnan(got[count:].astype("float32")).all(), "stored past the end"
    return got[:count].reshape(shape)


def check(kernel, spec, m, device):
    inputs, expected = problem(spec, m)
    assert_equal(run(kernel, inputs, expected.shape, spec.out_dtype, device), expected, spec.out_dtype)
