"""Candidates that are wrong, crash or hang, and the data that they are tried on."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import tirx

import tvm_fp8
from tests.support.tuning_cases import SMALL, task_of
from tvm_fp8.codegen import build
from tvm_fp8.ir import cast, rewrite, seq
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.runtime import archive
from tvm_fp8.runtime.workers import Failure
from tvm_fp8.tuning import runner
from tvm_fp8.tuning.signature import Argument, Signature

TARGETS = ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)]
# Each as (function, argument).
MISHAPS = {
    "llvm": {"crashed": ("abort",), "did not finish": ("sleep", 1000)},
    "cuda": {"CUDA|cuda": ("__trap",), "did not finish": ("__nanosleep", 10**6)},
}


def packed(func, target):
    return archive.pack(tvm_fp8.compile(func, target).mod)


def misbehaving(target, *call):
    """Takes the GEMM's arguments, and makes that call again and again."""
    step = tirx.Var("step", "int32")
    body = tirx.For(step, 0, 10**6, tirx.ForKind.SERIAL, seq(tirx.call_extern("void", *call)))
    if target.kind.name == "cuda":
        thread = tirx.IterVar(
            tvm.ir.Range(0, 1), tirx.Var("x", "int32"), tirx.IterVar.ThreadIndex, "threadIdx.x"
        )
        body = tirx.AttrStmt(thread, "thread_extent", 1, body)
    return tvm.IRModule({"main": gemm_func(SMALL).with_body(body)})


def with_one_wrong_element(func):
    def spoil(store):
        if store.buffer.name != "out":
            return store
        there = tirx.all(store.indices[0] == 31, store.indices[1] == 63)
        return tirx.BufferStore(store.buffer, store.value + cast("float32", there), store.indices)

    return rewrite(func, tirx.BufferStore, spoil)


@pytest.mark.parametrize("name", TARGETS)
def test_each_bad_candidate_costs_one_trial(name):
    target = tvm_fp8.target(name)
    signature, good = task_of(SMALL, target).signature, packed(gemm_func(SMALL), target)
    bad = {"wrong in 1 elements of argument 2": packed(with_one_wrong_element(gemm_func(SMALL)), target)}
    for reason, call in MISHAPS[name].items():
        bad[reason] = archive.pack(build.build(misbehaving(target, *call), target).module)
    pool = runner.RunnerPool(timeout=3)
    try:
        for reason, candidate in bad.items():
            with pytest.raises(Failure, match=reason):
                pool.run(signature, good, [candidate]).result()
        times = pool.run(signature, good, [good]).result()
    finally:
        pool.close()
    assert len(times) == 2 and min(times) > 0


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e5m2fnuz", "bfloat16", "float32", "float8_e8m0fnu"]
)
def test_data_is_finite_and_varied(dtype):
    exact, timed = (
        Argument([300, 1024], dtype, False).data(0, x).view(dtype).astype("f8") for x in (True, False)
    )
    assert np.isfinite(timed).all() and timed.std() > 0.3
    assert set(np.unique(exact)) <= {-2, -1, 0, 0.5, 1, 2}
    assert len(np.unique(exact.reshape(300, 1024), axis=0)) == 300


def test_sub_byte_data_is_packed():
    data = Argument([64, 32], "float4_e2m1fn", False).data(0, True)
    values = np.stack([data & 15, data >> 4]).view(ml_dtypes.float4_e2m1fn).astype("f4")
    assert data.size == 1024 and set(np.unique(values)) == {-2, -1, 0, 1, 2}


def test_only_rounding_is_forgiven():
    argument = Argument([4], "bfloat16", True)
    expected = np.array([256, -3, np.nan, 0], "bfloat16").view("uint8")
    for got, wrong in (([258, -3, np.nan, -0.0], 0), ([264, 3, 0, np.nan], 4)):
        assert argument.differences(np.array(got, "bfloat16").view("uint8"), expected) == wrong


@pytest.mark.parametrize(
    ("grouping", "a", "rows"),
    [("contiguous", [48, 128], [0, 16, 32, 48]), ("masked", [3, 16, 128], [16] * 3)],
)
def test_groups_have_the_rows_that_are_planned_for(grouping, a, rows):
    task = task_of(GemmSpec(64, 128, expected_rows=16, grouping=grouping, groups=3), "sm_90a")
    arguments = Signature.from_json(task.signature).arguments
    assert (arguments[0].shape, arguments[2].values) == (a, rows)
    assert [x.written for x in arguments] == [False, False, False, True]
