"""Reductions in plain TIR on a GPU: their values, and how many kernels they take."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te, tirx, topi
from tvm.script import tirx as T

import tvm_fp8
from tests.support.narrow_floats import E2M1, E4M3, E4M3_FNUZ, NATIVE, assert_same, narrowed, wide
from tests.support.reduction_cases import (
    F32,
    PROGRAMS,
    Simulated,
    kernels,
    on_simulated_and_real_gpu,
    quantized_oracle,
)
from tvm_fp8 import tir
from tvm_fp8.codegen.build import build
from tvm_fp8.schedule import row_kernel

BF16, F16 = "bfloat16", "float16"
# (program, shape, dtype, the symbolic axes, kernels)
CASES = [
    ("amax", (40, 1000), E4M3, (), 2),
    ("amax", (5, 2048), BF16, (0,), 2),
    ("moments", (33, 1001), F32, (), 2),
    ("sum None", (3, 7), "int64", (), 1),
    ("sum 1", (70, 24), F16, (0,), 1),
    ("sum 0", (300, 260), F32, (), 2),
    ("sum 1", (2, 40, 300), "float64", (), 1),
    ("max -1", (3, 2, 520), E4M3_FNUZ, (), 1),
    ("min 1", (2, 140000), "int8", (), 2),
    ("rms_norm", (3, 7168), F16, (0,), 1),
    ("layer_norm", (2, 5, 333), BF16, (0, 1), 1),
    ("softmax", (2, 9000), F32, (0, 1), 1),
    ("softmax 0", (10, 300), F32, (), 1),
    ("quantize None", (9, 96), BF16, (), 1),
    ("quantize 16", (5, 64), F32, (), 1),
    ("quantize 100", (3, 1000), F16, (), 1),
    ("quantize 128", (3, 4400), BF16, (0, 1), 1),
    ("norm, quantize None", (3, 7168), BF16, (), 1),
    ("norm, quantize 128", (3, 7168), BF16, (0,), 1),
    ("norm, quantize 128", (5, 300), BF16, (), 1),
    ("norm, quantize 32", (2, 40000), E4M3, (), 1),
    ("norm, reshape, quantize", (3, 1280), BF16, (0,), 1),
    ("quantize the tensor", (30, 1100), BF16, (), 3),
]


def integers(shape, dtype):
    x = np.random.default_rng(0).integers(-4, 3, shape)
    x.flat[-1:] = -7  # the extreme is in the ragged end
    return x.astype(F32).astype(dtype)


def declared(shape, symbolic):
    return [f"n{at}" if at in symbolic else extent for at, extent in enumerate(shape)]


def check(backend, func, x, expected, exact=True):
    outputs = [(np.shape(y), str(param.dtype)) for y, param in zip(expected, func.params[1:], strict=True)]
    for actual, wanted in zip(backend.call(backend.compile(func), [x], outputs), expected, strict=True):
        if exact:
            assert_same(actual, np.asarray(wanted).astype(actual.dtype))
        else:
            error = 1e-5 if actual.dtype == F32 else 1e-2
            np.testing.assert_allclose(wide(actual), wanted, rtol=error, atol=error * abs(wanted).mean())


@on_simulated_and_real_gpu
@pytest.mark.parametrize(("name", "shape", "dtype", "symbolic", "count"), CASES, ids=str)
def test_values_and_kernels(backend, name, shape, dtype, symbolic, count):
    program, x = PROGRAMS[name], integers(shape, dtype)
    func = program.func(declared(shape, symbolic), dtype)
    assert kernels(func) == count
    check(backend, func, x, program.oracle(wide(x)), program.exact)


def _random_programs(count):
    @settings(max_examples=count)
    @given(
        name=st.sampled_from(sorted(PROGRAMS)),
        rows=st.sampled_from([1, 2, 3, 9, 33]),
        columns=st.sampled_from([1, 2, 7, 32, 100, 128, 130, 256, 1000, 1536]),
        dtype=st.sampled_from([F32, F16, BF16, E4M3]),
        symbolic=st.sets(st.integers(0, 1)),
    )
    def run(backend, name, rows, columns, dtype, symbolic):
        kind = name.split()[0]
        dtype = F32 if kind in ("sum", "moments", "softmax", "rms_norm") else dtype
        if "reshape" in name:
            columns, symbolic = 128 * (columns % 5 + 1), symbolic - {1}
        program, x = PROGRAMS[name], integers((rows, columns), dtype)
        func = program.func(declared(x.shape, symbolic), dtype)
        check(backend, func, x, program.oracle(wide(x)), program.exact)

    return run


@pytest.mark.parametrize(
    ("backend", "count"),
    [
        pytest.param(NATIVE, 20, marks=pytest.mark.gpu, id="gpu"),
        pytest.param(Simulated(), 100, marks=pytest.mark.exhaustive, id="simulated"),
    ],
)
def test_random_shapes(backend, count):
    _random_programs(count)(backend)


@on_simulated_and_real_gpu
def test_one_build_serves_every_shape_and_the_empty_ones(backend):
    for name in ("sum None", "sum 0", "sum 1"):
        built = backend.compile(PROGRAMS[name].func(["m", "n"], F32))
        for shape in [(0, 5), (5, 0), (1, 1), (40, 13)]:
            x = integers(shape, F32)
            (expected,) = map(np.asarray, PROGRAMS[name].oracle(x))
            assert_same(*backend.call(built, [x], [(expected.shape, F32)]), expected)


@T.prim_func(s_tir=True)
def in_one_loop(X: T.Buffer((5, 384), BF16), S: T.Buffer((3, 5), F32), Q: T.Buffer((5, 384), E4M3)):
    """With no `noalias`, an initial value, and scales that lie as a GEMM reads them."""
    total, amax = T.sblock_alloc_buffer((5,), F32), T.sblock_alloc_buffer((5, 3), F32)
    Y = T.sblock_alloc_buffer((5, 384), F32)
    for row in range(5):
        for column in range(384):
            with T.sblock("total"):
                i, k = T.axis.remap("SR", [row, column])
                with T.init():
                    total[i] = T.float32(5)
                total[i] = T.Cast(F32, X[i, k]) + total[i]
        for column in range(384):
            with T.sblock("Y"):
                i, j = T.axis.remap("SS", [row, column])
                Y[i, j] = T.Cast(F32, X[i, j]) - total[i]
    for row, group, column in T.grid(5, 3, 128):
        with T.sblock("amax"):
            i, g, k = T.axis.remap("SSR", [row, group, column])
            with T.init():
                amax[i, g] = T.float32(0)
            amax[i, g] = T.max(amax[i, g], T.abs(Y[i, g * 128 + k]))
    for group, row in T.grid(3, 5):
        with T.sblock("S"):
            g, i = T.axis.remap("SS", [group, row])
            S[g, i] = (amax[i, g] + T.float32(1)) / T.float32(256)
    for row, group, column in T.grid(5, 3, 128):
        with T.sblock("Q"):
            i, g, k = T.axis.remap("SSS", [row, group, column])
            Q[i, g * 128 + k] = T.Cast(E4M3, Y[i, g * 128 + k] / S[g, i])


@T.prim_func(s_tir=True)
def in_plain_loops(X: T.Buffer((6, 200), F32), Y: T.Buffer((6, 200), F32)):
    for i in range(6):
        top = T.alloc_buffer((1,), F32)
        top[0] = T.float32(1)
        for k in range(200):
            top[0] = T.max(top[0], X[i, k])
        for j in range(200):
            Y[i, j] = X[i, j] - top[0]


@on_simulated_and_real_gpu
def test_tvmscript(backend):
    assert kernels(in_one_loop) == kernels(in_plain_loops) == 1
    x = wide(integers((5, 384), BF16))
    scale, q = quantized_oracle(x - x.sum(1, keepdims=True) - 5, 128)
    check(backend, in_one_loop, x.astype(BF16), [scale.T, q])
    x = integers((6, 200), F32) - np.arange(6, dtype=F32)[:, None]
    check(backend, in_plain_loops, x, [x - np.maximum(x.max(1, keepdims=True), 1)])


def _with_sums(value):
    """A function of a square matrix, its double and the sums of that one's rows."""
    x, k = te.placeholder((40, 40), F32), te.reduce_axis((0, 40))
    y = te.compute(x.shape, lambda i, j: x[i, j] * 2)
    sums = te.compute((40,), lambda i: te.sum(y[i, k], k))
    return te.create_prim_func([x, te.compute(x.shape, lambda i, j: value(y, sums, i, j))])


