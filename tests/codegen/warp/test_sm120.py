"""mma.sync with kind::f8f6f4: assembled, run on a CPU model of the instruction, and run given the card."""

import re

import pytest
import tvm

import tvm_fp8
from tests.support.blackwell_cases import E2M1, E2M3, E3M2, of
from tests.support.gemm_oracle import E4M3, assert_equal
from tests.support.tile_cases import BLOCKS, problem
from tests.support.warp_kernels import by_hand, on_gpu, sass, simulated
from tvm_fp8 import tir
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.tensor_intrin.warp import MMA_F8F6F4

ARCH = "sm_120a"


def test_each_pairing_becomes_its_instruction(tmp_path):
    mod = tvm.IRModule(
        {x.name: by_hand(x.name)[0]["main"].with_attr("global_symbol", x.name) for x in MMA_F8F6F4}
    )
    parts = re.split(r"^\.text\.(\w+)_kernel:", sass(mod, ARCH, tmp_path), flags=re.MULTILINE)
    found = {
        name: re.findall(r"\b\wMMA\S+", code) for name, code in zip(parts[1::2], parts[2::2], strict=True)
    }
    assert len(found) == 25
    assert found == {
        x.name: [f"QMMA.16832.F32.{x.a.short_name}.{x.b.short_name}".upper()] for x in MMA_F8F6F4
    }


@pytest.mark.parametrize(
    "run", [simulated, pytest.param(on_gpu, marks=pytest.mark.gpu.with_args(Feature.MMA_F8F6F4))]
)
@pytest.mark.parametrize(
    "gemm",
    [of(E4M3, E2M1, n=24, expected_rows=32), of(E2M3, E3M2, n=24, expected_rows=32, **BLOCKS)],
    ids=["plain", "blocks"],
)
def test_a_ragged_gemm(run, gemm):
    mod = tir.scheduled(gemm_func(gemm), tvm_fp8.target(ARCH))
    assert "_f8f6f4" in mod.script()
    inputs, expected = problem(gemm, 21)
    assert_equal(run(mod, ARCH, inputs, expected.shape, "float32"), expected)


def test_a_large_gemm_assembles_without_spills(tmp_path):
    mod = tir.scheduled(gemm_func(of(E2M1, E3M2, n=4096, expected_rows=64, **BLOCKS)), tvm_fp8.target(ARCH))
    assert set(re.findall(r"\b\wMMA\S+", sass(mod, ARCH, tmp_path))) == {"QMMA.16832.F32.E2M1.E3M2"}
