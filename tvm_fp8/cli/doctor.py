"""`tvm-fp8 doctor`: what is installed, what is missing, and the cure."""

import argparse
import ctypes
import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Callable

import tvm
import tvm_ffi

from ..api.compile import compile
from ..codegen.cuda import nvrtc
from ..codegen.rocm import toolchain
from ..errors import Error
from ..hardware import cuda_runtime, targets
from ..kernels import copies
from ..runtime import cache, workers

_OLDEST_DRIVER = 13000  # CUDA 13.0, as cuDriverGetVersion counts
_OPTIONAL = {
    "torch": "torch tensors, and the benchmark's peers: pip install 'tvm-fp8[torch]'",
    "deep_gemm": "a peer in the benchmark: build DeepGEMM from its source",
    "xgboost": "tuning: pip install 'tvm-fp8[tune]'",
    "matplotlib": "charts: pip install 'tvm-fp8[tune]'",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    """Fails only if nothing can run: all but TVM and the CPU is optional."""
    print(f"{'Python':<12}ok       {platform.python_version()} on {platform.system()} {platform.machine()}")
    required = [_report("TVM", _tvm), _report("CPU", _cpu)]
    for name, check in (("NVRTC", _nvrtc), ("GPU", _gpu), ("lld", _linker), ("cache", _cache)):
        _report(name, check)
    for module, use in _OPTIONAL.items():
        _report(module, lambda module=module, use=use: _optional(module, use))  # type: ignore[misc]
    return int(not all(required))


def machine() -> str:
    """Where `gemm` would run, in a few words."""
    return _gpu() if cuda_runtime.device(0) else _cpu_name()


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"{name:<12}ok       {check()}")
        return True
    except Error as error:
        print(f"{name:<12}missing  {error}")
    except Exception as error:  # a damaged installation must not hide the rest of the report
        print(f"{name:<12}broken   {error!r}")
    return False


def _tvm() -> str:
    targets.target("llvm")  # checks the pin
    return f"apache-tvm {tvm.__version__}, apache-tvm-ffi {tvm_ffi.__version__}"


def _cpu_name() -> str:
    return f"{targets.target('llvm').attrs['mcpu']} CPU, {workers.cores()} cores"


def _cpu() -> str:
    compile(copies.number_func(on_gpu=False), "llvm")
    return f"{_cpu_name()}, LLVM {tvm.target.codegen.llvm_version_major()}"


def _nvrtc() -> str:
    compile(copies.number_func(on_gpu=True), "sm_90a")
    return "{}.{}: compiles CUDA, with or without a GPU".format(*nvrtc.version())


def _gpu() -> str:
    if device := cuda_runtime.device(0):
        row = targets.architecture(targets.local_gpu())
        return f"{device.device_name}, {row.name}, {device.multi_processor_count} multiprocessors"
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        raise Error("there is no NVIDIA driver: kernels run on the CPU") from None
    if version.value < _OLDEST_DRIVER:
        raise Error(
            f"the driver is for CUDA {version.value // 1000}: install release 580 or later, for CUDA 13"
        )
    if not cuda_runtime.load():
        raise Error("TVM cannot load the CUDA 13 runtime: install this package with its `cuda` extra")
    raise Error("the driver shows no device: check nvidia-smi and CUDA_VISIBLE_DEVICES")


def _linker() -> str:
    if linker := toolchain.find_linker():
        return linker
    raise Error("optional, to link kernels for AMD GPUs: install ROCm, or Debian's lld-22")


def _cache() -> str:
    folder = cache.folder()
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Error(f"{folder} cannot be written: set {cache.FOLDER_VARIABLE} to a writable folder")
    sizes = [entry.stat().st_size for entry in folder.glob("*.zip")]
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB"


def _optional(module: str, use: str) -> str:
    if importlib.util.find_spec(module) is None:
        raise Error(f"optional, for {use}")
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:  # installed under another name
        return "installed"
