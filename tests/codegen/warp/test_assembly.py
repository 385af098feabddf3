"""What the vendors' assemblers make of the kernels."""

import json
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import tvm
from tvm import s_tir

import tvm_fp8
from tests.support.gemm_oracle import E4M3
from tests.support.warp_kernels import by_hand, first_architecture, matmul, sass
from tvm_fp8 import tir
from tvm_fp8.codegen.rocm.toolchain import find_linker
from tvm_fp8.hardware.targets import ARCHITECTURES, Feature
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import warp_family
from tvm_fp8.schedule.warp import WarpConfig
from tvm_fp8.tensor_intrin import support, warp

needs_linker = pytest.mark.skipif(find_linker() is None, reason="needs ld.lld 19 or later")


def together(rows):
    """One module with a tile of each, since NVRTC's start costs more than a tile."""
    functions = {row.name: by_hand(row.name)[0]["main"].with_attr("global_symbol", row.name) for row in rows}
    return tvm.IRModule(functions)


def opcode(row):
    shape = "{}{}{}".format(*row.shape)
    if row in warp.MMA_HALVES + warp.MMA_WIDENING:
        return f"HMMA.{shape}.F32" + ".BF16" * (row.a.register_dtype == "bfloat16")
    types = f"{row.a.short_name}.{row.b.short_name}".upper()
    return (
        f"QMMA.{shape}.F32.{types}"
        if row in warp.MMA_FP8
        else f"IMMA.{shape}.{types}" + ".SAT" * bool(row.modifier)
    )


@pytest.mark.parametrize(
    ("arch", "rows"),
    [
        ("sm_80", warp.MMA_INT8 + warp.MMA_HALVES + warp.MMA_WIDENING),
        ("sm_89", warp.MMA_FP8),
        ("sm_120", warp.MMA_FP8),
    ],
    ids=["sm_80", "sm_89", "sm_120"],
)
def test_each_nvidia_row_becomes_its_instruction(arch, rows, tmp_path):
    parts = re.split(r"^\.text\.(\w+)_kernel:", sass(together(rows), arch, tmp_path), flags=re.MULTILINE)
    found = {
        name: re.findall(r"\b[HIQ]MMA\S+", code) for name, code in zip(parts[1::2], parts[2::2], strict=True)
    }
    assert found == {row.name: [opcode(row)] for row in rows}


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [name for name, x in ARCHITECTURES.items() if x.has(Feature.MMA_SYNC)])
def test_each_nvidia_architecture_assembles_all_its_rows(arch):
    rows = [row for row in warp.UNSCALED_ROWS if ARCHITECTURES[arch].has(row.needs)]
    assert tvm_fp8.assembly(together(rows), arch).count("mma.sync.aligned") == len(rows)


@pytest.mark.parametrize(
    ("arch", "dtypes", "rows", "expected"),
    [
        ("sm_80", (E4M3, E4M3), 512, "HMMA.16816.F32"),
        ("sm_86", ("uint8", "int8"), 4096, "IMMA.16832.U8.S8"),
        ("sm_89", (E4M3, E4M3), 4096, "QMMA.16832.F32.E4M3.E4M3"),
        ("sm_120", (E4M3, E4M3), 64, "QMMA.16832.F32.E4M3.E4M3"),
        ("sm_80", ("bfloat16", "bfloat16"), 4096, "HMMA.16816.F32.BF16"),
        ("sm_89", ("bfloat16", E4M3), 16, "HMMA.16816.F32.BF16"),
    ],
)
def test_the_target_picks_the_instruction(arch, dtypes, rows, expected, tmp_path):
    func = gemm_func(GemmSpec(2048, 2048, *dtypes, scale_b="row", expected_rows=rows))
    text = sass(tir.scheduled(func, tvm_fp8.target(arch)), arch, tmp_path)
    assert set(re.findall(r"\b[HIQ]MMA\S+", text)) == {expected}
    assert set(re.findall(r"\b(LDGSTS|LDSM|STS)\b", text)) == {"LDGSTS", "LDSM"}


@pytest.mark.parametrize("grouping", ["batched", "contiguous"])
def test_ragged_groups_with_block_scales_are_still_copied_in_whole_pieces(grouping):
    spec = GemmSpec(
        200, 1168, scale_a="1x128", scale_b="128x128", grouping=grouping, groups=3, expected_rows=16
    )
    text = tvm_fp8.assembly(gemm_func(spec), "sm_89")
    fills = re.findall(r"st\.shared|cp\.async\.c[ag]\S* \[.*?\], \[.*?\], (\d+)", text)
    assert set(fills) == {"16"}


def check_amd(text, row):
    kinds = [{"e4m3": "fp8", "e5m2": "bf8"}.get(operand.short_name[:4]) for operand in (row.a, row.b)]
    types = "_".join(kinds) if all(kinds) else row.a.short_name
    expected = "v_{}_f32_{}x{}x{}_?{}(_1k)?".format(row.family, *row.shape, types)  # gfx90a spells it apart
    (found,) = set(re.findall(r"v_(?:wmma|mfma)\w+", text))
    assert re.fullmatch(expected, found)
    assert set(re.findall(r"\.private_segment_fixed_size: (\d+)", text)) == {"0"}
    assert set(re.findall(r"\.wavefront_size: (\d+)", text)) == {str(row.d.layout.threads)}
    assert re.search(r"\bds_(load|read)", text) and "flat_" not in text.replace("max_flat_", "").replace(
        "_flat_", ""
    )


