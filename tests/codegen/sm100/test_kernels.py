"""The tcgen05 kernels assembled, untensorized on the CPU, and run where there is a card for them."""

import json
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import tvm
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tvm import s_tir

import tvm_fp8
from tests.support.blackwell_cases import BLACKWELL, CASES, E2M1, FORMATS, MX, NVFP4, SMALL, of, scheduled
from tests.support.gemm_oracle import E4M3
from tests.support.tile_cases import BLOCKS, ROWS, check, run, spec
from tvm_fp8 import tir
from tvm_fp8.codegen.build import build
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import blackwell

on_blackwell = pytest.mark.gpu.with_args(Feature.TCGEN05)
each_pairing = pytest.mark.parametrize(("a", "b"), list(product(FORMATS, repeat=2)))
TYPE_CODES = dict(zip(FORMATS, (0, 1, 3, 4, 5), strict=True))
IN_CI = ("weight_stationary", "pair_blocks", "mxfp8_by_mxfp4", "nvfp4_pair")


def assembled(mod, target=BLACKWELL):
    binary = build(tir.scheduled(mod, target), target).binary
    assert (binary.spilled_bytes, binary.lost_performance) == (0, [])
    return binary.ptx


def constants(ptx):
    return {int(x) for x in re.findall(r"mov\.[bu]32\s+%r\d+, (\d+);", ptx)}


@each_pairing
def test_every_pairing_assembles_with_its_descriptor(a, b):
    ptx = assembled(scheduled(of(a, b, n=16, m=128), replace(SMALL, n=16)).mod)
    assert "tcgen05.mma.cta_group::1.kind::f8f6f4" in ptx
    assert 0x08040010 | TYPE_CODES[a] << 7 | TYPE_CODES[b] << 10 in constants(ptx)


@pytest.mark.parametrize(
    "name", [x if x in IN_CI else pytest.param(x, marks=pytest.mark.exhaustive) for x in CASES]
)
def test_assembles_from_its_stored_trace(name):
    gemm, config = CASES[name]
    sch, replayed = scheduled(gemm, config), s_tir.Schedule(gemm_func(gemm))
    trace = json.loads(json.dumps(sch.trace.as_json(), default=int))
    s_tir.schedule.Trace.apply_json_to_schedule(trace, replayed)
    tvm.ir.assert_structural_equal(sch.mod, replayed.mod)
    ptx = assembled(replayed.mod)
    mx = "mxf4.block_scale" if gemm.a_dtype == gemm.b_dtype == E2M1 else "mxf8f6f4.block_scale"
    plain = "f16" if gemm.a_dtype in ("float16", "bfloat16") else "f8f6f4"
    kind = "mxf4nvf4.block_scale" if gemm.nvfp4 else mx if gemm.scale_a == "1x32" else plain
    assert f"tcgen05.mma{'.ws' * config.weight_stationary}.cta_group::{1 + config.pair}.kind::{kind}" in ptx


@pytest.mark.parametrize("name", ["pair_blocks", "mxfp8"])
def test_the_schedule_without_tensorize_runs_on_the_cpu(name):
    gemm, config = CASES[name]
    check(tvm_fp8.compile(scheduled(gemm, config, tensorize=False).mod, "llvm"), gemm, 70, tvm.cpu())


@pytest.mark.parametrize(
    ("gemm", "target"),
    [
        (spec(n=4096, k=4096, out_dtype="bfloat16", **ROWS), "sm_100a"),
        (spec(n=7168, k=2048, expected_rows=16, **MX), "sm_103a"),
        (of(E2M1, E2M1, **MX), "sm_100f"),
        (spec(n=512, k=512, out_dtype=E4M3, swiglu=True, **BLOCKS), "sm_100a"),
        (spec(k=200, a_dtype=FORMATS[2], b_dtype=FORMATS[4]), "sm_100a"),
    ],
    ids=["rows", "mx_decode", "mx_on_a_family", "swiglu", "repacked"],
)
def test_a_plain_matmul_gets_tcgen05(gemm, target):
    assert "tcgen05.mma" in assembled(gemm_func(gemm), tvm_fp8.target(target))


@st.composite
def schedules(draw):
    m = draw(st.sampled_from([1, 7, 64, 130, 700]))
    gemm = spec(
        n=draw(st.sampled_from([1, 8, 200, 333, 1040])),
        k=128 * draw(st.integers(1, 12)),
        m=draw(st.sampled_from([None, m])),
        expected_rows=m,
        out_dtype=draw(st.sampled_from(["bfloat16", "float32"])),
        a_dtype=draw(st.sampled_from(FORMATS)),
        b_dtype=draw(st.sampled_from(FORMATS)),
        **draw(st.sampled_from([{}, ROWS, BLOCKS, MX])),
    )
    if draw(st.integers(0, 4)) == 4:
        gemm = replace(gemm, a_dtype=E2M1, b_dtype=E2M1, **NVFP4)
    space = blackwell.space(recognize(gemm_func(gemm)), BLACKWELL)
    return gemm, space[draw(st.randoms(use_true_random=False)).randrange(len(space))], m


@pytest.mark.parametrize("examples", [3, pytest.param(60, marks=pytest.mark.exhaustive)])
def test_any_config_of_the_space_assembles_without_spills(examples):
    @given(schedules())
    @settings(max_examples=examples, phases=[Phase.generate])
    def assembles(case):
        assert "tcgen05.mma" in assembled(scheduled(*case[:2]).mod)

    assembles()


@on_blackwell
@pytest.mark.memcheck
@pytest.mark.parametrize("name", CASES)
def test_exact_on_the_gpu(name):
    gemm, config = CASES[name]
    kernel = tvm_fp8.compile(scheduled(gemm, config).mod)
    for m in [gemm.m] if gemm.m else (0, 1, 37, 1000, 20_000 // gemm.groups):
        check(kernel, gemm, m, tvm.cuda())


@on_blackwell
@each_pairing
@pytest.mark.parametrize("scales", [{}, MX], ids=["plain", "mx"])
def test_every_pairing_is_exact_on_the_gpu(a, b, scales):
    gemm = of(a, b, **scales)
    check(tvm_fp8.compile(gemm_func(gemm)), gemm, 300, tvm.cuda())


@on_blackwell
@given(schedules())
@settings(max_examples=40, phases=[Phase.generate])
def test_any_config_of_the_space_is_exact_on_the_gpu(case):
    gemm, config, m = case
    check(tvm_fp8.compile(scheduled(gemm, config).mod), gemm, m, tvm.cuda())


@on_blackwell
def test_long_sums_are_precise_with_no_promotion():
    gemm, random = spec(n=256, k=16384), np.random.default_rng(0)
    a, b = (random.random((256, gemm.k), "float32").astype(E4M3) for _ in range(2))
    got = run(tvm_fp8.compile(gemm_func(gemm)), (a, b), (256, 256), "float32", tvm.cuda())
    np.testing.assert_allclose(got, a.astype("float64") @ b.astype("float64").T, rtol=5e-4)
