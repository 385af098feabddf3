"""`tvm-fp8 demo`: a checked and timed GEMM on whatever is there, and a look at Hopper's kernel."""

import argparse
import collections
import re

from ..bench.case import Case, measure
from ..errors import Error
from ..hardware import cuda_runtime, targets
from . import doctor, show

_MODE = "precise"
_GPU_SHAPE, _CPU_SHAPE = (4096, 4096, 4096), (512, 1024, 1024)
_INSTRUCTIONS = re.compile(r"\b(?:wgmma\.mma_async|cp\.async\.bulk\.tensor|setmaxnreg|stmatrix)[\w.:]*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    on_gpu = cuda_runtime.device(0) is not None
    shape = _GPU_SHAPE if on_gpu else _CPU_SHAPE
    print("FP8 GEMM, {}×{}×{}, e4m3 with row scales into bfloat16".format(*shape))
    print(f"  on       {doctor.machine()}", flush=True)
    result = measure(Case("basic", _MODE, "demo", shape))
    print(f"  correct  within {result.error:.1e} of float64, relative to the largest value")
    scale, unit = (1e12, "TFLOP/s") if on_gpu else (1e9, "GFLOP/s")
    print(f"  speed    {result.seconds * 1e6:,.0f} µs, {result.flops / result.seconds / scale:,.0f} {unit}")
    for peer, seconds in result.peers.items():
        print(f"  {peer:<8} {seconds * 1e6:,.0f} µs to decode and multiply")

    print("\nOn Hopper, the kernel for {}×{}×{} has these instructions:".format(*_GPU_SHAPE), flush=True)
    try:
        ptx = show.text("ptx", _MODE, _GPU_SHAPE, targets.target(show.HOPPER))
    except Error as error:
        print(f"  not shown: {error}")
        return
    for instruction, count in collections.Counter(_INSTRUCTIONS.findall(ptx)).items():
        print(f"  {count:>3} × {instruction}")
    print("\nNext: `tvm-fp8 show` prints the kernel, and `tvm-fp8 bench` times it beside its peers.")
