"""Reductions of a bfloat16 (M, K) tensor in plain TIR, beside a device copy that moves as many bytes."""

from typing import Any

import torch
import tvm_ffi
from tvm import te, tirx, topi

import tvm_fp8

from ..hardware.formats import E4M3
from .case import Candidate, Case, Setup
from .quantize import E4M3_ERROR, copies
from .shapes import Shapes
from .tensors import normal, widened

_EPSILON = 1e-6


def cases(chosen: Shapes) -> list[Case]:
    shapes = [(m, k) for m, _, k in chosen] or [(16384, 7168)]
    modes = ("rmsnorm-row", "rmsnorm-1x128", "amax")
    return [Case("reduce", mode, "activations", shape) for mode in modes for shape in shapes]


def setup(case: Case) -> Setup:
    m, k = case.shape
    x = te.placeholder((m, k), "bfloat16", "x")
    if case.mode == "amax":
        run = _launcher([x, topi.max(topi.abs(topi.cast(x, "float32")))], 1)
        ours = Candidate(run, lambda _, results: results[0])
        return Setup(
            lambda: normal((m, k)), lambda x: x.float().abs().max(), ours, copies(m * k * 2), 0, m * k * 2, 0
        )
    weight = normal((k,))
    run = _launcher(_quantized_norm(x, 128 if case.mode == "rmsnorm-1x128" else k), 2)
    return Setup(
        operands=lambda: normal((m, k)),
        expected=lambda x: torch.nn.functional.rms_norm(x.float(), (k,), weight.float(), _EPSILON),
        ours=Candidate(lambda x: run(x, weight), lambda _, pair: widened(*pair)),
        peers=copies(m * k * 3),
        flops=0,
        nbytes=m * k * 3,
        tolerance=E4M3_ERROR,
    )


def _quantized_norm(x: Any, block: int) -> list[Any]:
    """[x, weight, q, scale]"""
    m, k = x.shape
    weight, r = te.placeholder((k,), x.dtype, "weight"), te.reduce_axis((0, block))
    y = topi.nn.rms_norm(topi.cast(x, "float32"), topi.cast(weight, "float32"), [1], _EPSILON)

    def size(i: Any, j: Any) -> Any:
        return tirx.if_then_else(j < k, tirx.abs(y[i, j]), 0.0)

    amax = te.compute((m, tirx.ceildiv(k, block)), lambda i, g: te.max(size(i, g * block + r), r), "amax")
    scale = te.compute(amax.shape, lambda i, g: tirx.max(amax[i, g], 1e-10) / E4M3.max, "scale")
    q = te.compute(x.shape, lambda i, j: (y[i, j] / scale[i, j // block]).astype(E4M3.dtype), "q")
    return [x, weight, q, scale]


def _launcher(tensors: list[Any], inputs: int) -> Any:
    """From the inputs to new results, on torch's current stream."""
    kernel = tvm_fp8.compile(te.create_prim_func(tensors)).jit()["main"]
    types = [([int(n) for n in x.shape], getattr(torch, str(x.dtype))) for x in tensors[inputs:]]

    def run(*arguments: torch.Tensor) -> list[torch.Tensor]:
        results = [torch.empty(shape, dtype=dtype, device="cuda") for shape, dtype in types]
        with tvm_ffi.use_torch_stream():
            kernel(*arguments, *results)
        return results

    return run
