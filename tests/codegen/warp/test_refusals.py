"""What cannot be lowered is refused with a reason, before LLVM or ptxas sees it."""

import pytest
import tvm
from tvm import s_tir

import tvm_fp8
from tests.support.gemm_oracle import E4M3
from tests.support.warp_kernels import by_hand, matmul
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import warp_family
from tvm_fp8.schedule.warp import WarpConfig
from tvm_fp8.tensor_intrin import get_intrin_group

WGMMA, MMA = "wgmma_m64n64k32_e4m3_e4m3", "mma_m16n8k32_e4m3_e4m3"
WMMA, MFMA = "wmma_m16n16k16_e4m3_e4m3", "mfma_m16n16k32_e4m3_e4m3"


def refused(mod, target, reason):
    with pytest.raises(tvm_fp8.Error, match=reason):
        tvm_fp8.assembly(mod, target)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("mma_m16n8k64_s8_u8", {}, "shape must be one of m16n8k32, m16n8k16"),
        ("wmma_m32n32k16_e4m3_e4m3", {}, "shape must be one of m16n16k16"),
        ("wmma_m16n16k16_e4m3fnuz_e4m3fnuz", {}, "types must be one of e4m3_e4m3"),
        ("mma_m16n8k32_s8_e4m3", {}, "types must be"),
        (f"{MMA}_satfinite", {}, "modifier must be one of none, f8f6f4, mx, not satfinite"),
        (f"{WMMA}_clamp", {}, "modifier must be one of none, not clamp"),
        (f"{WMMA}_neg", {}, "modifier must be one of none, not neg"),
        ("xmma_m16n8k32_s8_s8", {}, "family must be"),
        ("mma", {}, "names look like"),
        (None, {}, "names look like"),
        (WMMA, {"out_dtype": "float16"}, "accumulates in float32"),
        (MMA, {"load_scope": "global"}, "load_scope"),
        (MMA, {"store_scope": "warp"}, "store_scope"),
    ],
)
def test_groups_that_do_not_exist(name, options, reason):
    with pytest.raises(tvm_fp8.Error, match=reason):
        get_intrin_group(name, **options)


@pytest.mark.parametrize(
    ("name", "target", "cure"),
    [
        (WGMMA, "sm_90", "sm_90a"),
        (WGMMA, "sm_100a", "sm_90a"),
        (MMA, "sm_80", "sm_89"),
        (MMA, "gfx1201", "sm_89"),
        ("mma_m16n8k32_s8_u8", "sm_75", "sm_80"),
        (WMMA, "gfx942", "gfx1200, gfx1201"),
        (WMMA, "llvm", "gfx1200"),
        (MFMA, "gfx942", "gfx950"),
        ("mfma_m16n16k32_e4m3fnuz_e4m3fnuz", "gfx950", "gfx942"),
    ],
)
def test_wrong_architecture(name, target, cure):
    refused(by_hand(name)[0], target, rf"loop \w+: {target} has no {name}: compile for {cure}")


@pytest.mark.parametrize(
    "settings", [{"thread_warp_size": 64}, {"thread_warp_size": 32, "mattr": ["+wavefrontsize64"]}]
)
def test_wrong_wave_size(settings):
    target = tvm.target.Target({"kind": "rocm", "mcpu": "gfx1201", **settings})
    refused(by_hand(WMMA)[0], target, "needs a wave size of 32")


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", E4M3), ("gfx1201", "float8_e4m3fnuz")])
def test_a_plain_matmul_of_the_wrong_flavour(arch, dtype):
    with pytest.warns(RuntimeWarning, match=f"no instruction for {dtype} by {dtype}"):
        tvm_fp8.assembly(matmul(64, 64, 64, dtype, dtype), arch)


def pad_rows(sch, copy):
    sch.storage_align(copy, 0, 0, 64, 16)


@pytest.mark.parametrize(
    ("name", "target", "fault", "reason"),
    [
        (WGMMA, "sm_90a", {"threads": 64}, r"loop \w+: .* takes 128 threads, but threadIdx.x has 64"),
        (MFMA, "gfx950", {"threads": 32}, "takes 64 threads, but threadIdx.x has 32"),
        (MFMA, "gfx950", {"warps": 8}, "512 threads, and the most is 256"),
        (MFMA, "gfx950", {"scope": "shared.dyn"}, 'must have the scope "shared"'),
        (WGMMA, "sm_90a", {"tweak": pad_rows}, "remove storage_align"),
        (WGMMA, "sm_90a", {"steps": 16}, 'use "shared.dyn"'),
        (WGMMA, "sm_90a", {"steps": 64, "scope": "shared.dyn"}, r"needs \d+ bytes of shared memory"),
        (WGMMA, "sm_90a", {"swap": {"store": None}}, r"loop ax1: .* element by element: tensorize it"),
        (MMA, "sm_89", {"swap": {"load_a": None}}, "element by element"),
    ],
)
def test_faulty_schedules(name, target, fault, reason):
    refused(by_hand(name, **fault)[0], target, reason)


def test_a_store_from_another_group():
    other = get_intrin_group("wmma_m16n16k16_e4m3_e4m3")["store"]
    refused(by_hand(MFMA, swap={"store": other})[0], "gfx950", f"gfx950 has no {WMMA}")


def test_a_load_from_another_group():
    other = get_intrin_group("mma_m16n8k16_e4m3_e4m3_widen")["load_a"]
    mod, _ = by_hand("mma_m16n8k16_e4m3_e4m3", swap={"load_a": other})
    refused(mod, "sm_89", "take all intrinsics from one group")


def edited(mod, old, new):
    script = mod.script()
    assert old in script
    return tvm.script.from_source(script.replace(old, new))


def test_a_drained_wgmma_among_asynchronous_ones():
    mod, _ = by_hand(WGMMA, scope="shared.dyn")
    call = next(line for line in mod.script().splitlines() if "T.fp8.mma_sync" in line)
    mixed = edited(mod, call, f"{call}\n{call.replace('mma_sync', 'mma_async')[:-1]}, 0)")
    refused(mixed, "sm_90a", "mixes drained and asynchronous intrinsics")


def test_a_tile_outside_every_kernel():
    mod, _ = by_hand(WGMMA)
    for tag in ("blockIdx.x", "blockIdx.y", "threadIdx.y"):
        mod = edited(mod, f'T.thread_binding(1, thread="{tag}")', "range(1)")
    refused(mod, "sm_90a", "outside every kernel: bind a loop around it to blockIdx.x")


def test_a_tile_that_depends_on_the_lane():
    mod = edited(by_hand(WGMMA, (1, 128, 1))[0], 'thread="blockIdx.x"', 'thread="threadIdx.x"')
    refused(mod, "sm_90a", "must not depend on threadIdx.x")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (WarpConfig(rows=24), "whole tiles"),
        (WarpConfig(stages=1), "two stages"),
        (WarpConfig(stages=6), "shared memory"),
        (WarpConfig(depth=256), "promoted once a stage"),
        (WarpConfig(warps_down=1, warps_across=1), "registers"),
        (WarpConfig(warps_down=0), "positive"),
        (WarpConfig(instruction=9), "no number 9"),
    ],
)
def test_configs_that_do_not_fit(config, reason):
    func = gemm_func(GemmSpec(256, 256))
    with pytest.raises(tvm_fp8.Error, match=reason):
        warp_family.apply(s_tir.Schedule(func), recognize(func), config, tvm_fp8.target("sm_89"))
