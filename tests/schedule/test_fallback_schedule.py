"""What `compile` does with blocks that no tensor-core schedule takes."""

import numpy as np
import pytest
import tvm_ffi
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_fp8
from tests.support.narrow_floats import (
    CPU,
    E2M1,
    E4M3,
    NATIVE,
    assert_same,
    backends,
    elementwise,
    narrowed,
    wide,
    with_lanes,
)
from tvm_fp8.schedule.elementwise import schedule_remaining

cpu_and_gpu = backends(CPU, NATIVE)
SHAPE = (37, 50)


def scaled_rows(x):
    """Two elementwise blocks, one of which broadcasts."""
    scale = te.compute(x.shape[:1], lambda i: (i + 1).astype("float32"))
    product = te.compute(x.shape, lambda i, j: x[i, j].astype("float32") * scale[i])
    return te.compute(x.shape, lambda i, j: product[i, j].astype(E2M1))


def normalized_rows(x):
    k = te.reduce_axis((0, x.shape[1]))
    top = te.compute(x.shape[:1], lambda i: te.max(x[i, k].astype("float32"), k))
    return te.compute(x.shape, lambda i, j: (x[i, j].astype("float32") - top[i]).astype(E4M3))


def total(x):
    i, j = (te.reduce_axis((0, n)) for n in x.shape)
    return te.compute((), lambda: te.sum(x[i, j].astype("float32"), [i, j]))


def transposed(x):
    return te.compute(x.shape[::-1], lambda i, j: x[j, i])


def ordinary_types(x):
    k = te.reduce_axis((0, x.shape[1]))
    sums = te.compute(x.shape[:1], lambda i: te.sum(x[i, k].astype("float32"), k))
    return te.compute(sums.shape, lambda i: sums[i] * 2)


@T.prim_func(s_tir=True)
def shared_loop(X: T.Buffer(SHAPE, "float8_e4m3fn"), Y: T.Buffer((37,), "float32")):
    sums = T.sblock_alloc_buffer((37,), "float32")
    for i in range(37):
        for k in range(50):
            with T.sblock("sums"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    sums[vi] = T.float32(0)
                sums[vi] += T.Cast("float32", X[vi, vk])
        with T.sblock("Y"):
            vi = T.axis.spatial(37, i)
            Y[vi] = sums[vi] + T.float32(1)


@T.prim_func(s_tir=True)
def running_sum(X: T.Buffer(SHAPE, "float8_e4m3fn"), Y: T.Buffer(SHAPE, "float32")):
    for j, i in T.grid(50, 37):
        with T.sblock("Y"):
            vi = T.axis.spatial(37, i)
            vj = T.axis.scan(50, j)
            Y[vi, vj] = T.if_then_else(vj > 0, Y[vi, vj - 1], T.float32(0)) + T.Cast("float32", X[vi, vj])


@T.prim_func(s_tir=True)
def in_place(X: T.Buffer(SHAPE, "float8_e4m3fn"), Y: T.Buffer(SHAPE, "float8_e4m3fn")):
    for i, j in T.grid(37, 50):
        with T.sblock("copy"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[vi, vj]
    for i, j in T.grid(37, 50):
        with T.sblock("double"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = Y[vi, vj] + X[vi, vj]


def from_te(definition, shape=SHAPE):
    x = te.placeholder(shape, E4M3)
    return te.create_prim_func([x, definition(x)])


CASES = {
    "scaled_rows": (from_te(scaled_rows), lambda x: narrowed(x * np.arange(1, 38)[:, None], E2M1)),
    "normalized_rows": (from_te(normalized_rows), lambda x: narrowed(x - x.max(1, keepdims=True), E4M3)),
    "total": (from_te(total), lambda x: np.asarray(x.sum(), "float32")),
    "transposed": (from_te(transposed), lambda x: x.T.astype(E4M3)),
    "ordinary_types": (from_te(ordinary_types), lambda x: (x.sum(1) * 2).astype("float32")),
    "shared_loop": (shared_loop, lambda x: (x.sum(1) + 1).astype("float32")),
    "in_place": (in_place, lambda x: (2 * x).astype(E4M3)),
    "running_sum": (running_sum, lambda x: x.cumsum(1).astype("float32")),
}


def eighths(shape):
    return (np.random.default_rng(0).integers(-8, 9, shape) / 8).astype(E4M3)


@cpu_and_gpu
@pytest.mark.parametrize("name", CASES)
def test_unscheduled_functions_are_right(backend, name):
    func, oracle = CASES[name]
    assert_same(*backend.run(func, eighths(SHAPE)), oracle(wide(eighths(SHAPE))))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("arch", "kernel"), [("sm_89", ".entry"), ("gfx942", ".amdhsa_kernel")])
def test_unscheduled_functions_become_kernels(name, arch, kernel):
    assert kernel in tvm_fp8.assembly(CASES[name][0], arch)


def test_an_update_in_place_is_vectorised_and_a_scan_is_not_spread():
    target = tvm_fp8.target("sm_90a")
    assert schedule_remaining(in_place, target).script().count("T.vectorized(16)") == 2
    assert "blockIdx" not in schedule_remaining(running_sum, target).script()


@cpu_and_gpu
def test_symbolic_shapes(backend):
    executable = backend.compile(from_te(scaled_rows, (te.var("m"), te.var("n"))))
    for shape in [(1, 1), (3, 16), (7, 33), (300, 257)]:
        x = eighths(shape)
        expected = narrowed(wide(x) * np.arange(1, shape[0] + 1)[:, None], E2M1)
        assert_same(*backend.call(executable, [x], [(shape, E2M1)]), expected)


@backends(NATIVE)
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "float64"])
def test_functions_with_no_narrow_floats_run_on_a_gpu(backend, dtype):
    x = (np.arange(2048) % 11).astype(dtype)
    square, choice = backend.map([lambda a: a * a, lambda a: tirx.Select(tirx.Not(a < 3), a, a + a)], x)
    assert_same(square, x * x)
    assert_same(choice, np.where(x < 3, x + x, x))


@pytest.mark.parametrize("target", ["llvm", "sm_90a"])
def test_a_schedule_is_left_alone(target):
    func = with_lanes(elementwise([lambda a: a + a], [E4M3], 512), 4, target != "llvm").without_attr(
        "tirx.is_scheduled"
    )
    assert tvm_ffi.structural_equal(schedule_remaining(func, tvm_fp8.target(target)), func)
