"""Finds CUDA in NVIDIA's wheels, and loads TVM's CUDA runtime with it."""

import contextlib
import ctypes
import functools
import importlib.util
from pathlib import Path

import tvm
from tvm_ffi.libinfo import load_lib_ctypes


def wheel_runtime() -> Path | None:
    """The wheels' libcudart. cuda.pathfinder would give CUDA 12's, once a torch has loaded that."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    return next(filter(Path.exists, (Path(root, "cu13/lib/libcudart.so.13") for root in roots or ())), None)


@functools.cache
def load() -> bool:
    """Whether TVM can launch CUDA kernels in this process.

    TVM's CUDA library needs libcudart, does not look for it in the wheels, and fails to load in silence.
    """
    if not _loaded() and (cudart := wheel_runtime()):
        with contextlib.suppress(OSError, RuntimeError):  # no driver
            ctypes.CDLL("libcuda.so.1")
            ctypes.CDLL(str(cudart))
            folder = Path(tvm.__file__).parent / "lib"
            load_lib_ctypes("tvm", "tvm_runtime_cuda", "RTLD_LOCAL", extra_lib_paths=[folder])
    return _loaded()


def device(index: int) -> tvm.runtime.Device | None:
    """That CUDA device, if it is there and usable."""
    return tvm.cuda(index) if load() and tvm.cuda(index).exist else None


def _loaded() -> bool:
    return tvm.get_global_func("ffi.Module.create.cuda", allow_missing=True) is not None
