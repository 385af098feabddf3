"""Finds CUDA in NVIDIA's wheels, and loads TVM's CUDA runtime with it."""

import contextlib
import ctypes
import functools
import importlib.util
import os
from pathlib import Path

import tvm
from tvm_ffi.libinfo import load_lib_ctypes


def wheel_file(relative: str) -> Path | None:
    """A file of the CUDA 13 wheels, such as "include/cuda_fp8.h"."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    return next((path for root in roots or () if (path := Path(root, "cu13", relative)).exists()), None)


def toolkit_file(relative: str) -> Path | None:
    """The same file of a CUDA toolkit, if one is installed."""
    roots = filter(None, (os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    return next((path for root in roots if (path := Path(root, relative)).exists()), None)


@functools.cache
def load() -> bool:
    """Whether TVM can launch CUDA kernels in this process.

    TVM's CUDA library needs libcudart, does not look for it in the wheels, and fails to load in silence.
    """
    if not _loaded() and (cudart := wheel_file("lib/libcudart.so.13")):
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
