"""`warm`: compiles ahead of time what a call needs for every M."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tvm.target import Target

from .. import ir
from ..errors import Error
from ..kernels.copies import copy_func
from ..kernels.gemm import COMPACT, GemmSpec
from ..runtime import precompile
from ..runtime.cache import Kernel
from . import dispatch
from .program import rehearsal


def warm(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compiles, in parallel, all that `function(*args, **kwargs)` needs, whatever the number of rows of `a`.

    `function` is `gemm`, `grouped_gemm`, `swiglu_gemm`, or a function that chains them and `quantize`. It is
    called once, with our kernels skipped: their results are allocated, and left unwritten.
    """
    if not callable(function):
        raise Error("the first argument is the function to warm: call `warm(tvm_fp8.gemm, a, b, ...)`")
    with rehearsal() as wanted:
        function(*args, **kwargs)
    precompile.compile_all(
        (other, target) for kernel, target in wanted for other in _for_any_rows(kernel, target)
    )


def _for_any_rows(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    yield kernel
    spec = kernel.arguments[0]
    on_gpu = target.kind.name != "llvm"
    if isinstance(spec, GemmSpec):
        yield from dispatch.all_kernels(spec, target)
        if spec.a_order != COMPACT:  # one row is compact, and a transposed `a` may have to be copied
            compact = replace(spec, a_order=COMPACT)
            yield from _for_any_rows(dispatch.kernel_for(compact, 1, target), target)
            yield Kernel(copy_func, (f"uint{ir.bits(spec.a_dtype)}", on_gpu, True))
        if spec.scale_a == "tensor":  # one scale for one row reads as a row scale
            yield dispatch.kernel_for(replace(spec, scale_a="row"), 1, target)
        if spec.scale_a != "1x128":
            return
        bits = "uint32"  # whether the scales need a copy depends on M
    elif kernel.define is copy_func:
        bits = str(spec)
    else:
        return
    for transposing in {False, on_gpu}:  # and so does the direction of a copy
        yield Kernel(copy_func, (bits, on_gpu, transposing))
