"""Each synchronous instruction, tensorized by hand with its group."""

import numpy as np
import pytest

from tests.support.gemm_oracle import assert_equal, product
from tests.support.warp_kernels import by_hand, extremes, first_architecture, on_gpu, sass, simulated
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.tensor_intrin import INSTRUCTIONS, warp

NVIDIA = warp.MMA_FP8 + warp.MMA_INT8 + warp.MMA_HALVES + warp.MMA_WIDENING
WGMMA = "wgmma_m64n64k32_e4m3_e4m3"
# (instruction, steps in a stage, warpgroups, scope).
# 1, 2 and 4 steps give the three swizzles; 3 and 8 give several panels.
DRAINED = [(WGMMA, steps, 1, "shared") for steps in (1, 2, 4)] + [
    ("wgmma_m64n24k32_e5m2_e4m3", 3, 1, "shared.dyn"),
    ("wgmma_m64n8k32_e4m3_e5m2", 8, 2, "shared.dyn"),
    ("wgmma_m64n256k32_e5m2_e5m2", 2, 2, "shared"),
    ("wgmma_m64n64k16_bf16_bf16", 4, 1, "shared.dyn"),
]


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def check(run, row, arch=None, **choices):
    mod, (m, n, k) = by_hand(row.name, **choices)
    a, b = extremes((m, k), row.a.dtype), extremes((n, k), row.b.dtype, seed=1)
    got = run(mod, arch or first_architecture(row), [a, b], (m, n), row.d.dtype)
    np.testing.assert_array_equal(got, product(a, b))


@each(warp.UNSCALED_ROWS)
def test_one_tile_in_the_simulator(row):
    check(simulated, row)


@pytest.mark.gpu.with_args(Feature.MMA_FP8)
@each(NVIDIA)
def test_one_tile_on_the_gpu(row):
    check(on_gpu, row)


@pytest.mark.parametrize(
    "run", [simulated, pytest.param(on_gpu, marks=pytest.mark.gpu.with_args(Feature.MMA_SYNC))]
)
@pytest.mark.parametrize("store_through_it", [False, True])
@pytest.mark.parametrize("scope", ["shared", "shared.dyn"])
def test_several_warps_and_stages(run, scope, store_through_it):
    places = {"scope": scope, "store": scope if store_through_it else "global"}
    check(run, INSTRUCTIONS["mma_m16n8k32_s8_u8"], tiles=(2, 2, 3), steps=4, warps=2, **places)


@pytest.mark.parametrize(
    "run", [simulated, pytest.param(on_gpu, marks=pytest.mark.gpu.with_args(Feature.WGMMA))]
)
@pytest.mark.parametrize(("name", "steps", "warps", "scope"), DRAINED)
def test_drained_wgmma(run, name, steps, warps, scope):
    check(run, INSTRUCTIONS[name], tiles=(1, 2, 2), steps=steps, warps=warps, scope=scope)


def test_wgmma_is_fenced_and_drained(tmp_path):
    text = sass(by_hand(WGMMA)[0], "sm_90a", tmp_path)
    steps = (
        "FENCE.VIEW.ASYNC",
        "BAR.SYNC",
        "WARPGROUP.ARRIVE",
        "QGMMA.64x64x32.F32.E4M3.E4M3",
        "WARPGROUP.DEPBAR",
    )
    for step in steps:
        assert step in text
        text = text[text.index(step) :]


@pytest.mark.parametrize(
    "run", [simulated, pytest.param(on_gpu, marks=pytest.mark.gpu.with_args(Feature.MMA_SYNC))]
)
@pytest.mark.parametrize(("name", "ends"), [("s8_u8", (-128, 255)), ("u8_s8", (255, -128))])
def test_mixed_signs(run, name, ends):
    row = INSTRUCTIONS[f"mma_m16n8k32_{name}"]
    inputs = np.full((16, 32), ends[0], row.a.dtype), np.full((8, 32), ends[1], row.b.dtype)
    assert (run(by_hand(row.name)[0], "sm_80", inputs, (16, 8), "int32") == -1_044_480).all()


@pytest.mark.gpu.with_args(Feature.MMA_SYNC)
@each(warp.MMA_INT8)
def test_overflow_saturates_or_wraps(row):
    """Each row is constant, so a sum moves one way and saturating at each step is saturating at the end."""
    mod, (m, n, k) = by_hand(row.name, (1, 1, 2**18 // row.shape.k // 4), steps=4)
    a, b = (extremes((rows, k), x.dtype)[:, :1].repeat(k, 1) for rows, x in ((m, row.a), (n, row.b)))
    exact = product(a, b).astype("int64")
    assert abs(exact).max() > 2**31
    expected = np.clip(exact, -(2**31), 2**31 - 1) if row.modifier else exact.astype("int32")
    np.testing.assert_array_equal(on_gpu(mod, "sm_80", [a, b], (m, n), "int32"), expected)


@pytest.mark.gpu.with_args(Feature.MMA_FP8)
@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
@each([row for row in warp.MMA_WIDENING if row.b.widened_to and not row.a.widened_to])
def test_every_code_widens_exactly(row, arch):
    """Row n of b holds code n at k = n % 16 and zeros elsewhere, so that NaN reaches its own column only."""
    mod, (m, n, k) = by_hand(row.name, (1, 32, 1))
    codes = np.arange(n, dtype="uint8")
    b = np.zeros((n, k), "uint8")
    b[codes, codes % k] = codes
    got = on_gpu(mod, arch, [np.ones((m, k), row.a.dtype), b.view(row.b.dtype)], (m, n), "float32")
    assert_equal(got, np.tile(codes.view(row.b.dtype).astype("float64"), (m, 1)))
