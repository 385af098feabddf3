"""Each schedule three ways: untensorized on the CPU, assembled, and run on a Hopper GPU."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tvm
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from tvm import s_tir

import tvm_fp8
from tests.support.gemm_oracle import E4M3, E5M2
from tests.support.hopper_cases import CASES, NARROW
from tests.support.tile_cases import BLOCKS, FAST, HOPPER, ROWS, check, run, scheduled, spec
from tvm_fp8 import tir
from tvm_fp8.bench.modes import MODES, spec_for
from tvm_fp8.bench.shapes import GROUPS
from tvm_fp8.codegen.build import build
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import TileConfig, hopper

on_hopper = pytest.mark.gpu.with_args(Feature.WGMMA)
each_case = pytest.mark.parametrize("name", CASES)


@each_case
def test_the_schedule_without_tensorize_runs_on_the_cpu(name):
    gemm, config = CASES[name]
    gemm = replace(gemm, n=min(gemm.n, 264), k=min(gemm.k, 464))
    if gemm.scale_a == "1x128":
        gemm = replace(gemm, k=464 if 4 % config.split_k == 0 else 128 * config.split_k)
    kernel = tvm_fp8.compile(scheduled(gemm, config, tensorize=False).mod, "llvm")
    for m in [gemm.m] if gemm.m else (1, 70):
        check(kernel, gemm, m, tvm.cpu())


@each_case
def test_assembles_cleanly_from_its_stored_trace(name):
    gemm, config = CASES[name]
    sch, replayed = scheduled(gemm, config), s_tir.Schedule(gemm_func(gemm))
    s_tir.schedule.Trace.apply_json_to_schedule(
        json.loads(json.dumps(sch.trace.as_json(), default=int)), replayed
    )
    tvm.ir.assert_structural_equal(sch.mod, replayed.mod)
    binary = build(tir.scheduled(replayed.mod, HOPPER), HOPPER).binary
    assert f"wgmma.mma_async.sync.aligned.m64n{config.n}k" in binary.ptx
    assert ("multicast::cluster" in binary.ptx) == (config.cluster > 1)
    # In the widest exchange ptxas spills three registers, once, after the K loop.
    assert binary.spilled_bytes <= (12 if name == "split_k_overlaid" else 0) and not binary.lost_performance


@on_hopper
@pytest.mark.memcheck
@each_case
def test_exact_on_the_gpu(name):
    gemm, config = CASES[name]
    kernel = tvm_fp8.compile(scheduled(gemm, config).mod)
    for m in [gemm.m] if gemm.m else (0, 1, 37, 1000, 4100 // gemm.groups):
        check(kernel, gemm, m, tvm.cuda())


@st.composite
def schedules(draw):
    scales = draw(st.sampled_from([{}, ROWS, BLOCKS, FAST, FAST | ROWS]))
    m = draw(st.sampled_from([1, 7, 64, 130, 250, 700]))
    gemm = spec(
        n=draw(st.sampled_from([1, 8, 72, 200, 333, 1040])),
        k=16 * draw(st.integers(1, 100)),
        m=draw(st.sampled_from([None, m])),
        expected_rows=m,
        out_dtype=draw(st.sampled_from(["bfloat16", "float32"])),
        a_dtype=draw(st.sampled_from([E4M3, E5M2])),
        b_dtype=draw(st.sampled_from([E4M3, E5M2])),
        residual=draw(st.sampled_from([None, None, "bfloat16", "float32"])),
        **scales,
    )
    space = hopper.space(recognize(gemm_func(gemm)), HOPPER)
    return gemm, space[draw(st.randoms(use_true_random=False)).randrange(len(space))], m


@given(schedules())
@settings(max_examples=10, phases=[Phase.generate])
def test_any_config_of_the_space_assembles_without_spills(case):
    gemm, config, _ = case
    assert build(scheduled(gemm, config).mod, HOPPER).binary.spilled_bytes == 0


@on_hopper
@pytest.mark.parametrize("part", range(6))
def test_any_config_of_the_space_is_exact_on_the_gpu(part):
    @seed(part)
    @given(schedules())
    @settings(max_examples=12, phases=[Phase.generate])
    def exact(case):
        gemm, config, m = case
        check(tvm_fp8.compile(scheduled(gemm, config).mod), gemm, m, tvm.cuda())

    exact()


@on_hopper
@pytest.mark.parametrize("config", [TileConfig(n=192, cluster=2), replace(NARROW, split_k=4)])
def test_precise_error_on_normal_data_and_the_same_bits_each_time(config):
    gemm, random = spec(n=1024, k=8192), np.random.default_rng(0)
    a, b = (random.standard_normal((rows, gemm.k), "float32").astype(E4M3) for rows in (300, gemm.n))
    kernel = tvm_fp8.compile(scheduled(gemm, config).mod)
    first, *repeats = (run(kernel, (a, b), (300, gemm.n), "float32", tvm.cuda()) for _ in range(100))
    expected = a.astype("float64") @ b.astype("float64").T
    assert np.linalg.norm(first - expected) / np.linalg.norm(expected) <= 2e-4
    assert all(np.array_equal(first, again) for again in repeats)


@pytest.mark.parametrize(("m", "n"), [(1, 136), (136, 1), (None, 9)])
def test_a_tile_with_sums_that_are_never_stored_keeps_its_mmas_asynchronous(m, n):
    assert build(tir.scheduled(gemm_func(spec(n, 272, m=m)), HOPPER), HOPPER).binary.lost_performance == []


@pytest.mark.parametrize(("n", "k", "rows"), [(9, 144, 40), (9216, 272, 9000)])
def test_groups_with_few_k_tiles_keep_their_mmas_asynchronous(n, k, rows):
    func = gemm_func(spec(n, k, grouping="masked", groups=8, expected_rows=rows))
    assert build(tir.scheduled(func, HOPPER), HOPPER).binary.lost_performance == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [shape for group in GROUPS.values() for shape in group], ids=str)
def test_the_benchmarks_kernels_have_no_spills(shape, mode):
    binary = build(tir.scheduled(gemm_func(spec_for(mode, *shape)), HOPPER), HOPPER).binary
    assert (binary.ptx.count(".entry"), binary.spilled_bytes, binary.lost_performance) == (1, 0, [])
