"""What each architecture can do. No other module compares architecture names."""

import os
import re
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Flag, auto

import tvm
import tvm_ffi
from tvm.target import Target

from ..errors import Error
from . import cuda_runtime
from .stderr import without_rocm_warnings


class Feature(Flag):
    """A group of instructions that an architecture has or lacks as a whole."""

    NONE = 0
    CVT_FP8 = auto()  # converts e4m3fn and e5m2
    CVT_FNUZ = auto()  # converts the FNUZ pair
    CVT_FP6_FP4 = auto()  # converts e3m2, e2m3, e2m1 and e8m0
    MMA_SYNC = auto()  # m16n8 mma.sync on f16, bf16 and 8-bit integers; cp.async
    MMA_FP8 = auto()  # mma.sync on e4m3fn and e5m2
    MMA_F8F6F4 = auto()  # mma.sync kind::f8f6f4, and the kinds with block scales
    TMA = auto()  # tensor copies, clusters and dependent launch
    WGMMA = auto()
    TCGEN05 = auto()
    WMMA_FP8 = auto()  # RDNA4's, which takes f16 and bf16 too
    MFMA = auto()  # on f16 and bf16
    MFMA_FNUZ = auto()
    MFMA_FP8 = auto()
    MFMA_SCALE = auto()  # on FP8, FP6 and FP4, with MX scales


@dataclass(frozen=True)
class Architecture:
    """One row of the table."""

    name: str
    kind: str  # TVM's target kind
    features: Feature = Feature.NONE
    shared_memory: int = 0  # the most bytes that one block can have
    multiprocessors: int = 0  # of its best-known card; a target's `fp8-sms-N` key overrides it
    warp_size: int = 32

    def has(self, features: Feature) -> bool:
        return features in self.features


_KB = 1024
_AMPERE = Feature.MMA_SYNC
_ADA = _AMPERE | Feature.CVT_FP8 | Feature.MMA_FP8
_HOPPER = _ADA | Feature.TMA
_TCGEN05 = _HOPPER | Feature.CVT_FP6_FP4 | Feature.TCGEN05
_F8F6F4 = _HOPPER | Feature.CVT_FP6_FP4 | Feature.MMA_F8F6F4
_RDNA_2_AND_3 = (*range(1030, 1037), *range(1100, 1104), *range(1150, 1154))
_CDNA3 = Feature.MFMA | Feature.CVT_FNUZ | Feature.MFMA_FNUZ
_CDNA4 = Feature.MFMA | Feature.CVT_FP8 | Feature.MFMA_FP8 | Feature.MFMA_SCALE

CPU = Architecture("llvm", "llvm")
ARCHITECTURES = {
    row.name: row
    for row in (
        Architecture("sm_75", "cuda", Feature.NONE, 64 * _KB, 40),
        Architecture("sm_80", "cuda", _AMPERE, 163 * _KB, 108),
        Architecture("sm_86", "cuda", _AMPERE, 99 * _KB, 82),
        Architecture("sm_87", "cuda", _AMPERE, 163 * _KB, 16),
        Architecture("sm_88", "cuda", _AMPERE, 99 * _KB, 12),
        Architecture("sm_89", "cuda", _ADA, 99 * _KB, 128),
        Architecture("sm_90", "cuda", _HOPPER, 227 * _KB, 132),
        Architecture("sm_90a", "cuda", _HOPPER | Feature.WGMMA, 227 * _KB, 132),
        Architecture("sm_100", "cuda", _HOPPER, 227 * _KB, 148),
        Architecture("sm_100a", "cuda", _TCGEN05, 227 * _KB, 148),
        Architecture("sm_100f", "cuda", _TCGEN05, 227 * _KB, 148),
        Architecture("sm_103", "cuda", _HOPPER, 227 * _KB, 148),
        Architecture("sm_103a", "cuda", _TCGEN05, 227 * _KB, 148),
        Architecture("sm_103f", "cuda", _TCGEN05, 227 * _KB, 148),
        Architecture("sm_110", "cuda", _HOPPER, 227 * _KB, 20),
        Architecture("sm_110a", "cuda", _TCGEN05, 227 * _KB, 20),
        Architecture("sm_110f", "cuda", _TCGEN05, 227 * _KB, 20),
        Architecture("sm_120", "cuda", _HOPPER, 99 * _KB, 170),
        Architecture("sm_120a", "cuda", _F8F6F4, 99 * _KB, 170),
        Architecture("sm_120f", "cuda", _F8F6F4, 99 * _KB, 170),
        Architecture("sm_121", "cuda", _HOPPER, 99 * _KB, 48),
        Architecture("sm_121a", "cuda", _F8F6F4, 99 * _KB, 48),
        Architecture("sm_121f", "cuda", _F8F6F4, 99 * _KB, 48),
        Architecture("gfx90a", "rocm", Feature.MFMA, 64 * _KB, 104, 64),
        Architecture("gfx942", "rocm", _CDNA3, 64 * _KB, 304, 64),
        Architecture("gfx950", "rocm", _CDNA4, 160 * _KB, 256, 64),
        Architecture("gfx1200", "rocm", Feature.CVT_FP8 | Feature.WMMA_FP8, 64 * _KB, 32),
        Architecture("gfx1201", "rocm", Feature.CVT_FP8 | Feature.WMMA_FP8, 64 * _KB, 64),
        # None of their matrix instructions is in our table, and narrow floats are converted in software.
        *(Architecture(f"gfx{x}", "rocm", Feature.NONE, 64 * _KB, 64, 64) for x in (906, 908)),
        *(Architecture(f"gfx{x}", "rocm", Feature.NONE, 64 * _KB, 64) for x in _RDNA_2_AND_3),
    )
}

