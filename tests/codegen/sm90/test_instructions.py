"""Every wgmma row: as an intrinsic, through the assembler, and on the GPU."""

import json
import re
import subprocess
import sys

import pytest
import tvm

import tvm_fp8
from tests.support.gemm_oracle import E5M2
from tests.support.tile_cases import FAST, HOPPER, check, scheduled, spec
from tvm_fp8.codegen.build import build
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.schedule import TileConfig
from tvm_fp8.tensor_intrin import wgmma

each_width = pytest.mark.parametrize("n", range(8, 257, 8))


def rows_of(n):
    return [row for row in wgmma.ROWS if row.shape.n == n]


def one_kernel_a_row(rows):
    """(the specs, a module with a function for each). One build takes far less time than several."""
    specs = [spec(n=x.shape.n, k=160, m=64, a_dtype=x.a.dtype, b_dtype=x.b.dtype, **FAST) for x in rows]
    functions = [scheduled(x, TileConfig(n=x.n, warpgroups=1, stages=2)).mod["main"] for x in specs]
    named = {f"pairing{at}": f.with_attr("global_symbol", f"pairing{at}") for at, f in enumerate(functions)}
    return specs, tvm.IRModule(named)


@each_width
def test_each_width_and_each_pairing_assembles_to_a_cubin(n):
    rows = rows_of(n) if n == 8 else [rows_of(n)[n // 8 % len(rows_of(n))]]
    binary = build(one_kernel_a_row(rows)[1], HOPPER).binary
    found = re.findall(r"wgmma\.mma_async\.sync\.aligned\.(\w+)\.\w+\.(\w+)\.(\w+)", binary.ptx)
    assert {"_".join(("wgmma", *x)) for x in found} == {row.name for row in rows}
    assert binary.cubin.startswith(b"\x7fELF") and not binary.spilled_bytes


@pytest.mark.gpu.with_args(Feature.WGMMA)
@each_width
def test_every_row_is_exact_on_the_gpu(n):
    specs, mod = one_kernel_a_row(rows_of(n))
    kernels = tvm_fp8.compile(mod)
    for at, gemm in enumerate(specs):
        check(kernels[f"pairing{at}"], gemm, 64, tvm.cuda())


@pytest.mark.parametrize("name", ["wgmma_m64n12k32_e4m3_e4m3", "wgmma_m64n64k32_e4m3_e4m3_twisted", "mma"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(tvm_fp8.Error, match="there is no intrinsic"):
        tvm_fp8.tensor_intrin.get_intrin(name)


def test_a_stored_trace_replays_in_a_fresh_process(tmp_path):
    func = gemm_func(spec(b_dtype=E5M2))
    sch = scheduled(func, TileConfig(n=40, swap=True))
    (tmp_path / "func").write_text(tvm.ir.save_json(func))
    (tmp_path / "expected").write_text(tvm.ir.save_json(sch.mod))
    (tmp_path / "trace").write_text(json.dumps(sch.trace.as_json(), default=int))
    replay = """
import json, sys, tvm, tvm_fp8
read = lambda name: open(f"{sys.argv[1]}/{name}").read()
sch = tvm.s_tir.Schedule(tvm.ir.load_json(read("func")))
tvm_fp8.tensor_intrin.register_trace(read("trace"))
tvm.s_tir.schedule.Trace.apply_json_to_schedule(json.loads(read("trace")), sch)
tvm.ir.assert_structural_equal(sch.mod, tvm.ir.load_json(read("expected")))
"""
    done = subprocess.run([sys.executable, "-c", replay, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