@on_simulated_and_real_gpu
@pytest.mark.parametrize(
    "value",
    [
        lambda y, sums, i, j: y[j, i] + sums[i],
        lambda y, sums, i, j: y[i, 39 - j] + sums[i],
        lambda y, sums, i, j: y[i, j] + sums[j],
        lambda y, sums, i, j: y[i, j] + sums[i] * sums[(i + 1) % 40],
    ],
)
def test_what_another_thread_computes_comes_from_memory(backend, value):
    x = integers((40, 40), F32)
    check(backend, _with_sums(value), x, [value(2 * x, 2 * x.sum(1), *np.indices(x.shape))])


@T.prim_func(s_tir=True)
def updates(X: T.Buffer((4, 64), F32), total: T.Buffer((4,), F32)):
    for row, column in T.grid(4, 64):
        with T.sblock("total"):
            i, k = T.axis.remap("SR", [row, column])
            total[i] = total[i] + X[3 - i, k]
    for row, column in T.grid(4, 64):
        with T.sblock("X"):
            i, j = T.axis.remap("SS", [row, column])
            X[i, j] = X[i, j] - total[i]


def test_updates_in_place_wait_for_the_readers():
    x, backend = integers((4, 64), F32), Simulated()
    total = np.arange(4, dtype=F32)
    expected = total + x[::-1].sum(1)
    rest = x - expected[:, None]
    backend.call(backend.compile(updates), [x, total], [])
    assert_same(total, expected)
    assert_same(x, rest)


