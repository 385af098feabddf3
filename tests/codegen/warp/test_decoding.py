"""Narrow weights that each lane decodes between shared memory and its MMAs, against float64."""

import re
from functools import partial

import numpy as np
import pytest
from tvm import tirx

import tvm_fp8
from tests.support import decode_cases, weights
from tests.support.decode_cases import by_table, gptq, nibbles, packed, written
from tests.support.gemm_oracle import E4M3, assert_equal
from tests.support.warp_kernels import on_gpu, sass, simulated
from tvm_fp8 import ir, tir
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.kernels.weights import Layout, WeightSpec
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import WarpConfig, schedule_matmul, warp_family

F16, SLOW = "float16", pytest.mark.exhaustive
ARCHITECTURES = ("sm_80", "sm_89", "sm_120a", "gfx1201", "gfx950")
SMALL = WarpConfig(16, 32, 128, 1, 2, 2)
ragged = partial(packed, m=19, n=41, k=208)


def nan_for_padding():
    """Code 0, which pads K, stands for NaN."""
    codes, words = nibbles(24, 160)
    table = np.array([np.nan, *np.arange(15) ** 2 - 40], F16)

    def decode(words, table, j, k):
        return table[words[j, k // 8] >> (k % 8 * 4).astype("uint32") & tirx.const(15, "uint32")]

    return written([words | 0x11111111, table], decode, table[codes | 1], dtype=F16)


CASES = {
    **{name: partial(ragged, name) for name in weights.FORMATS},
    "nvfp4_by_f16": partial(ragged, "nvfp4", a_dtype=F16),
    "mxfp4_by_fp8": partial(ragged, "mxfp4", a_dtype=E4M3, scale_a="1x128"),
    "int4_by_fp8": partial(ragged, "int4_64", a_dtype=E4M3, scale_a="row"),
    "zeros_in_groups": partial(ragged, "uint4_zeros", n=24, a_dtype=F16, groups=3),
    "table": partial(by_table, 24, 192),
    "table_on_the_left": partial(by_table, 24, 192, weight_first=True),
    "nan_for_padding": nan_for_padding,
    "gptq": partial(gptq, 40),
    "tvms_fp4": partial(decode_cases.mxfp4, 24),
}
QUICK = {
    "sm_80": ("nvfp4", "nan_for_padding"),
    "sm_89": ("zeros_in_groups", "table_on_the_left"),
    "sm_120a": ("mxfp4_by_fp8",),
    "gfx1201": ("mxfp4",),
    "gfx950": ("int4_by_fp8",),
}


def one_kernel(func, arch, config=None):
    target = tvm_fp8.target(arch)
    mod = tir.scheduled(schedule_matmul(func, target, config).mod if config else func, target)
    (scheduled,) = mod.functions.values()
    assert len(ir.statements(scheduled.body.block.body)) == 1 and "fp8.mma_sync" in mod.script()
    return mod


def check(run, arch, case, config=None):
    got = run(one_kernel(case.func, arch, config), arch, case.inputs, case.expected.shape, case.out_dtype)
    assert_equal(got, case.expected, case.out_dtype)


@pytest.mark.parametrize(
    ("arch", "name"),
    [pytest.param(x, y, marks=() if y in QUICK[x] else SLOW) for x in ARCHITECTURES for y in CASES],
)
def test_in_the_simulator(arch, name):
    check(simulated, arch, CASES[name](), SMALL)


@pytest.mark.gpu.with_args(Feature.MMA_FP8)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
def test_on_the_gpu(arch, name):
    check(on_gpu, arch, CASES[name]())


@SLOW
@pytest.mark.parametrize("arch", ["sm_89", "gfx1201"])
@pytest.mark.parametrize("name", ["mxfp4", "uint4_zeros"])
def test_other_configs(arch, name):
    case = packed(name, m=40, n=50)
    space = warp_family.space(recognize(case.func), tvm_fp8.target(arch))
    for at in np.random.default_rng(0).choice(len(space), 3):
        check(simulated, arch, case, space[at])


def large(arch, m):
    weight = WeightSpec("uint4", 4, Layout.PAIRS, 64, "float32", zero=True)
    return one_kernel(gemm_func(GemmSpec(4096, 4096, F16, F16, expected_rows=m, weight=weight)), arch)


def test_only_narrow_bytes_are_staged_and_nothing_spills(tmp_path):
    text = sass(large("sm_89", 512), "sm_89", tmp_path)
    assert set(re.findall(r"\b(LDGSTS|LDG|STS|I2F|LDS\.128)\b", text)) == {"LDGSTS", "LDS.128"}


@pytest.mark.parametrize("arch", ["gfx1201", pytest.param("gfx942", marks=SLOW)])
def test_a_large_amd_kernel_uses_no_scratch(arch):
    text = tvm_fp8.assembly(large(arch, 512), arch)
    assert re.findall(r"\.private_segment_fixed_size: (\d+)", text) == ["0"]
