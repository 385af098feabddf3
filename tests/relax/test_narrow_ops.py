"""Relax's `quantize` and `dequantize` on narrow floats, and tensors of FP6 and FP4."""

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_fp8
from tests.support.narrow_floats import (
    CPU,
    E2M1,
    E3M2,
    E4M3,
    E5M2,
    NATIVE,
    assert_same,
    backends,
    codes,
    narrowed,
    wide,
)
from tvm_fp8.ir import Var
from tvm_fp8.legalize import unpack

F32 = "float32"
cpu_and_gpu = backends(CPU, NATIVE)


def module(body, *types):
    inputs = [
        relax.Var(f"x{at}", relax.TensorType(shape, str(dtype))) for at, (shape, dtype) in enumerate(types)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        with builder.dataflow():
            result = builder.emit_output(body(*inputs))
        builder.emit_func_output(result)
    return builder.get()


def run(backend, body, *arrays, types=None):
    mod = module(body, *(types or [(x.shape, x.dtype) for x in arrays]))
    machine = relax.VirtualMachine(
        tvm_fp8.compile(mod, backend.target), tvm.cuda() if backend.on_gpu else tvm.cpu()
    )
    result = machine["main"](*map(backend.tensor, arrays))
    return unpack(result) if str(result.dtype).startswith(("float6", "float4")) else result.numpy()


@cpu_and_gpu
@pytest.mark.parametrize(("dtype", "axis", "out"), [(E4M3, 0, F32), (E5M2, -1, "float16")])
def test_dequantize_every_code(backend, dtype, axis, out):
    q, scale, zero = codes(dtype).reshape(16, 16), np.arange(1, 17, dtype=F32), np.arange(16, dtype="int8")
    along = np.s_[:, None] if axis == 0 else np.s_[:]
    exact = (q.astype(F32) - zero[along]) * scale[along]
    actual = run(backend, lambda *x: relax.op.dequantize(*x, axis, out), q, scale, zero)
    assert_same(actual, np.clip(exact, -np.finfo(out).max, np.finfo(out).max).astype(out))


@cpu_and_gpu
@pytest.mark.parametrize(("dtype", "zero"), [(E4M3, 0), (E5M2, 3)])
def test_quantize_every_half_with_one_rounding(backend, dtype, zero):
    x, scale = codes("float16"), np.array([0.3], "float16")
    with np.errstate(invalid="ignore"):
        quotient = x.astype(F32) / scale.astype(F32)
        expected = narrowed(quotient + zero if zero else quotient, dtype)
    body = lambda x, scale: relax.op.quantize(x, scale, relax.const(zero, "int8"), out_dtype=dtype)  # noqa: E731
    assert_same(run(backend, body, x, scale), expected)


@cpu_and_gpu
@pytest.mark.parametrize("constant", [False, True])
def test_a_weight_is_decoded_before_a_float_matmul(backend, constant):
    random = np.random.default_rng(0)
    x, weight = (
        random.integers(-3, 4, (5, 32)).astype(F32),
        (random.integers(-7, 8, (32, 16)) / 4).astype(E4M3),
    )

    def body(x, given):
        q = relax.const(tvm.runtime.tensor(weight)) if constant else given
        return relax.op.matmul(x, relax.op.dequantize(q, relax.const(2.0), relax.const(0, "int8")))

    assert_same(run(backend, body, x, weight), (x @ wide(weight) * 2).astype(F32))


@cpu_and_gpu
@pytest.mark.parametrize(("dtype", "shape"), [(E2M1, (4, 32)), (E2M1, (3, 7)), (E3M2, (3, 7))])
def test_results_and_temporaries_of_less_than_a_byte(backend, dtype, shape):
    x = np.random.default_rng(0).normal(0, 3, shape).astype(F32)
    assert_same(run(backend, lambda x: x.astype(dtype), x), narrowed(x, dtype))

    def through_memory(x):
        q = x.astype(dtype)
        return relax.op.max(q.astype(F32), 1, keepdims=True) + relax.op.flip(q, 1).astype(F32)

    actual = run(backend, through_memory, x, types=[((Var("m", "int64"), shape[1]), F32)])
    rounded = narrowed(x, dtype).astype(F32)
    assert_same(actual, rounded.max(1, keepdims=True) + rounded[:, ::-1])


def test_a_reduction_gets_the_schedule_that_it_gets_in_tir():
    mod = module(lambda x: relax.op.max(x.astype(F32)), ((512, 4096), E4M3))
    ptx = tvm_fp8.assembly(mod, "sm_90a")
    assert ptx.count(".entry") == 2 and "shfl.sync.idx" in ptx and "%ctaid" in ptx


@cpu_and_gpu
def test_a_reduction_of_fp8(backend):
    x = np.random.default_rng(0).integers(-4, 5, (300, 256)).astype(F32)
    assert run(backend, lambda x: relax.op.sum(x.astype(F32)), x.astype(E4M3)) == x.sum()
