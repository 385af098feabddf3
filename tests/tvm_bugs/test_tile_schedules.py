"""Bugs of TVM that the tile schedule and its lowering work around. When one fails, its workaround can go."""

import pytest
import tvm
from tvm import s_tir, te, tirx
from tvm.script import tirx as T

import tvm_fp8
from tvm_fp8.ir import find


def test_reverse_compute_at_cannot_place_a_reader_of_a_constant_range():
    x = te.placeholder((2, 64), "float32", "x")
    halves = te.compute((2, 64), lambda part, i: x[part, i] + 1, "halves")
    sch = s_tir.Schedule(
        te.create_prim_func([x, te.compute((64,), lambda i: halves[0, i] * halves[1, i], "gate")])
    )
    part, i = sch.get_loops(sch.get_sblock("halves"))
    sch.reorder(i, part)
    with pytest.raises(ValueError, match="pattern match failed"):
        sch.reverse_compute_at(sch.get_sblock("gate"), i)


def test_reverse_compute_at_adds_a_clause_that_always_holds():
    m = te.var("m", "int64")
    x = te.placeholder((m,), "float32", "x")
    padded = te.compute(((m + 15) // 16 * 16,), lambda i: tirx.if_then_else(i < m, x[i], 0.0), "padded")
    sch = s_tir.Schedule(te.create_prim_func([x, te.compute((m,), lambda i: padded[i] + 1, "out")]))
    tiles, _ = sch.split(*sch.get_loops(sch.get_sblock("padded")), [None, 16])
    sch.reverse_compute_at(sch.get_sblock("out"), tiles, preserve_unit_loops=True)
    assert find(sch.mod["main"].body, tirx.Or)


def test_noop_barrier_cannot_pin_a_register_of_an_array():
    @T.prim_func(s_tir=True)
    def pin(x: T.Buffer((1,), "float32")):
        for _ in T.thread_binding(1, "threadIdx.x"):
            T.cuda.wgmma.noop_barrier(x[0])

    with pytest.raises(AttributeError, match="dtype"):
        tvm.compile(pin, tvm_fp8.target("sm_90a"))
