"""The tcgen05 kernels in the simulator. Two blocks share all tiles, and K has more tiles than stages."""

from dataclasses import replace

import numpy as np
import pytest
from tvm import tirx

from tests.support.blackwell_cases import BLACKWELL, CASES, SMALL, scheduled
from tests.support.gemm_oracle import E4M3, assert_equal, poison, product, rounded
from tests.support.simulated import CHECKS, Simulation, lowered, with_multiprocessors, with_plain_sigmoids
from tests.support.tile_cases import ROWS, problem, spec
from tvm_fp8.codegen.sm100 import tcgen05
from tvm_fp8.codegen.tiles import activations
from tvm_fp8.ir import find, op_name, rewrite, seq

pytestmark = pytest.mark.simulator


def kernel(name):
    return lowered(scheduled(*CASES[name]).mod, with_multiprocessors(BLACKWELL, 2))


def simulate(name, func, checks=()):
    gemm, config = CASES[name]
    inputs, expected = problem(gemm, gemm.m or (70 if config.swap else 300))
    out, findings = Simulation(func, [*inputs, poison(expected.shape, gemm.out_dtype)]).run(checks)
    return out, expected, findings


@pytest.mark.parametrize("name", CASES)
def test_exact(name):
    out, expected, _ = simulate(name, kernel(name))
    assert_equal(out, expected, CASES[name][0].out_dtype)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", CASES)
def test_clean(name, check):
    assert simulate(name, kernel(name), [check])[-1] == []


@pytest.mark.parametrize("name", ["fp4", "fp6"])
def test_every_code(name):
    """Small integers leave most bits of these formats unused."""
    gemm, random = CASES[name][0], np.random.default_rng(0)
    a, b = (
        random.integers(0, 16 if name == "fp4" else 64, (rows, gemm.k), "uint8").view(dtype)
        for rows, dtype in ((300, gemm.a_dtype), (gemm.n, gemm.b_dtype))
    )
    out, _ = Simulation(kernel(name), [a, b, poison((300, gemm.n))]).run()
    assert_equal(out, product(a, b))


def test_every_code_of_nvfp4():
    """A row of A has one value that is not zero, so that no sum is rounded."""
    gemm, random = CASES["nvfp4"][0], np.random.default_rng(0)
    a, b = (random.integers(0, 16, (rows, gemm.k), "uint8") for rows in (300, gemm.n))
    a *= np.arange(gemm.k) == random.permutation(gemm.k)[:300, None]
    values = [x.view(gemm.a_dtype) for x in (a, b)]
    blocks = [random.integers(0, 127, (len(x), gemm.k // 16), "uint8").view(E4M3) for x in values]
    ones = [np.ones(1, "float32")] * 2
    out, _ = Simulation(kernel("nvfp4"), [*values, *blocks, *ones, poison((300, gemm.n))]).run()
    wide = [x.astype("f8") * y.astype("f8").repeat(16, 1) for x, y in zip(values, blocks, strict=True)]
    assert_equal(out, product(*wide))


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_a_gate_and_its_quantizer(monkeypatch, name):
    """Two accumulators share a slot of tensor memory, and each row's amax crosses lanes."""

    monkeypatch.setattr(activations, "approximated", with_plain_sigmoids)
    gemm = replace(spec() if name == "fp8" else CASES[name][0], n=512, out_dtype=E4M3, swiglu=True, **ROWS)
    func = lowered(scheduled(gemm, replace(SMALL, n=128)).mod, with_multiprocessors(BLACKWELL, 2))
    inputs, sums = problem(gemm, 200)
    simulation = Simulation(func, [*inputs, poison((200, 256), E4M3), poison((2, 200))])
    scale = simulation.run()[0].T.repeat(128, 1)
    got = simulation.memory[func.params[-2]].view(E4M3).reshape(200, 256).astype("float64")
    gate, up = np.split(sums, 2, axis=1)
    expected = gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up
    np.testing.assert_allclose(scale[:, ::128], abs(expected).reshape(200, 2, 128).max(-1) / 448, rtol=1e-4)
    np.testing.assert_allclose(got, expected / scale, rtol=0.063, atol=2**-9)


def test_a_wrong_descriptor_gives_wrong_sums(monkeypatch):
    right = tcgen05.instruction_descriptor
    monkeypatch.setattr(tcgen05, "instruction_descriptor", lambda *row: right(*row) | 1 << 7)  # A as e5m2
    out, expected, _ = simulate("dense", kernel("dense"))
    assert (out != rounded(expected, "float32")).mean() > 0.5


@pytest.mark.parametrize("barrier", ["operands_full", "sums_full", "sums_empty"])
def test_a_dropped_wait_is_found(barrier):
    func = kernel("dense")
    waits = find(
        func.body,
        tirx.Evaluate,
        lambda s: op_name(s).endswith("mbarrier_wait") and s.value.args[0].args[0].source.name == barrier,
    )
    assert len(waits) == 1
    broken = func.with_body(rewrite(func.body, tirx.Evaluate, lambda s: seq() if s.same_as(waits[0]) else s))
    assert any(finding.startswith("error") for finding in simulate("dense", broken, ["racecheck"])[-1])
