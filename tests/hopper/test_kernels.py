"""Each schedule three ways: untensorized on the CPU, assembled, and run on a Hopper GPU."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tvm
from gemm_oracle import E4M3, E5M2
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from tile_cases import BLOCKS, FAST, HOPPER, ROWS, check, run, scheduled, spec
from tvm import s_tir

import tvm_fp8
from tvm_fp8 import compiler
from tvm_fp8.cli.arguments import MODES, spec_for
from tvm_fp8.cli.bench.shapes import GROUPS
from tvm_fp8.codegen.build import build
from tvm_fp8.ops.definitions import gemm_func
from tvm_fp8.schedule import TileConfig, hopper
from tvm_fp8.schedule.matmul import recognize
from tvm_fp8.targets import Feature

on_hopper = pytest.mark.gpu.with_args(Feature.WGMMA)
BF16, DEEP = {"out_dtype": "bfloat16"}, {"n": 2120, "k": 1168}
NARROW = TileConfig(n=16, warpgroups=1, swap=True, prefetch=4)
PING_PONG = TileConfig(warpgroups=1, ping_pong=True)

CASES = {
    "fast": (spec(**FAST), TileConfig(n=256, cluster=2)),
    "held_panels": (spec(**DEEP, **FAST, **ROWS, **BF16, bias="bfloat16"), TileConfig(n=256, cluster=2)),
    "mixed_panels": (spec(**DEEP, **FAST, **BF16), TileConfig(n=248, cluster=2, across=True, band=3)),
    "precise_waves": (spec(**DEEP, **ROWS, out_dtype="float16"), TileConfig(waves=2, cluster=2, unroll=2)),
    "three_warpgroups": (spec(scale_a="tensor", scale_b="tensor"), TileConfig(n=120, warpgroups=3)),
    "fp8_out": (spec(n=208, **ROWS, a_dtype=E5M2, out_dtype=E4M3), TileConfig(n=112)),
    "unaligned_out": (spec(n=201, **BF16, bias="float32"), TileConfig(n=40, warpgroups=1)),
    "shallow": (spec(k=16, **FAST), TileConfig(n=24, stages=2)),
    "repacked": (spec(k=203), TileConfig(n=56)),
    "static_small": (spec(n=40, m=20, **BLOCKS), TileConfig(cluster=2)),
    "blocks": (
        spec(**DEEP, **BLOCKS, **BF16),
        TileConfig(waves=2, stages=3, cluster=2, across=True, unroll=4),
    ),
    "blocks_192": (spec(n=520, **BLOCKS), TileConfig(n=192, cluster=2)),
    "blocks_176": (spec(n=1500, **BLOCKS), TileConfig(n=176, cluster=2, across=True)),
    "blocks_192_by_four": (spec(n=1500, **BLOCKS), TileConfig(n=192, cluster=4, across=True)),
    "wide": (spec(n=600, **BLOCKS, **BF16), TileConfig(wide=2, cluster=4, across=True, unroll=4)),
    "wide_precise": (spec(n=300, **ROWS), TileConfig(n=96, wide=2)),
    "blocks_both_sides": (spec(scale_a="1x128", scale_b="1x128"), TileConfig(n=96)),
    "rotated_both_sides": (
        spec(**DEEP, scale_a="1x128", scale_b="1x128"),
        TileConfig(n=48, wide=2, stages=2),
    ),
    "rotated_held": (spec(**DEEP, **BLOCKS, **BF16), TileConfig(warpgroups=1, stages=8, unroll=2)),
    "swapped": (spec(**ROWS, **BF16, b_dtype=E5M2, bias="float32"), NARROW),
    "swapped_one_row": (spec(m=1, **FAST), replace(NARROW, n=8)),
    "swapped_blocks": (spec(**BLOCKS), replace(NARROW, n=32, warpgroups=2, cluster=2)),
    "split_k": (spec(k=1168, **FAST, **ROWS, **BF16), TileConfig(split_k=4)),
    "split_k_few_owners": (spec(k=1168, **ROWS), replace(NARROW, split_k=3)),
    "split_k_blocks": (spec(**BLOCKS), replace(NARROW, n=64, waves=2, split_k=2)),
    "ping_pong": (
        spec(**DEEP, **FAST, **ROWS, **BF16),
        replace(PING_PONG, n=176, waves=2, stages=5, cluster=2),
    ),
    "ping_pong_shallow": (spec(n=2120, k=16, **FAST, bias="float32"), replace(PING_PONG, n=40, stages=3)),
    "ping_pong_groups": (
        spec(**DEEP, grouping="contiguous", groups=4, **ROWS, **FAST, **BF16),
        replace(PING_PONG, cluster=2, across=True),
    ),
    "batched": (spec(grouping="batched", groups=3, **ROWS), TileConfig(n=64, split_k=2)),
    "masked": (spec(grouping="masked", groups=4, **BLOCKS, **BF16), TileConfig(cluster=2, across=True)),
    "masked_swapped": (spec(grouping="masked", groups=4, **ROWS), NARROW),
    "contiguous": (spec(grouping="contiguous", groups=5, **BLOCKS, **BF16), TileConfig(waves=2, stages=3)),
    "contiguous_held": (
        spec(**DEEP, grouping="contiguous", groups=4, **ROWS, **FAST, **BF16),
        TileConfig(n=256),
    ),
}
each_case = pytest.mark.parametrize("name", CASES)


@each_case
def test_the_schedule_without_tensorize_runs_on_the_cpu(name):
    gemm, config = CASES[name]
    gemm = replace(gemm, n=min(gemm.n, 264), k=min(gemm.k, 464))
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
    binary = build(compiler.scheduled(replayed.mod, HOPPER), HOPPER).binary
    assert f"wgmma.mma_async.sync.aligned.m64n{config.n}k32" in binary.ptx
    assert ("multicast::cluster" in binary.ptx) == (config.cluster > 1)
    assert (binary.spilled_bytes, binary.lost_performance) == (0, [])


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
    assert (
        build(compiler.scheduled(gemm_func(spec(n, 272, m=m)), HOPPER), HOPPER).binary.lost_performance == []
    )


@pytest.mark.parametrize(("n", "k", "rows"), [(9, 144, 40), (9216, 272, 9000)])
def test_groups_with_few_k_tiles_keep_their_mmas_asynchronous(n, k, rows):
    func = gemm_func(spec(n, k, grouping="masked", groups=8, expected_rows=rows))
    assert build(compiler.scheduled(func, HOPPER), HOPPER).binary.lost_performance == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [shape for group in GROUPS.values() for shape in group], ids=str)
def test_the_benchmarks_kernels_have_no_spills(shape, mode):
    binary = build(compiler.scheduled(gemm_func(spec_for(mode, *shape)), HOPPER), HOPPER).binary
    assert (binary.ptx.count(".entry"), binary.spilled_bytes, binary.lost_performance) == (1, 0, [])
