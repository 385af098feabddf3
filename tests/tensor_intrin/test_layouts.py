"""The fragment layouts against the vendors' own, and the simulator's power to notice a wrong one."""

import dataclasses

import numpy as np
import pytest
import tvm
from tvm import s_tir

import tvm_fp8
from tests.support import amd_stand_ins
from tests.support.gemm_oracle import product
from tests.support.warp_kernels import extremes, first_architecture, matmul, simulated
from tvm_fp8 import ir
from tvm_fp8.codegen.warp import nvidia, ring
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import warp_family
from tvm_fp8.schedule.warp import WarpConfig
from tvm_fp8.tensor_intrin import synchronous, warp
from tvm_fp8.tensor_intrin.layout import FragmentLayout


@pytest.mark.parametrize("row", warp.RDNA4_WMMA + warp.CDNA_MFMA, ids=lambda row: row.name)
def test_amd_layouts_equal_amds_tables(row):
    tables = amd_stand_ins.table(row.family, "{}x{}x{}".format(*row.shape), ir.itemsize(row.a.dtype))
    for name, operand in zip("ABD", (row.a, row.b, row.d), strict=True):
        down, across, lane, byte = tables[name]
        assert len(lane) == operand.layout.threads * operand.layout.values
        ours = operand.layout.coordinate(lane, byte // ir.itemsize(operand.dtype))
        np.testing.assert_array_equal(ours, (across, down) if name == "B" else (down, across))


def is_right(row):
    arch, shape = first_architecture(row), (40, 64)
    sch = s_tir.Schedule(func := matmul(*shape, 144, row.a.dtype, row.b.dtype))
    warp_family.apply(sch, recognize(func), WarpConfig(32, 32, 32, 2, 2, 2), tvm_fp8.target(arch))
    assert row.name in sch.mod.script()
    a, b = (extremes((rows, 144), x.dtype) for rows, x in zip(shape, (row.a, row.b), strict=True))
    return np.array_equal(simulated(sch.mod, arch, [a, b], shape, "float32"), product(a, b))


def with_threads_reordered(operand):
    """As valid a layout, but not the hardware's."""
    layout = FragmentLayout(operand.layout.thread_digits[::-1], operand.layout.value_digits)
    return dataclasses.replace(operand, layout=layout)


@pytest.mark.parametrize("operand", "abd")
@pytest.mark.parametrize("row", [warp.RDNA4_WMMA[0], warp.CDNA_MFMA[0]], ids=lambda row: row.name)
def test_a_planted_layout_error_is_noticed(row, operand, monkeypatch):
    assert operand != "a" or is_right(row)
    wrong = dataclasses.replace(row, **{operand: with_threads_reordered(getattr(row, operand))})
    monkeypatch.setitem(synchronous._ROWS, row.name, wrong)
    assert not is_right(row)


@pytest.mark.parametrize(("module", "name"), [(ring, "barrier"), (nvidia, "wait_for_copies")])
def test_a_dropped_synchronisation_is_noticed(module, name, monkeypatch):
    monkeypatch.setattr(module, name, lambda *_: tvm.tirx.Evaluate(0))
    assert not is_right(warp.MMA_FP8[0])
