"""Each pass does what its docstring shows."""

import pytest
import tvm
from tvm import te

import tvm_fp8
from tests.support.pass_examples import Around, assert_as_documented, docstring
from tests.support.warp_kernels import by_hand, matmul
from tvm_fp8 import tir
from tvm_fp8.codegen import warp, workspace
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.schedule import WarpConfig, schedule_matmul


def tiled(m=16, k=256):
    return schedule_matmul(
        matmul(m, 8, k, "int8", "int8", "int32"), "sm_80", WarpConfig(16, 8, 64, 1, 1, 3)
    ).mod


def build(mod, arch="sm_80"):
    with (target := tvm_fp8.target(arch)):
        lower, finish_host, _ = tvm.tirx.get_tir_pipeline("fp8")
        lowered = lower(tvm.tirx.transform.BindTarget(target.with_host("llvm"))(mod))
        finish_host()(tvm.IRModule({"main": lowered["main"]}))


@pytest.mark.parametrize("step", warp._STEPS, ids=lambda step: step.__name__)
def test_a_step_on_one_kernel(step, monkeypatch):
    seen = []

    def watched(kernel):
        seen.extend([kernel.body, step(kernel)])
        return seen[-1]

    monkeypatch.setattr(warp, "_STEPS", [watched if x is step else x for x in warp._STEPS])
    if step in (warp.fold_scales, warp.stage_inputs):
        func = gemm_func(GemmSpec(8, 256, scale_a="1x32", scale_b="1x32", m=16))
        build(schedule_matmul(func, "sm_120a", WarpConfig(16, 8, 128, 1, 1, 2, 4)).mod, "sm_120a")
    elif step is warp.share_loops:
        func = gemm_func(GemmSpec(256, 64, out_dtype="float8_e4m3fn", swiglu=True))
        build(schedule_matmul(func, "sm_89", WarpConfig(16, 128, 64, 1, 2, 2)).mod, "sm_89")
    else:
        build(by_hand("mma_m16n8k32_s8_s8", (1, 1, 2))[0] if step is warp.place_barriers else tiled())
    if step is warp.verify:
        assert seen[0].same_as(seen[1])
    else:
        assert_as_documented(step.__doc__, *seen)


def test_adding_the_lanes(monkeypatch):
    seen, step = [], warp.launch_lanes
    monkeypatch.setattr(warp, "launch_lanes", lambda body: seen.append(body) or step(body))
    build(tiled())
    assert_as_documented(step.__doc__, *seen, step(*seen))


WHOLE_FUNCTIONS = {
    "lower_warp_tiles": (warp, tiled, "sm_80"),
    "settle_grids": (warp.grids, lambda: tiled(m=te.var("m")), "sm_80"),
    "join_ramps": (warp.ramps, lambda: gemm_func(GemmSpec(8, 256, "float16", m=16)), "sm_80"),
    "complete_barriers": (warp.amd, lambda: by_hand("mfma_m16n16k16_f16_f16")[0], "gfx90a"),
    "allocate_in_stream_order": (workspace, lambda: tiled(k=255), "sm_80"),
}


@pytest.mark.parametrize("name", WHOLE_FUNCTIONS)
def test_a_pass_on_a_function(name):
    (module, make, arch), seen = WHOLE_FUNCTIONS[name], {}
    mod = tir.scheduled(make(), tvm_fp8.target(arch))
    with tvm.transform.PassContext(instruments=[Around(seen)]):
        build(mod, arch)
    assert_as_documented(docstring(module, name), *seen[getattr(module, name).info.name])
