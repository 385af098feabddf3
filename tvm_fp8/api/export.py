"""`export`: a shared library that needs only TVM's runtime."""

import os
import struct
import tempfile
from pathlib import Path

import tvm
from tvm.support import cc
from tvm.target import Target

from .. import tir
from ..codegen.cuda import nvrtc
from ..errors import Error
from ..hardware import targets
from .compile import compile

_BLOB = "__tvm_ffi__library_bin"  # where TVM's loader looks for a library's imported modules
_LENGTH = struct.Struct("<Q")


def export(mod: tir.Module, path: str | os.PathLike[str], target: str | Target | None = None) -> None:
    """Builds as `compile` does, and writes a library for `tvm.runtime.load_module`. Needs no GPU.

    The library holds machine code, so loading it takes no compiler, and not this package.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"`path` is a {type(path).__name__}: name a .so file")
    path, chosen = Path(path), targets.target(target)
    if chosen.kind.name == "rocm":
        raise Error("this TVM has no runtime for AMD GPUs: use `tvm_fp8.save_code_object`")
    if path.suffix != ".so" or os.path.isdir(path) or not os.access(path.parent, os.W_OK):
        raise Error(f"cannot write {path}: name a .so file in a folder that exists and is writable")
    if cc.get_cc() is None:
        raise Error("linking a library needs a C++ compiler: install g++ or clang++, or set CXX")
    executable = compile(mod, chosen)

    def pack(module: tvm.runtime.Module, _system: bool, _prefix: str, folder: str) -> str:
        return _as_assembly(_with_machine_code(module, chosen), Path(folder))

    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # a process may have the old one mapped
            executable.mod.export_library(str(Path(scratch, path.name)), fpack_imports=pack)
            Path(scratch, path.name).replace(path)
    except (OSError, RuntimeError, ValueError) as error:
        raise Error(f"cannot link {path}; check the folder and the C++ compiler: {error}") from None


def _with_machine_code(module: tvm.runtime.Module, target: Target) -> bytes:
    """The imported modules as TVM serialises them. Where there is no GPU, its CUDA modules hold only source.

    Such a module is its kind and then its bytes: a format, a table of functions, and the code.
    """
    blob = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()[_LENGTH.size :]
    kind = _sized(b"cuda")
    for device in module._collect_from_import_tree(lambda x: x.kind == "cuda"):
        source = str(device.inspect_source("cuda"))
        code = _sized(source.encode())
        if (end := blob.find(code)) < 0:
            continue
        table = blob.rindex(kind, 0, end) + len(kind)  # the format of source is "cuda" too
        start = table - len(kind) - _LENGTH.size
        cubin = nvrtc.compile_source(source, targets.architecture(target).name).cubin
        compiled = _sized(b"cubin") + blob[table:end] + _sized(cubin)
        if blob[start - len(kind) : end + len(code)] != kind + _sized(kind + blob[table:end] + code):
            raise Error(
                f"TVM {tvm.__version__} lays out CUDA modules in an unknown way: install the pinned TVM"
            )
        blob = blob[:start] + _sized(compiled) + blob[end + len(code) :]
    return _sized(blob)


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _as_assembly(blob: bytes, folder: Path) -> str:
    """A C array would take the compiler minutes when the module holds weights."""
    data, source = folder / "imports.bin", folder / "imports.s"
    data.write_bytes(blob)
    lines = [".section .rodata", f".globl {_BLOB}", ".balign 64", f"{_BLOB}:", f'.incbin "{data}"']
    source.write_text("\n".join([*lines, '.section .note.GNU-stack,"",%progbits', ""]))
    return str(source)
