"""NVFP4 by NVFP4, and decoded weights, on sm_100a: what a call plans, and that plan's results on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

import tvm_fp8
from tests.support.blackwell_cases import BLACKWELL, CASES, E2M1, MX, of
from tests.support.gemm_oracle import E4M3, assert_equal, poison, product
from tests.support.places import in_each_library
from tests.support.weights import put, weight
from tvm_fp8.hardware.targets import architecture
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.kernels.weights import exchange_func, unsigned_func
from tvm_fp8.match.matmul import UNSIGNED_SCALES, recognize
from tvm_fp8.ops import narrow
from tvm_fp8.ops.gemm import _gemm
from tvm_fp8.ops.parts import PackedWeight, Scales
from tvm_fp8.ops.plan import Plan
from tvm_fp8.runtime import cache
from tvm_fp8.runtime.arrays import Array, Device, row_major
from tvm_fp8.schedule import blackwell
from tvm_fp8.schedule.default import family_for

AS_IT_IS = {"activations": E2M1, "target": "sm_100a"}


@pytest.fixture
def as_on_blackwell(monkeypatch):
    """Any device runs the kernels that sm_100a would, each with a schedule of its own."""
    monkeypatch.setattr(narrow, "architecture", lambda _: architecture(BLACKWELL))
    monkeypatch.setattr(cache, "programs", {})


def described(rows, k, low_first):
    def array(dtype, *shape):
        return Array("x", dtype, shape, row_major(shape), Device("cuda"))

    q = replace(array(E2M1, rows, k), low_first=low_first)
    return q, Scales(array(E4M3, rows, k // 16), array("float32"))


def planned(k=256, packed=True, low_first=(False, False), target=BLACKWELL):
    (a, scale_a), (b, scale_b) = described(300, k, low_first[0]), described(520, k, low_first[1])
    b, scale_b = (PackedWeight(b.shape, None, (b, *scale_b)), None) if packed else (b, scale_b)
    plan = Plan(a.device, target)
    _gemm.planner(plan, a, b, scale_a, scale_b, None, None, None, None, "precise", None)
    return plan


def test_gemm_takes_the_native_instruction():
    small, kernel = planned().kernels
    assert small.define is unsigned_func
    ptx = tvm_fp8.assembly(kernel.func(), BLACKWELL)
    assert ptx.count(".entry") == 1 and "kind::mxf4nvf4.block_scale" in ptx


@pytest.mark.parametrize("low_first", [(True, True), (False, True), (True, False)])
def test_the_weight_is_read_in_place_in_either_order(low_first):
    exchanges = [x for x in planned(low_first=low_first).steps if x.action.define is exchange_func]
    assert [x.arguments[0].size for x in exchanges] == ([] if all(low_first) else [300 * 256 // 2])


@pytest.mark.parametrize("how", [{"k": 208}, {"target": tvm_fp8.target("sm_120a")}], ids=["k", "target"])
def test_otherwise_the_weight_is_decoded(how):
    spec = planned(**how).kernels[-1].arguments[0]
    assert spec.weight and not spec.nvfp4


@in_each_library
def test_exact(place, as_on_blackwell):
    ((a, scale_a, _), wide_a), ((b, scale_b, _), wide_b) = (weight("nvfp4", (n, 256)) for n in (5, 24))
    a, scale_a, b, scale_b = put(place, (a, (scale_a[0], np.array(2, "float32")), b, scale_b))
    packed = tvm_fp8.pack_weight(b, scale_b, **AS_IT_IS)
    assert packed.arrays[0] is b
    for given in ((b, scale_a, scale_b), (packed, scale_a)):
        out = tvm_fp8.gemm(a, *given, out=place.put(poison((5, 24))))
        assert_equal(place.get(out), product(8 * wide_a, wide_b))


@pytest.mark.parametrize("packed", [False, True])
def test_a_negative_scale_gives_nan(as_on_blackwell, packed):
    ((a, scale_a, _), wide_a), ((b, scale_b, _), wide_b) = (weight("nvfp4", (n, 256)) for n in (5, 24))
    scale_a[0][1, 3], scale_b[0][7, 15], scale_b[0][9, 0] = -1, -(2**-9), -0.0
    wide_a[1], wide_b[7], wide_b[9, :16] = np.nan, np.nan, 0
    b, scale_b = (tvm_fp8.pack_weight(b, scale_b, **AS_IT_IS), None) if packed else (b, scale_b)
    assert_equal(tvm_fp8.gemm(a, b, scale_a, scale_b, out_dtype="float32"), product(wide_a, wide_b))


@pytest.mark.parametrize("tensor", [np.float32([0.25]), np.float32([0.5, 4])], ids=["one", "each"])
def test_experts_that_were_left_as_they_are_dequantize(tensor):
    (q, (blocks, _), _), wide = weight("nvfp4", (2, 8, 128))
    packed = tvm_fp8.pack_weight(q, (blocks, tensor), **AS_IT_IS)
    assert packed.spec is None
    assert_equal(tvm_fp8.dequantize(packed), wide * 4 * tensor[:, None, None])


def test_scales_that_may_have_a_sign_do_not_get_the_instruction():
    func = gemm_func(CASES["nvfp4"][0])
    assert blackwell.accepts(recognize(func), BLACKWELL)
    assert not blackwell.accepts(recognize(func.without_attr(UNSIGNED_SCALES)), BLACKWELL)


@pytest.mark.parametrize(
    ("gemm", "suffix"),
    [(of(E4M3, E2M1, **MX), "mx"), (of(E2M1, E2M1, **MX), "mx"), (CASES["nvfp4"][0], "nv")],
)
def test_the_space_has_pairs(gemm, suffix):
    matmul = recognize(gemm_func(replace(gemm, n=32)))
    rows = {blackwell.instruction(matmul, config) for config in blackwell.space(matmul, BLACKWELL)}
    assert {row.modifier for row in rows} == {suffix, suffix + "_pair"}
    assert {row.shape.k for row in rows} == {64 if gemm.a_dtype == E2M1 else 32}


def decoding(rows):
    packed = tvm_fp8.pack_weight(*weight("nvfp4", (256, 256))[0])
    return gemm_func(GemmSpec(256, 256, "bfloat16", "bfloat16", weight=packed.spec, expected_rows=rows))


@pytest.mark.parametrize(("rows", "family"), [(1, "warp"), (128, "warp"), (129, "tcgen05")])
def test_few_rows_decode_a_weight_on_warps(rows, family):
    assert family_for(recognize(decoding(rows)), BLACKWELL).name == family


@pytest.mark.exhaustive
@pytest.mark.parametrize(("rows", "kernels", "instruction"), [(16, 1, "mma.sync"), (4096, 2, "tcgen05.mma")])
def test_only_many_rows_have_the_weight_written_out(rows, kernels, instruction):
    ptx = tvm_fp8.assembly(decoding(rows), BLACKWELL)
    assert ptx.count(".entry") == kernels and instruction in ptx
