"""`tvm-fp8 export`: a library with one GEMM a shape. Needs no GPU."""

import argparse
from pathlib import Path

import tvm

from ..api.export import export
from ..bench import modes
from ..errors import Error
from ..hardware import targets
from ..ir import Expr, Var, static
from ..kernels.gemm import SCALE_PITCH, gemm_func
from ..ops.operands import K_STEP
from ..runtime.cache import with_our_alignment
from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("library", type=Path, help="the .so file to write")
    parser.add_argument(
        "--shape",
        type=arguments.shape,
        nargs="+",
        action="extend",
        required=True,
        metavar="MxNxK",
        help="each gives a function gemm_MxNxK, which takes any number of rows and is planned for M",
    )
    parser.add_argument("--mode", choices=modes.MODES, default="precise", help="(default: precise)")
    parser.add_argument("--target", help="such as sm_90a or llvm (default: the local GPU, else the CPU)")


def run(args: argparse.Namespace) -> None:
    target, functions = targets.target(args.target), {}
    for m, n, k in args.shape:
        if k % K_STEP:
            raise Error(f"K is {k}: pad the operands with zeros to a multiple of {K_STEP}, and give that")
        name, func = f"gemm_{m}x{n}x{k}", gemm_func(modes.spec_for(args.mode, m, n, k))
        func = with_our_alignment(func) if target.kind.name == "llvm" else func
        functions[name] = func.with_attr("global_symbol", name)
    export(tvm.IRModule(functions), args.library, target)
    print(f"{args.library}, for {targets.architecture(target).name}:")
    for name, func in functions.items():
        described = (f"{x.name}: {x.dtype}[{', '.join(map(_extent, x.shape))}]" for x in func.params)
        print(f"  {name}({', '.join(described)})")


def _extent(extent: Expr) -> str:
    if static(extent) is not None:
        return str(static(extent))
    return "m" if isinstance(extent, Var) else f"m rounded up to {SCALE_PITCH}"
