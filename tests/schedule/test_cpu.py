"""The CPU's matmul schedule, exact on integers over shapes, layouts, dtypes and configs."""

import re
from unittest import mock

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import s_tir, te

import tvm_fp8
from tests.support.gemm_oracle import integers
from tests.support.spellings import (
    BF16,
    E4M3,
    E5M2,
    F32,
    SPELLINGS,
    f32,
    func,
    matmul,
    of_term,
    plain,
    tensor,
)
from tvm_fp8.codegen import cpu as marks
from tvm_fp8.ir import Load, find
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.legalize import pack
from tvm_fp8.match.matmul import recognize
from tvm_fp8.match.normalize import normalize
from tvm_fp8.schedule import cpu
from tvm_fp8.schedule.default import schedule_function

HOST = tvm_fp8.target("llvm")


def run(function, *arrays):
    tensors = [tvm.runtime.tensor(x) for x in arrays]
    tvm_fp8.compile(function, HOST)["main"](*tensors)
    return tensors[-1].numpy()


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 300), st.integers(1, 300)),
    flips=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dtypes=st.sampled_from(
        [(E4M3, E5M2), ("float8_e4m3fnuz",) * 2, (BF16, E4M3), ("uint8", "int8"), (F32, F32)]
    ),
    symbolic=st.sampled_from([None, "int32", "int64"]),
    choice=st.integers(0, 1000),
)
def test_any_shape_layout_and_config(shape, flips, dtypes, symbolic, choice):
    (m, n, k), wide = shape, "int32" if "int" in dtypes[0] else F32
    orders = [slice(None, None, -1 if flip else 1) for flip in flips]
    rows, along = te.var("m", symbolic) if symbolic else m, te.reduce_axis((0, k))
    a, b = (
        tensor(*(x, k)[order], dtype=dtype)
        for x, order, dtype in zip((rows, n), orders, dtypes, strict=False)
    )

    def element(*at):
        i, j = at[orders[2]]
        return te.sum(a[(i, along)[orders[0]]].astype(wide) * b[(j, along)[orders[1]]].astype(wide), along)

    def choose(family, found, target):
        space = family.space(found, target)
        assert family.heuristic(found, target) in space
        return space[choice % len(space)]

    scheduled = schedule_function(func(a, b, te.compute((rows, n)[orders[2]], element)), HOST, choose)
    x, y = integers((m, k), dtypes[0]), integers((n, k), dtypes[1], seed=1)
    arrays = (x, y, np.full((m, n), 77, wide))
    out = run(
        scheduled, *(np.ascontiguousarray(z.T if flip else z) for z, flip in zip(arrays, flips, strict=True))
    )
    np.testing.assert_array_equal(out.T if flips[2] else out, plain(x.astype("float64"), y.astype("float64")))


def test_the_batch_may_be_an_operands_last_axis():
    of_term(
        lambda a, b, g, i, j, k: f32(a[k, i, g]) * f32(b[j, k, g]),
        lambda a, b, _: np.einsum("kig,jkg->gij", a, b),
        ((40, 20, 3), (30, 40, 3)),
        out=(3, 20, 30),
        depth=40,
    ).check()


def test_every_extent_may_be_symbolic():
    m, n, k = map(te.var, "mnk")
    a, b = tensor(m, k), tensor(n, k)
    function = tvm_fp8.compile(func(a, b, matmul(a, b)), HOST)["main"]
    for rows, columns, depth in [(300, 259, 131), (1, 1, 1), (3, 5, 0), (0, 5, 7)]:
        x, y = integers((rows, depth)), integers((columns, depth), seed=1)
        tensors = [tvm.runtime.tensor(z) for z in (x, y, np.full((rows, columns), np.nan, F32))]
        function(*tensors)
        np.testing.assert_array_equal(tensors[-1].numpy(), plain(f32(x), f32(y)))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_code_is_decoded_exactly_on_both_sides(dtype):
    """Infinities too, which a second narrowing would saturate."""
    codes = np.arange(256, dtype="uint8").view(dtype).reshape(256, 1)
    a, b = tensor(256, 1, dtype=dtype), tensor(256, 1, dtype=dtype)
    with np.errstate(invalid="ignore"):
        wanted = f32(codes) * f32(codes).T
    np.testing.assert_array_equal(
        run(func(a, b, matmul(a, b)), codes, codes, np.zeros((256, 256), F32)), wanted
    )


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float6_e2m3fn"])
def test_packed_operands(dtype):
    a, b = tensor(21, 136, dtype=dtype), tensor(300, 136, dtype=dtype)
    x, y = integers((21, 136), dtype), integers((300, 136), dtype, seed=1)
    out = tvm.runtime.tensor(np.full((21, 300), np.nan, F32))
    tvm_fp8.compile(func(a, b, matmul(a, b)), HOST)["main"](pack(x), pack(y), out)
    np.testing.assert_array_equal(out.numpy(), plain(f32(x), f32(y)))


def test_a_trace_replays():
    original = normalize(SPELLINGS["dequantized_then_multiplied"]().func)
    sch, again, found = s_tir.Schedule(original), s_tir.Schedule(original), recognize(original)
    cpu.apply(sch, found, cpu.heuristic(found, HOST), HOST)
    s_tir.Trace.apply_json_to_schedule(sch.trace.as_json(), again)
    tvm.ir.assert_structural_equal(sch.mod, again.mod)


@pytest.mark.parametrize(
    ("triple", "name", "multiply"),
    [
        ("x86_64-linux-gnu", "skylake-avx512", r"vfmadd\w+ps.*zmm"),
        ("x86_64-linux-gnu", "haswell", r"vfmadd\w+ps.*ymm"),
        ("aarch64-linux-gnu", "neoverse-n1", r"fmla\s+v\d+\.4s"),
    ],
)
def test_is_threaded_and_vectorised(triple, name, multiply):
    target = tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": name})
    text = tvm_fp8.assembly(gemm_func(GemmSpec(256, 256)), target)
    assert "TVMBackendParallelLaunch" in text and len(re.findall(multiply, text)) >= 8


def test_rows_in_no_group_are_not_computed():
    spec = GemmSpec(64, 128, grouping="masked", groups=2, expected_rows=256)
    with mock.patch.object(marks, "_skip_unstored", wraps=marks._skip_unstored) as skip:
        tvm_fp8.assembly(gemm_func(spec), HOST)
    task = marks._skip_unstored(*skip.call_args.args)
    assert [load.source.name for load in find(task.body.condition, Load)] == ["rows"]
