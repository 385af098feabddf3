"""`tvm-fp8 show`: one of `gemm`'s kernels, at any stage of its making. Needs no GPU."""

import argparse
from collections.abc import Callable
from dataclasses import replace

from tvm import tirx
from tvm.target import Target

from .. import tir
from ..bench import modes
from ..codegen import build
from ..errors import Error
from ..hardware import cuda_runtime, targets
from ..hardware.formats import E4M3_FNUZ
from ..kernels.gemm import gemm_func
from ..runtime.cache import Kernel
from . import arguments

HOPPER = "sm_90a"

_STAGES: dict[str, Callable[[tirx.PrimFunc, Target], str]] = {
    "definition": lambda func, target: func.script(),
    "schedule": lambda func, target: tir.scheduled(func, target).script(),
    "cuda": lambda func, target: build.build(tir.scheduled(func, target), target).source,
    "ptx": tir.assembly,
    "assembly": tir.assembly,
}
_NVIDIA_ONLY = ("cuda", "ptx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stage", nargs="?", choices=_STAGES, default="schedule", help="(default: schedule)")
    parser.add_argument(
        "--shape",
        type=arguments.shape,
        default="4096x4096x4096",
        metavar="MxNxK",
        help="(default: %(default)s)",
    )
    parser.add_argument("--mode", choices=modes.MODES, default="precise", help="(default: precise)")
    parser.add_argument(
        "--target", help=f"such as sm_89, gfx1201 or llvm (default: the local GPU, else {HOPPER})"
    )


def run(args: argparse.Namespace) -> None:
    target = targets.target(args.target or (None if cuda_runtime.device(0) else HOPPER))
    if args.stage in _NVIDIA_ONLY and target.kind.name != "cuda":
        raise Error(
            f"{args.target} is no NVIDIA target, and has no {args.stage.upper()}: use `show assembly`"
        )
    print(text(args.stage, args.mode, args.shape, target))


def text(stage: str, mode: str, shape: tuple[int, ...], target: Target) -> str:
    spec = modes.spec_for(mode, *shape)
    if targets.architecture(target).has(targets.Feature.MFMA_FNUZ):  # the only FP8 that it multiplies
        spec = replace(spec, a_dtype=E4M3_FNUZ.dtype, b_dtype=E4M3_FNUZ.dtype)
    return _STAGES[stage](Kernel(gemm_func, (spec,)).func(), target)
