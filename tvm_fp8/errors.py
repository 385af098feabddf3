"""The exception that this package raises on purpose."""

import tvm_ffi


@tvm_ffi.register_error("tvm_fp8.Error")  # else it leaves a TVM pass as a RuntimeError
class Error(Exception):
    """Bad input or a missing tool. The message names the cause and the cure."""


def summary(error: BaseException) -> str:
    """One line. TVM puts the whole function before what it has to say."""
    text = str(error).rpartition("Error message:")[2]
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    return " ".join(lines) if isinstance(error, Error) else f"{type(error).__name__}: {lines[0]}"
