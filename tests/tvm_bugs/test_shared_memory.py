"""The faults of TVM that codegen/warp works around."""

import pytest
import tvm
from tvm import s_tir, tirx
from tvm.script import tirx as T

import tvm_fp8
from tvm_fp8 import ir
from tvm_fp8.codegen.rocm import toolchain


def reversal(scope):
    @T.prim_func(s_tir=True)
    def main(x: T.Buffer((32,), "float32"), y: T.Buffer((32,), "float32")):
        for _ in T.thread_binding(1, thread="blockIdx.x"):
            for i in T.thread_binding(32, thread="threadIdx.x"):
                staged = T.alloc_buffer((32,), "float32", scope=scope)
                whole = T.alloc_buffer((32,), "int32", scope=scope)
                staged[i] = x[i]
                whole[i] = T.Cast("int32", x[i])
                T.tvm_storage_sync("shared")
                y[i] = staged[31 - i] + T.Cast("float32", whole[31 - i])

    return main


def stock_llvm_ir(func):
    with toolchain.callbacks(link=False):
        return tirx.build(func, tvm_fp8.target("gfx1201"), "s_tir").imports[0].inspect_source()


def test_rocm_barriers_wait_for_no_memory():
    code = stock_llvm_ir(reversal("shared"))
    assert "llvm.amdgcn.s.barrier" in code and "fence" not in code and "s.wait" not in code


def test_rocm_cannot_use_dynamic_shared_memory():
    """It either rejects the barrier, or casts the pointer to global memory's address space."""
    try:
        code = stock_llvm_ir(reversal("shared.dyn"))
    except tvm.error.InternalError as error:
        code = str(error)
    assert "Do not support sync shared.dyn" in code or "addrspacecast (ptr addrspace(3)" in code


def test_merging_takes_an_address_for_no_use():
    @T.prim_func(s_tir=True)
    def main():
        T.launch_thread("threadIdx.x", 32)
        first = T.alloc_buffer((32,), "float32", scope="shared.dyn")
        second = T.alloc_buffer((32,), "float32", scope="shared.dyn")
        T.call_extern("int32", "use", T.address_of(first[0]), T.address_of(second[0]))

    with pytest.raises(tvm.error.InternalError, match="buffer_byte_offsets"):
        s_tir.transform.MergeSharedMemoryAllocations()(tvm.IRModule({"main": main}))


def test_common_subexpressions_of_a_launch_are_bound_inside_the_kernel():
    @T.prim_func(s_tir=True)
    def main(x: T.Buffer((1,), "int32"), m: T.int32):
        T.launch_thread("blockIdx.y", 2)
        T.launch_thread("blockIdx.x", (m + 15) // 16 * 3)
        x[0] = (m + 15) // 16

    body = tirx.transform.CommonSubexprElim()(tvm.IRModule({"main": main}))["main"].body
    inner, outer = ir.find(body, tirx.AttrStmt)
    assert ir.uses(inner.value, *[bind.var for bind in ir.find(outer, tirx.Bind)])
