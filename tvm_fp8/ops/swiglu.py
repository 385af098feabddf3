"""`swiglu_gemm`: the first half of a gated MLP, from FP8 to FP8 in one kernel."""

from dataclasses import replace
from typing import Any

from ..errors import Error
from ..kernels.gemm import BLOCK
from ..runtime.arrays import Array, dtype_name
from . import narrow, operands, parts
from .dispatch import kernel_for
from .parts import Scale, Weight
from .plan import Plan
from .program import Operation


def swiglu_gemm(
    a: Any,
    b: Any,
    scale_a: Any = None,
    scale_b: Any = None,
    *,
    out_dtype: Any = "float8_e4m3fn",
    accumulate: str = "precise",
) -> tuple[Any, Any]:
    """`quantize(silu(gate) * up, out_dtype, block=(1, 128))`, where `gemm` in float32 gives `[gate, up]`.

    `b` is (2H, K): the H rows of the gate's weight, then those of the up projection. H is a multiple of 128.
    Returns (M, H) values and their (M, H / 128) scales, stored as the next `gemm` wants them.
    """
    result: tuple[Any, Any] = parts.call(_swiglu_gemm, (a, b, scale_a, scale_b), (out_dtype, accumulate))
    return result


@Operation
def _swiglu_gemm(
    plan: Plan,
    a: Array,
    b: Weight,
    scale_a: Scale,
    scale_b: Scale,
    out_dtype: Any,
    accumulate: str,
) -> tuple[Array, Array]:
    dtype = dtype_name(out_dtype)
    if dtype not in operands.FP8:
        raise Error(f"`out_dtype` is {dtype}, but must be {' or '.join(operands.FP8)}")
    inputs = narrow.check(plan, a, b, scale_a, scale_b, None, dtype, accumulate, "plain").legal(plan)
    m, n = inputs.out_shape
    if n % (2 * BLOCK):
        raise Error(f"`b` has {n} rows: pad its gate half and its up half, each to a multiple of {BLOCK}")
    values, stored, scale = empty_results(plan, m, n // 2, dtype)
    if values.size:
        kernel = kernel_for(replace(inputs.spec, swiglu=True), m, plan.target)
        plan.launch(kernel, *inputs.packed(plan), values, stored)
    return values, scale


def empty_results(plan: Plan, rows: int, width: int, dtype: str) -> tuple[Array, Array, Array]:
    """The values, their 1x128 scales as a kernel writes them, and a view of those by rows."""
    storage, strides = operands.pitched(shape := (rows, width // BLOCK))
    values, stored = plan.empty((rows, width), dtype), plan.empty(storage, "float32")
    return values, stored, stored.view(shape, strides)
