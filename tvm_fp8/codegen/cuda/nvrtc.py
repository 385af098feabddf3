"""Compiles CUDA with the NVRTC of NVIDIA's wheels.

TVM's own wrapper wants a toolkit, always passes --use_fast_math, and drops the assembler's report.
"""

import functools
import os
import re
from dataclasses import dataclass
from typing import Any

from ...errors import Error

_INSTALL = "install the `cuda` extra: pip install 'tvm-fp8[cuda]'"

# NVRTC has no <cuda.h>.
_TENSOR_MAP = "struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };\n"
_PRELUDE = """#include <cuda/std/cstdint>
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
"""
# All that TVM's `half4` needs of <type_traits>.
_IS_SAME = """namespace std {
template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
}
"""


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    log: str  # ptxas's report: registers, spills and warnings

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))

    @property
    def lost_performance(self) -> list[str]:
        """ptxas's C75xx messages: it serialised wgmma, or ignored setmaxnreg."""
        return [line for line in self.log.splitlines() if re.search(r"\bC75\d\d\b", line)]


def version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


@functools.lru_cache(maxsize=16)
def compile_source(source: str, arch: str) -> Binary:
    nvrtc = _nvrtc()
    source = _without_unused_traits(source)
    source = _PRELUDE + _TENSOR_MAP * ("CUtensorMap" in source) + source
    options = [f"--gpu-architecture={arch}", "-default-device", "--device-int128", "--ptxas-options=-v"]
    options += ["--no-cache"]  # a hit in the driver's cache comes with no report from ptxas
    options += [f"-I{folder}" for folder in _include_folders()]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, None, None)

    def output(kind: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = output("ProgramLog").decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(f"NVRTC rejects the CUDA made for {arch} ({status.name}):\n{log}")
        return Binary(output("CUBIN"), output("PTX").decode().rstrip("\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _without_unused_traits(source: str) -> str:
    """TVM always includes <type_traits>, which takes longer to compile than a GEMM does."""
    lean = re.sub(r"#include <cuda/std/type_traits>\s*namespace std \{[^}]*\}", "", source, count=1)
    if re.search(r"std::(?!u?int\d+_t|is_same_v\b)", lean):
        return source
    return _IS_SAME + lean if "std::is_same_v" in lean and lean != source else lean


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise Error(f"compiling for CUDA needs NVRTC ({error}): {_INSTALL}") from error
    return nvrtc


@functools.cache
def _include_folders() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    runtime, cccl = map(find_nvidia_header_directory, ("cudart", "cccl"))
    if runtime is None or cccl is None:
        raise Error(f"compiling for CUDA needs the headers of its runtime and of CCCL: {_INSTALL}")
    return [runtime, cccl, os.path.dirname(cccl)]  # crt/ lies beside cccl/, and pathfinder has no name for it
