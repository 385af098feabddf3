"""Why codegen/guards.py, schedule/indices.py and ops/scaling.py go the long way."""

import pytest
import tvm
from tvm import s_tir, te, tirx
from tvm.script import tirx as T

from tvm_fp8.codegen import guards
from tvm_fp8.ir import find, static, substitute


def _two_steps(rows, columns):
    x = te.placeholder((rows, columns))
    between = te.compute(x.shape, lambda i, j: x[i, j] + 1, "between")
    return s_tir.Schedule(
        te.create_prim_func([x, te.compute(x.shape, lambda i, j: between[i, j] * 2, "out")])
    )


def test_compaction_under_a_guard_keeps_all_rows():
    m = te.var("m", "int64")
    sch = _two_steps(m, T.int64(1000))
    for name in ("between", "out"):
        i, j = sch.get_loops(name)
        (tile_row, i), (tile_column, j) = sch.split(i, [None, 128]), sch.split(j, [None, 256])
        sch.reorder(tile_row, tile_column, i, j)
        sch.split(i, [4, 32])
    sch.merge(*(sch.get_loops(name)[1] for name in ("between", "out")))
    sch.fuse(*sch.get_loops("out")[:2])
    steps = s_tir.transform
    opaque = steps.ConvertBlocksToOpaque()(steps.PlanAndUpdateBufferAllocationLocation()(sch.mod))

    def tile_rows(compact):
        (buffer,) = (x for block in find(compact(opaque)["main"], s_tir.SBlock) for x in block.alloc_buffers)
        return static(tvm.sym.Analyzer().simplify(substitute(buffer.shape[0], {m: 10000})))

    assert tile_rows(steps.CompactBufferAllocation()) == 10000
    assert tile_rows(guards.compact_buffers()) == 128


def test_flattening_gets_a_reversed_remainder_wrong():
    x = te.placeholder((4,), "int32")
    mod = tvm.IRModule({"main": te.create_prim_func([x, te.compute((4,), lambda i: x[(2 - i) % 4])])})
    mod = s_tir.transform.LowerOpaqueBlock()(s_tir.transform.ConvertBlocksToOpaque()(mod))

    def places(flatten):
        (loop,) = find(flatten(mod)["main"].body, tirx.For)
        (index,) = loop.body.value.indices
        return [int(tvm.sym.Analyzer().simplify(substitute(index, {loop.loop_var: i}))) for i in range(4)]

    assert places(tirx.transform.FlattenBuffer()) != places(guards.flatten_buffers()) == [2, 1, 0, 3]


def test_transform_layout_refuses_extents_of_two_types():
    with pytest.raises(tvm.error.InternalError, match="previous index for the same buffer access"):
        _two_steps(T.int64(4), 8).transform_layout("between", ("write", 0), lambda i, j: (j, i))


def test_llvm_is_told_that_unsigned_sums_do_not_wrap():
    x = te.placeholder((1,), "uint32")
    func = te.create_prim_func([x, te.compute((1,), lambda i: x[i] + tirx.const(12345, "uint32"))])
    assert any(
        "add nuw" in line and "12345" in line
        for line in tvm.compile(func, "llvm").mod.inspect_source("ll").splitlines()
    )