def test_parameters_that_may_be_one_tensor_are_not_fused_across_threads():
    x = te.placeholder((40, 40), F32)
    func = te.create_prim_func([x, topi.flip(x, 1) + topi.sum(x, 1, keepdims=True)])
    assert (kernels(func), kernels(func.without_attr("tirx.noalias"))) == (1, 2)


@on_simulated_and_real_gpu
def test_a_sum_of_halves_is_held_in_float32_and_one_of_fp8_rounds_in_order(backend):
    x = np.ones((2, 3000), BF16)
    check(backend, PROGRAMS["sum 1"].func(x.shape, BF16), x, [np.full(2, 3000)])
    x = np.ones((2, 64), E4M3)
    check(backend, PROGRAMS["sum 1"].func(x.shape, E4M3), x, [np.full(2, 16)])  # 17 rounds to 16


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [7, 256])
def test_a_result_in_fp4(columns):
    x = te.placeholder((9, columns), F32)
    func = te.create_prim_func([x, topi.cast(x * 6.0 / topi.max(topi.abs(x), 1, True), E2M1)])
    x = integers((9, columns), F32)
    check(NATIVE, func, x, [narrowed(x * 6 / abs(x).max(1, keepdims=True), E2M1)])


@pytest.mark.gpu
def test_sums_repeat_bit_for_bit():
    x = np.random.default_rng(0).standard_normal((3000, 3000), F32)
    built = NATIVE.compile(PROGRAMS["sum None"].func(x.shape, F32))
    (total,) = {float(NATIVE.call(built, [x], [((), F32)])[0]) for _ in range(5)}
    assert total == pytest.approx(wide(x).sum(), abs=0.01)


@pytest.mark.parametrize(
    ("name", "rows"), [("amax", 16384), ("amax", "m"), ("norm, quantize 128", "m"), ("softmax", "m")]
)
def test_loads_are_sixteen_bytes_and_nothing_leaves_registers(name, rows):
    target = tvm_fp8.target("sm_90a")
    binary = build(tir.scheduled(PROGRAMS[name].func([rows, 7168], BF16), target), target).binary
    (reader,) = [kernel for kernel in binary.ptx.split(".entry")[1:] if "main_kernel(" in kernel]
    assert all(re.search(r"v4\.[a-z]32|v2\.[a-z]64", x) for x in re.findall(r"ld\.global\S*", reader))
    assert set(re.findall(r"(\d+) bytes stack frame", binary.log)) == {"0"}


@pytest.mark.parametrize("arch", ["sm_75", "gfx942", "gfx1201"])
def test_other_gpus_assemble(arch):
    for name, dtype in [("norm, quantize 128", BF16), ("max 1", F16), ("sum 1", "float64")]:
        assert re.search("shfl|ds_bpermute", tvm_fp8.assembly(PROGRAMS[name].func(["m", 256], dtype), arch))


