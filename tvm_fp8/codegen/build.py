"""Lowers a scheduled module and has the device compiler check it."""

from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm.target import Target

from ..errors import Error
from ..hardware.targets import architecture
from . import overrides
from .cuda import nvrtc
from .rocm import toolchain


@dataclass(frozen=True)
class Build:
    module: tvm.runtime.Module
    binary: nvrtc.Binary | None = None  # on CUDA

    @property
    def source(self) -> str:
        """CUDA C++ or LLVM IR."""
        return str((self.module.imports or [self.module])[0].inspect_source())


def build(mod: tvm.IRModule, target: Target) -> Build:
    return _BUILDERS[architecture(target).kind](mod, target)


def assembly(mod: tvm.IRModule, target: Target) -> str:
    if architecture(target).kind == "rocm":
        kernels = _build_rocm(mod, target, link=False).module.imports
        return "\n".join(str(kernel.inspect_source("asm")) for kernel in kernels)
    built = build(mod, target)
    return built.binary.ptx if built.binary else str(built.module.inspect_source("asm"))


def _lower(mod: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    with target:
        return tvm.tirx.build(mod, target, "fp8")


def _build_cpu(mod: tvm.IRModule, target: Target) -> Build:
    return Build(_lower(mod, target))


def _build_cuda(mod: tvm.IRModule, target: Target) -> Build:
    arch = architecture(target).name
    with overrides.callback("tvm_callback_cuda_compile", lambda code: nvrtc.compile_source(code, arch).cubin):
        module = _lower(mod, target)
    if not module.imports:
        return Build(module)
    # With no GPU, TVM keeps the source and never calls the compiler.
    binary = nvrtc.compile_source(str(module.imports[0].inspect_source("cuda")), arch)
    if binary.lost_performance:
        raise Error(
            "ptxas could not keep the tensor cores busy; use a smaller tile or a lighter epilogue:\n"
            + "\n".join(binary.lost_performance)
        )
    return Build(module, binary)


def _build_rocm(mod: tvm.IRModule, target: Target, link: bool = True) -> Build:
    with toolchain.callbacks(link):
        return Build(_lower(mod, target))


_BUILDERS: dict[str, Callable[[tvm.IRModule, Target], Build]] = {
    "llvm": _build_cpu,
    "cuda": _build_cuda,
    "rocm": _build_rocm,
}
