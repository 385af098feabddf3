"""Attention's kernel through the assembler, and the rules that a kernel like it must keep."""

from dataclasses import replace

import pytest
from tvm import tirx

import tvm_fp8
from tests.support import machine_code
from tests.support.tile_cases import HOPPER
from tvm_fp8 import tir
from tvm_fp8.codegen.build import build
from tvm_fp8.kernels.attention import kernel
from tvm_fp8.kernels.attention.addressing import traced
from tvm_fp8.kernels.attention.spec import AttentionSpec, Tiling
from tvm_fp8.schedule.attention import tiling


def spec(d=128, rows=4096, target=HOPPER, **fields):
    return AttentionSpec(
        32, 8, d, 0.1, Tiling(*tiling(d, rows, "token_scales" in fields, "score" in fields, target)), **fields
    )


PAGED = {"page_size": 16, "token_scales": True, "causal": True}
SPECS = {
    "prefill": spec(causal=True, ones=8),
    "decode": spec(rows=4, **PAGED, packed=True, lse=True, out_dtype="float32", scales=(True, False, False)),
    "narrow": spec(64, ragged=True, causal=True, window=100, softcap=30.0, sinks=True, scales=(True,) * 3),
    "alibi": spec(causal=True, ones=8, score=traced(lambda x, head, at, key: x + (key - at) * 0.5)),
    "narrow_and_long": spec(64, 16384, causal=True, window=4096, softcap=30.0, ones=8),
    "wide": spec(256, causal=True),
    "wide_and_paged": spec(256, **PAGED, ragged=True),
}


@pytest.mark.parametrize(
    "name",
    [x if x in ("prefill", "decode") else pytest.param(x, marks=pytest.mark.exhaustive) for x in SPECS],
)
def test_it_keeps_its_mmas_asynchronous_and_spills_nothing(name, tmp_path):
    binary = build(tir.as_module(kernel.attention_func(SPECS[name])), HOPPER).binary
    code = machine_code.instructions(binary.cubin, tmp_path)
    (_, _, keys, width, _, skew, _), d = SPECS[name].tiling, SPECS[name].d
    assert sum("QGMMA" in x for x in code) == (d // 32 + d // width * keys // 32) * (1 + skew)
    assert any("STG.E" in x for x in code) == SPECS[name].lse or SPECS[name].ragged  # else all leaves by TMA
    assert machine_code.overwritten_operands(code) == []
    # The scales of tokens crowd a thread that has 256 sums, or that shares the registers with another block.
    assert binary.spilled_bytes <= {"wide_and_paged": 64, "decode": 16}.get(name, 0)


def test_an_operand_made_of_other_threads_values_is_refused(monkeypatch):
    monkeypatch.setattr(kernel, "held_key", lambda j: j)
    with pytest.raises(tvm_fp8.Error, match="a thread has only its own values of e"):
        tvm_fp8.compile(kernel.attention_func(SPECS["prefill"]), HOPPER)


def test_a_product_that_no_instruction_fits_is_refused():
    func = kernel.attention_func(replace(SPECS["prefill"], tiling=Tiling(2, 32, 128, 128, 2)))
    with pytest.raises(tvm_fp8.Error, match="no wgmma is a 32x128x128 product"):
        tvm_fp8.compile(func, HOPPER)


@pytest.mark.parametrize("target", ["sm_90a", "llvm"])
def test_a_marked_nest_that_is_no_product_is_refused(monkeypatch, target):
    monkeypatch.setattr(kernel, "f32", lambda x: tirx.Cast("float32", x) + 1)
    with pytest.raises(tvm_fp8.Error, match=r'"fp8\.mma" goes on the first of three'):
        tvm_fp8.compile(kernel.attention_func(SPECS["prefill"]), target)
