"""Each operation gives the exact result, rounded once, on every pair of operands."""

import math

import numpy as np
import pytest
from tvm import s_tir, te, tirx

from tests.support.narrow_floats import (
    DTYPES,
    E2M1,
    E3M2,
    E4M3,
    E5M2,
    assert_same,
    call,
    codes,
    everywhere,
    finite,
    narrowed,
    wide,
)


def negated(a):
    """`-a` multiplies by the literal −1, which TVM refuses in the types with a "u" in their name."""
    return a * tirx.Cast(a.ty, tirx.const(-1.0)) if "u" in str(a.ty.dtype) else -a


ROUNDED = [
    (lambda a, b: a + b, np.add),
    (lambda a, b: a - b, np.subtract),
    (lambda a, b: a * b, np.multiply),
    (lambda a, b: a / b, np.divide),
    (negated, lambda a, b: -a),
    (lambda a: a - a, lambda a, b: a - a),
]
CHOSEN = [
    (lambda a, b: tirx.min(a, b), lambda a, b: (a < b) | np.isnan(a)),
    (lambda a, b: tirx.max(a, b), lambda a, b: (a > b) | np.isnan(a)),
    (lambda a, b: tirx.Select(a <= b, a, b), np.less_equal),
    (lambda a, b: tirx.if_then_else(tirx.Not(a < b), a, b), lambda a, b: ~(a < b)),
]
COMPARED = [
    (lambda a, b: tirx.EQ(a, b), np.equal),
    (lambda a, b: tirx.NE(a, b), np.not_equal),
    (lambda a, b: a > b, np.greater),
    (lambda a, b: a >= b, np.greater_equal),
    (lambda a: tirx.NE(a, a), lambda a, b: np.isnan(a)),
]
MATH = {
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "erf": np.vectorize(math.erf),
    "floor": np.floor,
    "nearbyint": np.rint,
    "atanh": np.arctanh,
    "sinh": np.sinh,
}


def all_pairs(dtype):
    x = codes(dtype)
    return np.repeat(x, len(x)), np.tile(x, len(x))


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@everywhere
@pytest.mark.parametrize("dtype", DTYPES)
def test_all_operand_pairs(backend, dtype):
    a, b = all_pairs(dtype)
    x, y = wide(a), wide(b)
    expected = [narrowed(oracle(x, y), dtype) for _, oracle in ROUNDED]
    expected += [np.where(first(x, y), a, b) for _, first in CHOSEN]
    expected += [oracle(x, y) for _, oracle in COMPARED]
    results = backend.map([operation for operation, _ in (*ROUNDED, *CHOSEN, *COMPARED)], a, b)
    for actual, right in zip(results, expected, strict=True):
        assert_same(actual, right, [a, b])


@everywhere
@pytest.mark.parametrize("dtype", [E4M3, E5M2, E3M2])
def test_math_functions_on_all_codes(backend, dtype):
    x = codes(dtype)
    for oracle, actual in zip(MATH.values(), backend.map(list(map(call, MATH)), x), strict=True):
        assert_same(actual, narrowed(oracle(wide(x)), dtype), [x])


@everywhere
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_each_step_of_an_expression_rounds_but_fma_rounds_once(backend, dtype):
    a, b = all_pairs(dtype)
    c = np.random.default_rng(0).permutation(a)
    operations = [lambda a, b, c: a * b + c, lambda a, b, c: tirx.call_intrin(dtype, "tirx.fma", a, b, c)]
    stepwise, fused = backend.map(operations, a, b, c)
    assert_same(stepwise, narrowed(wide(narrowed(wide(a) * wide(b), dtype)) + wide(c), dtype), [a, b, c])
    assert_same(fused, narrowed(wide(a) * wide(b) + wide(c), dtype), [a, b, c])


@everywhere
def test_math_functions_of_two_operands(backend):
    a, b = all_pairs(E4M3)
    oracles = {"copysign": np.copysign, "fmod": np.fmod, "hypot": np.hypot}

    def binary(name):
        return lambda x, y: tirx.call_intrin(E4M3, f"tirx.{name}", x, y)

    numbers = ~np.isnan(b)  # a widened NaN has no sure sign
    for oracle, actual in zip(oracles.values(), backend.map(map(binary, oracles), a, b), strict=True):
        assert_same(
            actual[numbers], narrowed(oracle(wide(a), wide(b)), E4M3)[numbers], [a[numbers], b[numbers]]
        )


@everywhere
def test_a_scalar_argument_is_rounded_before_use(backend):
    x, factor = te.placeholder((256,), E4M3), te.var("factor", E4M3)
    func = te.create_prim_func([x, factor, te.compute((256,), lambda i: x[i] * factor)])
    out = backend.tensor(codes(E4M3))
    backend.compile(func)(backend.tensor(codes(E4M3)), 1.3, out)
    assert_same(out.numpy(), narrowed(wide(codes(E4M3)) * 1.25, E4M3))


@everywhere
def test_literals_are_rounded_before_use(backend):
    x = codes(E4M3)
    operations = [
        lambda a: a * tirx.const(1.3, E4M3),  # which is 1.25
        lambda a: a / tirx.const(7.0, E4M3),
        lambda a: tirx.min(tirx.max(a, tirx.const(-1.0, E4M3)), tirx.const(1.0, E4M3)),
    ]
    for actual, exact in zip(
        backend.map(operations, x), (wide(x) * 1.25, wide(x) / 7, np.clip(wide(x), -1, 1)), strict=True
    ):
        assert_same(actual, narrowed(exact, E4M3), [x])


@everywhere
def test_an_index_is_rounded_even_where_unrolling_makes_it_a_constant(backend):
    out = te.compute((24,), lambda i: (i * 23).astype(E4M3).astype("float32"), name="out")
    sch = s_tir.Schedule(te.create_prim_func([out]))
    (loop,) = sch.get_loops("out")
    outer = sch.add_unit_loop(loop)
    sch.unroll(loop)
    if backend.on_gpu:
        sch.bind(outer, "threadIdx.x")
    (actual,) = backend.run(sch.mod["main"])
    assert_same(actual, narrowed(np.arange(24) * 23, E4M3).astype("float32"))


@everywhere
@pytest.mark.parametrize("dtype", [E4M3, E2M1])
def test_reductions_round_after_each_term(backend, dtype):
    values = finite(dtype)
    x = np.random.default_rng(1).choice(values[np.abs(values) < 8], (37, 21)).astype(dtype)
    rows, k = te.placeholder(x.shape, dtype), [te.reduce_axis((0, 21)) for _ in range(2)]
    total = te.compute((37,), lambda i: te.sum(rows[i, k[0]], k[0]), name="total")
    top = te.compute((37,), lambda i: te.max(rows[i, k[1]], k[1]), name="top")
    sums, tops = backend.run(te.create_prim_func([rows, total, top]), x)
    expected = np.zeros(37, dtype)
    for column in x.T:
        expected = narrowed(wide(expected) + wide(column), dtype)
    assert_same(sums, expected)
    np.testing.assert_array_equal(wide(tops), wide(x).max(axis=1))


@everywhere
def test_zeros_times_ones_sum_to_zero(backend):
    a, b, k = te.placeholder((64,), E4M3), te.placeholder((64,), E4M3), te.reduce_axis((0, 64))
    dot = te.compute((), lambda: te.sum(a[k].astype("float32") * b[k].astype("float32"), k))
    (actual,) = backend.run(te.create_prim_func([a, b, dot]), np.zeros(64, E4M3), np.ones(64, E4M3))
    assert actual == 0
