"""Each step of LowerWarpTiles does what its docstring shows."""

import pytest

from tests.support.pass_examples import assert_as_documented, lower
from tests.support.warp_kernels import by_hand, one_warp
from tvm_fp8.codegen import warp
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.schedule import WarpConfig, schedule_matmul


@pytest.mark.parametrize("step", warp._STEPS, ids=lambda step: step.__name__)
def test_a_step_on_one_kernel(step, monkeypatch):
    seen = []

    def watched(kernel):
        seen.extend([kernel.body, step(kernel)])
        return seen[-1]

    monkeypatch.setattr(warp, "_STEPS", [watched if x is step else x for x in warp._STEPS])
    if step in (warp.fold_scales, warp.stage_inputs):
        func = gemm_func(GemmSpec(8, 256, scale_a="1x32", scale_b="1x32", m=16))
        lower(schedule_matmul(func, "sm_120a", WarpConfig(16, 8, 128, 1, 1, 2, 4)).mod, "sm_120a")
    elif step is warp.share_loops:
        func = gemm_func(GemmSpec(256, 64, out_dtype="float8_e4m3fn", swiglu=True))
        lower(schedule_matmul(func, "sm_89", WarpConfig(16, 128, 64, 1, 2, 2)).mod, "sm_89")
    else:
        lower(
            by_hand("mma_m16n8k32_s8_s8", (1, 1, 2))[0] if step is warp.place_barriers else one_warp(),
            "sm_80",
        )
    if step is warp.verify:
        assert seen[0].same_as(seen[1])
    else:
        assert_as_documented(step.__doc__, *seen)


def test_adding_the_lanes(monkeypatch):
    seen, step = [], warp.launch_lanes
    monkeypatch.setattr(warp, "launch_lanes", lambda body: seen.append(body) or step(body))
    lower(one_warp(), "sm_80")
    assert_as_documented(step.__doc__, *seen, step(*seen))
