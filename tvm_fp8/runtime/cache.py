"""Compiled kernels, kept in memory and on disk.

An entry holds the host's LLVM IR and the device's binary, which TVM loads with no C compiler and no linker.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import json
import os
import platform
import time
import warnings
import zipfile
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir.meta_schedule.database import MemoryDatabase
from tvm.target import Target

from .. import ir
from ..records import folders
from . import archive
from .arrays import ALIGNMENT

FOLDER_VARIABLE = "TVM_FP8_CACHE_DIR"
_PACKAGE = Path(__file__).parent.parent
_ABANDONED_AFTER = 3600  # seconds, for the half-written file of a writer that was killed


@dataclass(frozen=True)
class Kernel:
    """The recipe of a kernel: `define(*arguments)` is its PrimFunc, scheduled or not.

    `define` is a module's own function; the arguments are hashable, picklable and told apart by `repr`.
    """

    define: Callable[..., tirx.PrimFunc]
    arguments: tuple[Hashable, ...]
    records: bool = True  # whether tuning records may choose its schedule
    rows: int | None = field(default=None, compare=False)  # of the call that wants it, for `explain`
    call: Any = field(default=None, compare=False)  # if it is attention's: what `explain` and `tune` need

    def func(self) -> tirx.PrimFunc:
        return self.define(*self.arguments).with_attr("global_symbol", archive.ENTRY_POINT)


_loaded: dict[tuple[Kernel, str], tvm_ffi.Function] = {}
_tables: dict[tuple[Kernel, str], list[tuple[int, int]]] = {}
programs: dict[Hashable, Any] = {}  # the planned calls, which hold these functions


def load(kernel: Kernel, target: Target) -> tvm_ffi.Function:
    """The kernel from memory, else from disk, else from the compiler."""
    if (kernel, str(target)) not in _loaded:
        with contextlib.suppress(OSError, zipfile.BadZipFile):
            return _loaded.setdefault((kernel, str(target)), archive.load(path(kernel, target).read_bytes()))
        return add(kernel, target, compile_entry(kernel, target))
    return _loaded[kernel, str(target)]


def holds(kernel: Kernel, target: Target) -> bool:
    return (kernel, str(target)) in _loaded or os.path.exists(path(kernel, target))


def add(kernel: Kernel, target: Target, entry: bytes) -> tvm_ffi.Function:
    """Keeps what `compile_entry` made, here or in another process."""
    _write(path(kernel, target), entry)
    return _loaded.setdefault((kernel, str(target)), archive.load(entry))


def dispatch_table(kernel: Kernel, target: Target) -> list[tuple[int, int]]:
    """The M to plan the kernel for, by its actual M: from memory, else from disk, else from the scheduler."""
    key = kernel, str(target)
    if key not in _tables:
        file = path(kernel, target).with_suffix(".json")
        try:
            _tables[key] = [(most, planned) for most, planned in json.loads(file.read_bytes())]
        except (OSError, ValueError):
            from ..records import dispatch, lookup

            with tvm.transform.PassContext(), MemoryDatabase():
                _tables[key] = (
                    dispatch.table(kernel.func(), target, lookup.sources if kernel.records else tuple) or []
                )
            _write(file, json.dumps(_tables[key]).encode())
    return _tables[key]


def forget() -> None:
    """Empties the memory cache, so that the next call looks at the disk and the tuning records again."""
    programs.clear()
    _loaded.clear()
    _tables.clear()


def folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tvm_fp8")


def path(kernel: Kernel, target: Target) -> Path:
    """Where the entry lies. Its name is a digest of all that shapes the code."""
    define = kernel.define
    identity = [
        (define.__module__, define.__qualname__, kernel.arguments, kernel.records),
        _digest(Path(inspect.getfile(define))),
        _package_digest(),  # with the arguments and the target, this settles the heuristic's schedule
        _user_records(kernel, target),
        str(target),
        (tvm.__version__, tvm_ffi.__version__, platform.system(), platform.machine()),
        _nvrtc_version() if target.kind.name == "cuda" else None,
    ]
    return folder() / f"{define.__name__}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.zip"


def _user_records(kernel: Kernel, target: Target) -> object:
    """Only those that could serve this kernel, so that tuning one shape recompiles few others."""
    k = getattr(kernel.arguments[0], "k", None) if kernel.arguments else None
    return folders.fingerprint(target, k) if isinstance(k, int) else None


def compile_entry(kernel: Kernel, target: Target) -> bytes:
    from .. import tir  # a process that finds all its kernels on disk never imports the compiler
    from ..codegen import dependent_launch
    from ..schedule.default import CACHED

    func = kernel.func().with_attr({CACHED: True, dependent_launch.WANTED: True})
    func = with_our_alignment(func) if target.kind.name == "llvm" else func
    with tvm.transform.PassContext(), MemoryDatabase():  # not the caller's, which are no part of the key
        mod = func if kernel.records else tir.scheduled_with_choices(func, target, tuple)[0]
        return archive.pack(tir.compile(mod, target).mod)


def with_our_alignment(func: tirx.PrimFunc) -> tirx.PrimFunc:
    # TVM bug: CPU code assumes, and never checks, that arguments are aligned to 64 bytes. NumPy's are not.
    relaxed = {
        old: tirx.decl_buffer(
            old.shape, old.dtype, old.name, None, old.strides, old.elem_offset, old.scope(), ALIGNMENT,
            layout=old.layout,
        )
        for old in func.params
        if tirx.buffer.is_buffer_var(old) and old.data_alignment > ALIGNMENT
    }  # fmt: skip
    return ir.rewrite(func, ir.Var, lambda var: relaxed.get(var, var))


def _write(destination: Path, entry: bytes) -> None:
    """All or nothing, so that other writers and readers need no lock."""
    part = destination.with_suffix(f".{os.urandom(8).hex()}.part")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        part.write_bytes(entry)
        part.replace(destination)
    except OSError as error:
        warnings.warn(
            f"cannot keep compiled kernels in {destination.parent} ({error.strerror}), so every process "
            f"compiles its own: set {FOLDER_VARIABLE} to a writable folder",
            RuntimeWarning,
            stacklevel=1,
        )
    with contextlib.suppress(OSError):
        part.unlink(missing_ok=True)
        for stale in destination.parent.glob(f"*-{'?' * 32}.{'?' * 16}.part"):
            if time.time() - stale.stat().st_mtime > _ABANDONED_AFTER:
                stale.unlink()


@functools.cache
def _package_digest() -> str:
    """Of our source and the shipped tuning records."""
    files = (f for f in sorted(_PACKAGE.rglob("*")) if "__pycache__" not in f.parts and f.is_file())
    return repr([(f.relative_to(_PACKAGE).as_posix(), _digest(f)) for f in files])


@functools.cache
def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


@functools.cache
def _nvrtc_version() -> object:
    try:
        return importlib.metadata.version("nvidia-cuda-nvrtc")  # far quicker than loading the library
    except importlib.metadata.PackageNotFoundError:
        from ..codegen.cuda import nvrtc

        return nvrtc.version()