_NAMES = ", ".join(["llvm", *ARCHITECTURES])
_SMS_KEY = "fp8-sms-"  # TVM's targets have no attribute for the number of multiprocessors


def target(name: str | Target | None = None) -> Target:
    """The TVM target for an architecture's name ("sm_90a", "gfx1201"), "llvm" or a Target.

    With no argument: the local GPU, else the CPU.
    """
    _check_ffi_version()
    if isinstance(name, Target):
        architecture(name)
        return name
    if name is None:
        return local_gpu() if cuda_runtime.device(0) else target("llvm")
    if not isinstance(name, str):
        raise Error(
            f"a target cannot be a {type(name).__name__}: pass a tvm.target.Target, or one of {_NAMES}"
        )
    if name == "llvm":
        cpu = {"mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": os.cpu_count() or 1}
        return Target({"kind": "llvm", **cpu})  # MetaSchedule's own rules need the cores
    if name == "cuda":
        return local_gpu()
    if name not in ARCHITECTURES:
        raise _unknown(name)
    return _gpu_target(ARCHITECTURES[name])


def local_gpu(index: int = 0) -> Target:
    """The target that uses all that this NVIDIA GPU has."""
    device = cuda_runtime.device(index)
    if device is None:
        raise Error(f"there is no usable CUDA device {index}: name an architecture, or run `tvm-fp8 doctor`")
    name = "sm_" + device.compute_version.replace(".", "")
    row = ARCHITECTURES.get(name + "a") or ARCHITECTURES.get(name)
    if row is None:
        raise _unknown(name)
    return _gpu_target(row, device.multi_processor_count)


def architecture(target: Target) -> Architecture:
    """The table's row for a target."""
    kind = target.kind.name
    if kind == "llvm":
        return CPU
    name = str(target.attrs.get("arch" if kind == "cuda" else "mcpu", kind))
    if name not in ARCHITECTURES:
        raise Error(f"this {kind} Target is for {name}, which is not supported: pass one of {_NAMES}")
    return ARCHITECTURES[name]


def multiprocessors(target: Target) -> int:
    """How many multiprocessors a persistent kernel should fill."""
    counts = [int(key.removeprefix(_SMS_KEY)) for key in map(str, target.keys) if key.startswith(_SMS_KEY)]
    return counts[0] if counts else architecture(target).multiprocessors


def _gpu_target(row: Architecture, multiprocessors: int | None = None) -> Target:
    config = {
        "kind": row.kind,
        "max_shared_memory_per_block": row.shared_memory,
        "max_threads_per_block": 1024,
        "thread_warp_size": row.warp_size,
    }
    if row.kind == "cuda":
        config["arch"] = row.name
    else:
        config |= {"mcpu": row.name, "mtriple": "amdgcn-amd-amdhsa-hcc"}
    if multiprocessors not in (None, row.multiprocessors):
        config["keys"] = [row.kind, "gpu", f"{_SMS_KEY}{multiprocessors}"]
    with without_rocm_warnings() if row.kind == "rocm" else nullcontext():
        return Target(config)


def _unknown(name: str) -> Error:
    return Error(f"unknown target {name!r}: use a tvm.target.Target, or one of {_NAMES}")


def _check_ffi_version() -> None:
    if not re.match(r"0\.1\.14(?!\d)", tvm_ffi.__version__):
        raise Error(
            f"apache-tvm-ffi {tvm_ffi.__version__} crashes this TVM in tensorize: "
            "run `pip install 'apache-tvm-ffi>=0.1.14.post0,<0.1.15'`"
        )