def test_a_matmul_keeps_a_thread_for_each_output():
    a, k = te.placeholder((64, 64), F32), te.reduce_axis((0, 64))
    c = te.compute(a.shape, lambda i, j: te.sum(tirx.abs(a[i, k] - a[k, j]), k))
    assert "shuffle" not in tir.scheduled(te.create_prim_func([a, c]), tvm_fp8.target("sm_90a")).script()


@on_simulated_and_real_gpu
def test_two_sums_in_one_block(backend):
    """As older TVM writes a layer norm."""
    x, k = te.placeholder((te.var("m", "int64"), 512), F32), te.reduce_axis((0, 512))
    both = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *_: (tirx.const(0.0),) * 2)
    sums, squares = te.compute(x.shape[:1], lambda i: both((x[i, k], x[i, k] * x[i, k]), k))
    func = te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j] * squares[i] - sums[i])])
    assert kernels(func) == 1 and "ld.global.nc.v4" in tvm_fp8.assembly(func, "sm_90a")
    x = integers((3, 512), F32)
    check(backend, func, x, [x * (x * x).sum(1, keepdims=True) - x.sum(1, keepdims=True)])


@pytest.mark.parametrize(("reduce", "dtype"), [(topi.argmax, F32), (topi.sum, E4M3)])
def test_a_long_reduction_that_stays_on_one_thread_warns(reduce, dtype):
    x = te.placeholder((4, 50000), dtype)
    with pytest.warns(RuntimeWarning, match="one thread for each output"):
        kernels(te.create_prim_func([x, reduce(x, 1)]))


def test_a_tensor_with_more_elements_than_int32_counts():
    mod = tir.scheduled(PROGRAMS["amax"].func([1 << 16, 1 << 16], E4M3), tvm_fp8.target("sm_90a"))
    source = build(mod, tvm_fp8.target("sm_90a")).source
    assert re.search(r"x_ptr\)\[\(+int64_t\)blockIdx.x\) \* \(int64_t\)131072", source)


def test_a_schedule_that_fails_warns_and_the_plain_one_is_right(monkeypatch):
    monkeypatch.setattr(row_kernel, "kernel", lambda *_: tirx.Broadcast(0, 0))
    x = integers((5, 40), F32)
    with pytest.warns(RuntimeWarning, match="their schedule failed"):
        check(Simulated(), PROGRAMS["sum 1"].func(x.shape, F32), x, [x.sum(1)])


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("amax", ["m", 2], F32),
        ("softmax", ["m", "n"], F16),
        ("max 1", [3, 40016], "int8"),
        ("norm, quantize 128", [3, 40008], BF16),
    ],
)
def test_no_register_is_read_that_nothing_writes_first(name, shape, dtype):
    """ptxas miscompiles such kernels. In PTX, each path to an arithmetic operand must define it."""
    for kernel in tvm_fp8.assembly(PROGRAMS[name].func(shape, dtype), "sm_90a").split(".entry")[1:]:
        defined, at_label = set(), {}
        for line in kernel.splitlines():
            if label := re.match(r"(\$\w+):", line):
                arriving = [x for x in (defined, at_label.get(label[1])) if x is not None]
                defined = set.intersection(*arriving) if arriving else None
            elif jump := re.search(r"(@\S+)?\s*bra\S*\s+(\$\w+)", line):
                if defined is not None:
                    at_label[jump[2]] = at_label.get(jump[2], defined) & defined
                defined = defined if jump[1] else None
            elif defined is not None and (
                parts := re.match(r"\s*\{?\s*([a-z][\w.]+)\s+(\{.*?\}|[^,]+),(.*)", line)
            ):
                sources = set(re.findall(r"%[fr][sd]?\d+", parts[3]))
                assert parts[1].startswith("mov") or sources <= defined, line
                defined = defined | set(re.findall(r"%\w+", parts[2]))


def test_a_symbolic_tensor_is_walked_with_no_division():
    ptx = tvm_fp8.assembly(PROGRAMS["amax"].func(["m", "n"], BF16), "sm_90a")
    assert not re.search(r"\b(div|rem)\.", ptx)