@needs_linker
@pytest.mark.parametrize("row", warp.RDNA4_WMMA + warp.CDNA_MFMA, ids=lambda row: row.name)
def test_each_amd_row_assembles_and_links(row):
    target, func = tvm_fp8.target(first_architecture(row)), matmul(70, 64, 96, row.a.dtype, row.b.dtype)
    sch, found = s_tir.Schedule(func), recognize(func)
    config = WarpConfig(64, 64, 32, 2, 2, 2, warp_family.instructions(found, target).index(row))
    warp_family.apply(sch, found, config, target)
    (kernels,) = tvm_fp8.compile(sch.mod, target).mod.imports
    check_amd(kernels.inspect_source("asm"), row)


@pytest.mark.parametrize("scales", [("row", "row"), ("1x128", "128x128")])
@pytest.mark.parametrize(
    ("arch", "row"),
    [
        ("gfx1201", warp.RDNA4_WMMA[0]),
        ("gfx942", warp.CDNA_MFMA[0]),
        ("gfx950", warp.CDNA_MFMA[8]),
        ("gfx90a", warp.CDNA_MFMA[17]),
        ("gfx1200", warp.RDNA4_WMMA[5]),
    ],
)
def test_full_size_amd_kernels_use_no_scratch(arch, row, scales):
    spec = GemmSpec(4096, 4096, row.a.dtype, row.b.dtype, scale_a=scales[0], scale_b=scales[1])
    text = tvm_fp8.assembly(gemm_func(spec), arch)
    check_amd(text, row)
    # A wave's writes to shared memory are waited for before the barrier that publishes them.
    steps = re.findall(r"ds_(?:store|write)|s_wait\w*_dscnt 0x0|lgkmcnt\(0\)|s_barrier", text)
    assert not any(a.startswith("ds_") and b == "s_barrier" for a, b in pairwise(steps))


def test_a_trace_replays_in_a_fresh_process():
    func, target = gemm_func(GemmSpec(64, 64, "int8", "uint8", "int32")), tvm_fp8.target("sm_80")
    sch = s_tir.Schedule(func)
    warp_family.apply(sch, recognize(func), WarpConfig(32, 32, 64, 2, 2), target)
    script = """
import json, sys, tvm
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.tensor_intrin import register_trace
trace, sch = json.load(sys.stdin), tvm.s_tir.Schedule(gemm_func(GemmSpec(64, 64, "int8", "uint8", "int32")))
register_trace(trace)
tvm.s_tir.schedule.Trace.apply_json_to_schedule(trace, sch)
print(sch.mod.script(), end="")
"""
    trace = json.dumps(sch.trace.as_json(), default=int)
    replay = subprocess.run(
        [sys.executable, "-c", script], input=trace, capture_output=True, text=True, check=True
    )
    assert replay.stdout == sch.mod.script()


@needs_linker
def test_a_saved_code_object_agrees_with_its_launch_parameters(tmp_path):
    """K is odd, so two more kernels repack the operands into a workspace."""
    func, path = gemm_func(GemmSpec(40, 139, scale_b="row", expected_rows=16)), tmp_path / "gemm.hsaco"
    description = tvm_fp8.save_code_object(func, "gfx1200", path)
    assert json.loads(Path(f"{path}.json").read_text()) == description
    binary, main = path.read_bytes(), description["functions"]["main"]
    assert binary[:4] == b"\x7fELF" and binary[16:20] == bytes([3, 0, 224, 0])  # a shared object, for AMDGPU
    assert len(main["launches"]) == 3 and main["buffers"]["out"]["shape"] == ["m", 40]

    text = tvm_fp8.assembly(func, "gfx1200")
    for launch in main["launches"]:
        assert f"{launch['kernel']}.kd".encode() in binary
        notes = next(x for x in text.split("- .args:")[1:] if re.search(rf"\.name: +{launch['kernel']}\n", x))
        kinds = ["global_buffer" if x["type"] == "pointer" else "by_value" for x in launch["arguments"]]
        assert re.findall(r"value_kind: +(global_buffer|by_value)", notes) == kinds
        pointers = {x["value"] for x in launch["arguments"] if x["type"] == "pointer"}
        assert pointers <= {*main["buffers"], *main["workspace_bytes"]}
    config = warp_family.heuristic(recognize(func), tvm_fp8.target("gfx1200"))
    grid, block = ([eval(str(x), {"m": 33}) for x in main["launches"][-1][key]] for key in ("grid", "block"))
    assert grid[0] * grid[1] == -(-33 // config.rows) * -(-40 // config.columns)
    assert block == [32, config.warps_across, config.warps_down]
    assert all(eval(str(size), {"m": 33}) >= 33 * 139 for size in main["workspace_bytes"].values())


@needs_linker
@pytest.mark.parametrize(
    ("arch", "name", "reason"),
    [("sm_89", "x", "AMD's"), ("gfx1201", "no/x", "cannot write"), ("gfx1201", "\0", "cannot write")],
)
def test_code_objects_that_cannot_be_saved(arch, name, reason, tmp_path):
    with pytest.raises(tvm_fp8.Error, match=reason):
        tvm_fp8.save_code_object(matmul(16, 16, 16, E4M3, E4M3), arch, tmp_path / name)


def test_the_support_page_is_up_to_date():
    page = (Path(__file__).parents[3] / "docs/support.md").read_text(encoding="utf-8")
    assert page == support.page(), "run: python -m tvm_fp8.tensor_intrin.support > docs/support.md"
    assert "no evidence" not in page
