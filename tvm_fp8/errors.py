"""The exception that this package raises on purpose."""

import tvm_ffi


@tvm_ffi.register_error("tvm_fp8.Error")  # else it leaves a TVM pass as a RuntimeError
class Error(Exception):
    """Bad input or a missing tool. The message names the cause and the cure."""
