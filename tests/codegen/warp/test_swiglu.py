"""A gate and a quantizer in the kernel of their matmul, against float64."""

import ml_dtypes
import numpy as np
import pytest
from tvm import te, tirx

import tvm_fp8
from tests.support import amd_stand_ins, nvidia_stand_ins, simt
from tests.support.decode_cases import gated
from tests.support.gemm_oracle import E4M3, assert_equal, integers, poison, problem, product, widened
from tests.support.tile_cases import stored
from tests.support.warp_kernels import sass, simulated
from tvm_fp8 import ir, tir
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.schedule import WarpConfig, schedule_matmul

BLOCKS, SLOW = ("1x128", "128x128"), pytest.mark.exhaustive


def kernels(mod):
    (func,) = mod.functions.values()
    return len(ir.statements(func.body.block.body))


def swiglu(n, k, kinds, **fields):
    return gemm_func(
        GemmSpec(n, k, out_dtype=E4M3, scale_a=kinds[0], scale_b=kinds[1], swiglu=True, **fields)
    )


@pytest.mark.parametrize(
    ("arch", "kinds", "config", "fields"),
    [
        ("gfx950", BLOCKS, WarpConfig(16, 128, 128, 1, 4, 2), {}),
        ("sm_89", ("tensor", "row"), WarpConfig(32, 128, 64, 2, 2, 3), {}),
        pytest.param("sm_80", ("row", "row"), WarpConfig(32, 128, 64, 2, 4, 3), {"m": 21}, marks=SLOW),
        pytest.param("sm_89", BLOCKS, WarpConfig(16, 128, 128, 1, 4, 3), {}, marks=SLOW),
        pytest.param("gfx1201", ("row", "row"), WarpConfig(32, 128, 64, 2, 2, 2), {}, marks=SLOW),
        pytest.param("sm_120a", ("1x32", "1x32"), WarpConfig(32, 128, 128, 1, 4, 2, 4), {}, marks=SLOW),
    ],
    ids=str,
)
def test_values_and_scales_in_the_simulator(arch, kinds, config, fields):
    m, n, k, target = 21, 512, 144, tvm_fp8.target(arch)
    mod = tir.scheduled(schedule_matmul(swiglu(n, k, kinds, **fields), target, config).mod, target)
    assert kernels(mod) == 1
    (a, b, *factors), wide = problem((m, k), (n, k), kinds)
    inputs = [np.ascontiguousarray(x) for x in (a, b, *map(stored, kinds, factors))]
    q, scales = poison((m, n // 2), E4M3), poison((n // 256, 24))
    stand_ins = nvidia_stand_ins.stand_ins if arch.startswith("sm") else amd_stand_ins.stand_ins(arch)
    simt.run(mod, target, [*inputs, q, scales], stand_ins)

    gate, up = np.split(product(*wide), 2, axis=1)
    expected, scale, info = gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up, scales.T[:m], ml_dtypes.finfo(E4M3)
    assert np.isnan(scales[:, m:]).all()
    np.testing.assert_allclose(scale, abs(expected).reshape(m, -1, 128).max(-1) / float(info.max), rtol=1e-5)
    half_a_step = abs(expected) * float(info.eps) / 2 + scale.repeat(128, 1) * float(info.smallest_subnormal)
    assert (abs(widened(q, "1x128", scale) - expected) <= 1.01 * half_a_step).all()


@pytest.mark.parametrize(
    ("arch", "name", "config"),
    [
        ("gfx942", "nvfp4", WarpConfig(16, 128, 256, 1, 4, 2)),  # which fills its shared memory
        pytest.param("sm_80", "uint4_zeros", WarpConfig(16, 128, 128, 1, 8, 3), marks=SLOW),
    ],
    ids=str,
)
def test_they_follow_a_decode(arch, name, config):
    (case, results, check), target = gated(name, m=5, k=512), tvm_fp8.target(arch)
    mod = tir.scheduled(schedule_matmul(case.func, target, config).mod, target)
    assert kernels(mod) == 1
    stand_ins = nvidia_stand_ins.stand_ins if arch.startswith("sm") else amd_stand_ins.stand_ins(arch)
    simt.run(mod, target, [*case.inputs, *results], stand_ins)
    check(*results)


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("gfx1201", marks=SLOW)])
def test_a_gate_alone(arch):
    a, b, k = (
        te.placeholder((19, 80), "bfloat16"),
        te.placeholder((2, 24, 80), "bfloat16"),
        te.reduce_axis((0, 80)),
    )
    both = te.compute(
        (2, 19, 24), lambda g, i, j: te.sum(a[i, k].astype("float32") * b[g, j, k].astype("float32"), k)
    )
    out = te.compute((19, 24), lambda i, j: tirx.max(both[0, i, j], 0.0) * both[1, i, j])
    mod = tir.scheduled(te.create_prim_func([a, b, out]), tvm_fp8.target(arch))
    assert kernels(mod) == 1
    x, w = integers((19, 80), "bfloat16"), integers((2, 24, 80), "bfloat16")
    gate, up = product(x, w)
    assert_equal(simulated(mod, arch, [x, w], (19, 24), "float32"), gate.clip(min=0) * up)


@pytest.mark.parametrize("computed", [False, True])
def test_a_quantizer_alone(computed):
    """Its limit is an argument, or is computed by a stage that stays outside."""
    a, b, k = te.placeholder((19, 64), E4M3), te.placeholder((256, 64), E4M3), te.reduce_axis((0, 64))
    given, within = te.placeholder((19,), "float32"), te.reduce_axis((0, 128))
    sums = te.compute(
        (19, 256), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k)
    )
    amax = te.compute((19, 2), lambda i, j: te.max(tirx.max(sums[i, j * 128 + within], 0.0), within))
    limit = te.compute((19,), lambda i: given[18 - i]) if computed else given
    out = te.compute((19, 256), lambda i, j: sums[i, j] - amax[i, j // 128] * limit[i])
    sch = schedule_matmul(te.create_prim_func([a, b, given, out]), "gfx950", WarpConfig(16, 128, 64, 1, 4, 2))
    mod = tir.scheduled(sch.mod, tvm_fp8.target("gfx950"))
    if computed:
        assert kernels(mod) > 1 and "v_mfma" in tvm_fp8.assembly(mod, "gfx950")
        return
    x, w, limits = integers((19, 64)), integers((256, 64)), np.arange(19, dtype="float32")
    largest = product(x, w).reshape(19, 2, 128).max(-1).repeat(128, 1)
    got = simulated(mod, "gfx950", [x, w, limits], (19, 256), "float32")
    assert kernels(mod) == 1
    assert_equal(got, product(x, w) - largest * limits[:, None])


def test_the_heuristic_fuses_a_large_layer_without_spills(tmp_path):
    mod = tir.scheduled(swiglu(28672, 4096, BLOCKS, expected_rows=16), tvm_fp8.target("sm_89"))
    assert kernels(mod) == 1 and "QMMA" in sass(mod, "sm_89", tmp_path)


def test_a_tile_of_another_width_leaves_the_quantizer_a_kernel_of_its_own():
    sch = schedule_matmul(swiglu(512, 256, BLOCKS), "sm_89", WarpConfig(16, 64, 128, 1, 2, 2))
    assert kernels(tir.scheduled(sch.mod, tvm_fp8.target("sm_89"))) > 1
