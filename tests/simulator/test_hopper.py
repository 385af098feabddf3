"""The wgmma kernels in the simulator, for its race and barrier checks. mma.sync stands in for wgmma."""

from dataclasses import replace

import pytest

from tests.support import decode_cases
from tests.support.gemm_oracle import E4M3, E5M2, assert_equal, poison
from tests.support.simulated import CHECKS, Simulation, lowered, with_multiprocessors, with_plain_sigmoids
from tests.support.tile_cases import BLOCKS, FAST, HOPPER, ROWS, problem, scheduled, spec
from tvm_fp8.codegen.tiles import activations
from tvm_fp8.schedule import TileConfig, schedule_matmul

pytestmark = pytest.mark.simulator

BF16 = {"out_dtype": "bfloat16"}
SMALL = TileConfig(n=32, stages=2)
CASES = {
    "multicast": (spec(n=72, **FAST, **ROWS, **BF16, b_dtype=E5M2), replace(SMALL, cluster=2)),
    "blocks": (spec(n=136, **BLOCKS, **BF16), replace(SMALL, cluster=2, across=True)),
    "held_panels": (spec(n=256, k=1168, **FAST, **BF16), TileConfig(n=256, stages=4)),
    "ping_pong": (
        spec(n=72, **FAST, **ROWS, **BF16),
        replace(SMALL, warpgroups=1, cluster=2, ping_pong=True),
    ),
    "rotated": (
        spec(n=136, scale_a="1x128", scale_b="1x128", **BF16),
        replace(SMALL, n_repeats=2, cluster=2),
    ),
    "split_k": (spec(n=64, k=1168, **ROWS), replace(SMALL, n=16, warpgroups=1, swap=True, split_k=2)),
    "overlaid": (spec(n=64, k=1168, **FAST, **BF16), replace(SMALL, n=64, split_k=2)),
    "preloaded": (spec(n=72, **FAST, **BF16, residual="bfloat16"), replace(SMALL, preload=True)),
    "borrowed": (
        spec(n=136, **BLOCKS, **BF16, residual="bfloat16"),
        replace(SMALL, n=96, stages=3, preload=True, borrow=True),
    ),
    "transposed_stores": (spec(n=136, **FAST, **BF16), replace(SMALL, swap=True, transpose_stores=True)),
    "one_row": (spec(n=136, k=272, m=1), TileConfig(n=8, warpgroups=1, stages=20, swap=True)),
    "contiguous": (spec(n=64, grouping="contiguous", groups=3, **BLOCKS, **BF16), SMALL),
}
CLIPPED = ("split_k", "overlaid", "transposed_stores", "one_row")
MULTICAST = ("multicast", "blocks", "ping_pong", "rotated")


def beyond_clipping(findings):
    """A clipped copy leaves the rows beyond its tensor unwritten. They are read, and reach no result."""
    return [x for x in findings if not x.startswith("review uninitialized_read: shared")]


def simulate(name, checks=(), m=260, **changes):
    gemm, config = CASES[name]
    gemm = replace(gemm, **changes)
    func = lowered(scheduled(gemm, config).mod, with_multiprocessors(HOPPER, config.cluster))
    inputs, expected = problem(gemm, gemm.m or (20 if config.swap else m))
    out, findings = Simulation(func, [*inputs, poison(expected.shape, gemm.out_dtype)]).run(checks)
    return out, expected, findings


@pytest.mark.parametrize("name", CASES)
def test_exact(name):
    out, expected, _ = simulate(name)
    assert_equal(out, expected, CASES[name][0].out_dtype)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", CASES)
def test_clean(name, check):
    findings = simulate(name, [check])[-1]
    assert (beyond_clipping(findings) if name in CLIPPED + MULTICAST else findings) == []


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", MULTICAST)
def test_clean_where_every_block_has_rows_to_multicast(name, check):
    assert simulate(name, [check], m=328, n=120)[-1] == []


def simulate_decode(name, checks=()):
    make, config = decode_cases.CASES[name]
    case, target = make(), with_multiprocessors(HOPPER, config.cluster)
    func = lowered(schedule_matmul(case.func, HOPPER, config).mod, target)
    return case, *Simulation(func, [*case.inputs, poison(case.expected.shape, case.out_dtype)]).run(checks)


@pytest.mark.parametrize("name", decode_cases.CASES)
def test_a_decode_is_exact(name):
    case, out, _ = simulate_decode(name)
    assert_equal(out, case.expected, case.out_dtype)


@pytest.mark.parametrize("check", [None, *CHECKS])
@pytest.mark.parametrize("name", decode_cases.GATED)
def test_a_gate_and_its_quantizer_follow_a_decode(monkeypatch, name, check):
    monkeypatch.setattr(activations, "approximated", with_plain_sigmoids)
    make, config = decode_cases.GATED[name]
    (case, results, verify), target = make(), with_multiprocessors(HOPPER, config.cluster)
    func = lowered(schedule_matmul(case.func, HOPPER, config).mod, target)
    simulation = Simulation(func, [*case.inputs, *results])
    scales, findings = simulation.run([check] if check else [])
    assert beyond_clipping(findings) == []
    if not check:
        verify(simulation.memory[func.params[-2]].view(E4M3).reshape(results[0].shape), scales)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", decode_cases.CASES)
def test_a_decode_is_clean(name, check):
    assert beyond_clipping(simulate_decode(name, [check])[-1]) == []
