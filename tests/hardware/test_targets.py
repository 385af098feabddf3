"""The table of architectures, against the compilers that know them."""

import re

import pytest
from cuda.bindings import nvrtc

import tvm_fp8
from tests.support.gemm_oracle import E4M3
from tests.support.warp_kernels import matmul
from tvm_fp8.hardware.targets import ARCHITECTURES, Feature
from tvm_fp8.kernels import scaling
from tvm_fp8.ops import quantize

SAMPLE = ("sm_88", "sm_110a", "sm_100f", "sm_121f", "gfx1100")
EACH = [x if x in SAMPLE else pytest.param(x, marks=pytest.mark.exhaustive) for x in ARCHITECTURES]
# The first that an architecture has takes an FP8 matmul.
INSTRUCTIONS = {
    Feature.TCGEN05: "tcgen05.mma",
    Feature.WGMMA: "wgmma.mma_async",
    Feature.MMA_SYNC: "mma.sync",
}


def quantizer():
    spec = scaling.ScalingSpec(256, (128, 128), "float16", E4M3)
    return quantize.kernel(scaling.quantize_func, spec, on_gpu=True).func()


def test_every_gpu_that_nvrtc_knows_has_a_row():
    assert {f"sm_{number}" for number in nvrtc.nvrtcGetSupportedArchs()[1]} <= ARCHITECTURES.keys()


@pytest.mark.parametrize("name", EACH)
def test_each_architecture_assembles_what_its_row_promises(name):
    arch = ARCHITECTURES[name]
    if arch.has(Feature.MMA_SYNC):
        expected = next(text for feature, text in INSTRUCTIONS.items() if arch.has(feature))
        assert expected in tvm_fp8.assembly(matmul(128, 128, 128, E4M3, E4M3), name)
    elif arch.kind == "rocm":
        text = tvm_fp8.assembly(quantizer(), name)
        assert re.findall(r"\.wavefront_size: (\d+)", text) == [str(arch.warp_size)]
        steps = re.findall(r"ds_(?:store|write)|s_wait\w*_dscnt 0x0|lgkmcnt\(0\)|s_barrier", text)
        assert not steps[steps.index("s_barrier") - 1].startswith("ds_")
    else:
        assert f".target {name}" in tvm_fp8.assembly(quantizer(), name)
