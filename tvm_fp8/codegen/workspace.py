"""Gives the temporaries of a CUDA function memory that is safe across streams and in graphs."""

from typing import Any

import tvm
from tvm import tirx
from tvm_ffi import DLDeviceType

from .. import ir

_ALLOCATE, _FREE = "tirx.TVMBackendAllocWorkspace", "tirx.TVMBackendFreeWorkspace"
_NO_MEMORY = "the GPU has no memory for a kernel's temporaries: free some, or use smaller arrays"
_RELAXED, _RELEASE_THRESHOLD = 2, 4  # the driver's CU_STREAM_CAPTURE_MODE_ and CU_MEMPOOL_ATTR_


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.AllocateInStreamOrder")
def allocate_in_stream_order(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """TVM's pool hands a temporary out again while kernels still use it. Runs after LowerTVMBuiltin.

        T.decl_buffer(..., data=T.TVMBackendAllocWorkspace(2, dev_id, ...))
        if T.TVMBackendFreeWorkspace(2, dev_id, ...) != 0:
    ->
        T.decl_buffer(..., data=T.call_extern(..."fp8_allocate", dev_id, ...))
        if T.call_extern("int32", "fp8_free", dev_id, ...) != 0:
    """

    def is_on_gpu(call: Any) -> bool:
        return ir.op_name(call) in (_ALLOCATE, _FREE) and ir.static(call.args[0]) == DLDeviceType.kDLCUDA

    def replace(call: Any) -> ir.Expr:
        if not is_on_gpu(call):
            return call
        _, device, operand, *_ = call.args
        if ir.op_name(call) == _FREE:
            return tirx.call_extern(call.ty, "fp8_free", device, operand)
        return tirx.call_extern(call.ty, "fp8_allocate", device, tirx.max(operand, ir.like(operand, 1)))

    if func.attrs["target"].kind.name != "llvm" or not ir.find(func.body, ir.Call, is_on_gpu):
        return func
    body = ir.rewrite(func.body, ir.Call, replace)
    return func.with_body(tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_HELPERS), body))


def _string(name: str, text: str) -> str:
    return f'@{name} = private constant [{len(text) + 1} x i8] c"{text}\\00"'


def _driver_function(name: str, *types: str) -> str:
    """Found on its first call: libraries are built with no driver, and TVM keeps its symbols private."""
    arguments = ", ".join(f"{kind} %x{at}" for at, kind in enumerate(types))
    return f"""{_string(f"{name}.name", name)}
@{name}.address = internal global ptr null
define i32 @fp8.{name}({arguments}) {{
start:
  %known = load atomic ptr, ptr @{name}.address monotonic, align 8
  %first = icmp eq ptr %known, null
  br i1 %first, label %find, label %call
find:
  %driver = call ptr @dlopen(ptr @driver, i32 1)
  %found = call ptr @dlsym(ptr %driver, ptr @{name}.name)
  store atomic ptr %found, ptr @{name}.address monotonic, align 8
  br label %call
call:
  %function = phi ptr [%known, %start], [%found, %find]
  %status = call i32 %function({arguments})
  ret i32 %status
}}"""


# They are linked into the host code, so that an exported library needs nothing of this package.
# A pool whose release threshold is zero, the default, gives its memory back at every synchronisation.
# The capture mode is relaxed meanwhile, lest these calls spoil a capture on another stream.
_HELPERS = f"""
declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)
declare ptr @TVMFFIEnvGetStream(i32, i32)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)
{_string("driver", "libcuda.so.1")}
{_string("error.kind", "tvm_fp8.Error")}
{_string("error.message", _NO_MEMORY)}
{_driver_function("cuThreadExchangeStreamCaptureMode", "ptr")}
{_driver_function("cuDeviceGetMemPool", "ptr", "i32")}
{_driver_function("cuMemPoolGetAttribute", "ptr", "i32", "ptr")}
{_driver_function("cuMemPoolSetAttribute", "ptr", "i32", "ptr")}
{_driver_function("cuMemAllocAsync", "ptr", "i64", "ptr")}
{_driver_function("cuMemFreeAsync", "ptr", "ptr")}

define ptr @fp8_allocate(i32 %device, i64 %size) {{
  %mode = alloca i32
  %result = alloca ptr
  %threshold = alloca i64
  store i32 {_RELAXED}, ptr %mode
  store ptr null, ptr %result
  store i64 -1, ptr %threshold
  call i32 @fp8.cuThreadExchangeStreamCaptureMode(ptr %mode)
  call i32 @fp8.cuDeviceGetMemPool(ptr %result, i32 %device)
  %pool = load ptr, ptr %result
  call i32 @fp8.cuMemPoolGetAttribute(ptr %pool, i32 {_RELEASE_THRESHOLD}, ptr %threshold)
  %kept = load i64, ptr %threshold
  %unset = icmp eq i64 %kept, 0
  br i1 %unset, label %keep, label %allocate
keep:
  store i64 -1, ptr %threshold
  call i32 @fp8.cuMemPoolSetAttribute(ptr %pool, i32 {_RELEASE_THRESHOLD}, ptr %threshold)
  br label %allocate
allocate:
  %stream = call ptr @TVMFFIEnvGetStream(i32 {DLDeviceType.kDLCUDA:d}, i32 %device)
  %status = call i32 @fp8.cuMemAllocAsync(ptr %result, i64 %size, ptr %stream)
  call i32 @fp8.cuThreadExchangeStreamCaptureMode(ptr %mode)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %done
fail:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @error.kind, ptr @error.message)
  ret ptr null
done:
  %memory = load ptr, ptr %result
  ret ptr %memory
}}

define i32 @fp8_free(i32 %device, ptr %memory) {{
  %mode = alloca i32
  store i32 {_RELAXED}, ptr %mode
  call i32 @fp8.cuThreadExchangeStreamCaptureMode(ptr %mode)
  %stream = call ptr @TVMFFIEnvGetStream(i32 {DLDeviceType.kDLCUDA:d}, i32 %device)
  call i32 @fp8.cuMemFreeAsync(ptr %memory, ptr %stream)
  call i32 @fp8.cuThreadExchangeStreamCaptureMode(ptr %mode)
  ret i32 0
}}
"""
