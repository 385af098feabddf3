"""A user's own PrimFunc: what is fused after the matmul, and what takes the slower routes."""

import math

import numpy as np
import pytest
import tvm
from tvm import te

import tvm_fp8
from tests.support.gemm_oracle import E4M3, integers, product
from tests.support.tile_cases import BLOCKS, FAST, HOPPER, ROWS, run, spec
from tvm_fp8.codegen.build import build
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.tir import scheduled

M, N, K = 1100, 1304, 208


def f32(x):
    return x.astype("float32")


def define(epilogue, extras=(), n=N, k=K, accumulate="precise"):
    """`epilogue(sums, *extras)` gives the output. An extra is (its dtype, its axes, such as "mn")."""
    extent = {"m": te.var("m", "int32"), "n": n, "k": k}
    a, b = te.placeholder((extent["m"], k), E4M3, "a"), te.placeholder((n, k), E4M3, "b")
    r = te.reduce_axis((0, k), "r")
    sums = te.compute((extent["m"], n), lambda i, j: te.sum(f32(a[i, r]) * f32(b[j, r]), r), "sums")
    inputs = [
        te.placeholder([extent[x] for x in axes], dtype, f"x{at}") for at, (dtype, axes) in enumerate(extras)
    ]
    return te.create_prim_func([a, b, *inputs, epilogue(sums, *inputs)]).with_attr(
        "fp8.accumulate", accumulate
    )


def gelu_and_residual(sums, bias, residual):
    x = te.compute(sums.shape, lambda i, j: sums[i, j] / 16 + bias[j], "biased")
    y = te.compute(x.shape, lambda i, j: x[i, j] * 0.5 * (1 + te.erf(x[i, j] * 0.5**0.5)), "gelu")
    return te.compute(y.shape, lambda i, j: (y[i, j] + f32(residual[i, j])).astype("float16"), "out")


def exact_gelu_and_residual(sums, bias, residual):
    x = sums / 16 + bias
    return x * 0.5 * (1 + np.vectorize(math.erf)(x * 0.5**0.5)) + residual


def falling_erf(sums):
    return te.compute(sums.shape, lambda i, j: te.erf(sums[i, j] * -0.03) * 3 + 1, "out")


def plus(sums, other):
    return te.compute(sums.shape, lambda i, j: sums[i, j] + f32(other[i, j]), "out")


def transposed(sums, scale):
    return te.compute(sums.shape[::-1], lambda j, i: te.max(sums[i, j] * scale[i], 0), "out")


def row_sums(sums):
    j = te.reduce_axis((0, sums.shape[1]), "j")
    return te.compute((sums.shape[0], 1), lambda i, _: te.sum(sums[i, j], j), "out")


GELU = [("float32", "n"), ("bfloat16", "mn")]
SYMBOLIC = {"n": te.var("n", "int32"), "k": te.var("k", "int32")}
# name: (epilogue, extras, other arguments of `define`, the reference, its number of kernels)
CASES = {
    "gelu_residual": (gelu_and_residual, GELU, {}, exact_gelu_and_residual, 1),
    "gelu_residual_fast": (gelu_and_residual, GELU, {"accumulate": "fast"}, exact_gelu_and_residual, 1),
    "falling_erf": (falling_erf, [], {}, lambda x: np.vectorize(math.erf)(x * -0.03) * 3 + 1, 1),
    "float32_residual": (plus, [("float32", "mn")], {"accumulate": "fast"}, np.add, 1),
    "fp8_residual_odd_n": (plus, [(E4M3, "mn")], {"n": 333}, np.add, 1),
    "transposed_relu": (transposed, [("float32", "m")], {}, lambda x, s: np.maximum(x.T * s, 0), 1),
    "reduced": (row_sums, [], {}, lambda x: x.sum(1, keepdims=True), 2),
    "all_symbolic": (lambda sums: sums, [], SYMBOLIC, lambda x: x, 3),
}


@pytest.mark.parametrize("name", CASES)
def test_what_can_be_fused_is_one_kernel_with_no_spills(name):
    epilogue, extras, arguments, _, kernels = CASES[name]
    binary = build(scheduled(define(epilogue, extras, **arguments), HOPPER), HOPPER).binary
    assert (binary.ptx.count(".entry"), binary.spilled_bytes) == (kernels, 0)
    assert "wgmma.mma_async" in binary.ptx


@pytest.mark.gpu.with_args(Feature.WGMMA)
@pytest.mark.parametrize("name", CASES)
def test_matches_float64_on_the_gpu(name):
    epilogue, extras, arguments, reference, _ = CASES[name]
    func = define(epilogue, extras, **arguments)
    kernel = tvm_fp8.compile(func)
    shapes = (
        [(M, 77, 205), (5, N, 0), (5, 0, K), (0, N, K)]
        if arguments is SYMBOLIC
        else [(M, arguments.get("n", N), K)]
    )
    for shape in shapes:
        extent = dict(zip("mnk", shape, strict=True))
        operands = [(E4M3, "mk"), (E4M3, "nk"), *extras]
        a, b, *more = (
            integers([extent[x] for x in axes], dtype, at) for at, (dtype, axes) in enumerate(operands)
        )
        expected = reference(product(a, b), *(x.astype("float64") for x in more))
        got = run(kernel, (a, b, *more), expected.shape, str(func.params[-1].dtype), tvm.cuda())
        tolerance = {gelu_and_residual: 1e-3, falling_erf: 3e-6}.get(epilogue, 0)
        np.testing.assert_allclose(got.astype("float64"), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("scales", [ROWS | FAST, BLOCKS], ids=["rows", "blocks"])
@pytest.mark.parametrize("hidden", [384, 2048])
def test_swiglu_and_its_quantizer_are_one_kernel_that_reads_the_weights_in_place(hidden, scales):
    func = gemm_func(spec(n=2 * hidden, k=256, out_dtype=E4M3, swiglu=True, **scales))
    binary = build(scheduled(func, HOPPER), HOPPER).binary
    assert (binary.ptx.count(".entry"), binary.spilled_bytes) == (1, 0)
