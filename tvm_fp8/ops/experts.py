"""The steps of a mixture of experts, each as one plan. No shape depends on the routing."""

import functools
import math
from typing import Any

import numpy as np

from ..kernels.gated import swiglu_func
from ..kernels.gemm import BLOCK, SCALE_PITCH
from ..kernels.mixing import mixing_func
from ..kernels.routing import gather_func, routing_func
from ..runtime.arrays import ALIGNMENT, CPU, Array
from ..runtime.cache import Kernel
from . import operands
from .gemm import _grouped_gemm
from .linear import check_input
from .plan import Plan
from .program import Operation
from .quantize import _quantize
from .swiglu import empty_results

_WORD = 4  # bytes


@Operation
def route(plan: Plan, experts: Array, groups: int) -> tuple[Array, Array, Array]:
    """Gives each choice in `experts` (tokens, chosen) a row, with an expert's rows side by side.

    The results are the experts' offsets, each row's token, and each choice's row.
    """
    experts.require_dtype("int64")
    flat, chosen = (experts.size,), max(experts.shape[1], 1)
    offsets, tokens = plan.empty((groups + 1,), "int32"), plan.empty(flat, "int64")
    places = plan.empty(experts.shape, "int64")
    action = (
        functools.partial(_sort, chosen) if plan.device == CPU else Kernel(routing_func, (groups, chosen))
    )
    plan.launch(action, plan.packed(experts).view(flat), offsets, tokens, places.view(flat))
    return offsets, tokens, places


@Operation
def grouped_linear(
    plan: Plan,
    x: Array,
    weight: Array,
    scale: Array,
    bias: Array | None,
    offsets: Array,
    rows: Array | None,
    dtype: str,
    block: tuple[int, int],
    accumulate: str,
) -> Array:
    """`x[rows]` by the weights (G, N, K). Rows are gathered once quantized, as half the bytes."""
    check_input(x.shape, x.dtype, weight.shape[2])
    q, scale_q = _quantize.planner(plan, x, dtype, block, False, False, False)  # type: ignore[misc]
    if rows is not None:
        q, scale_q = (_gathered(plan, array, plan.packed(rows)) for array in (q, scale_q))
    arrays = q, weight, scale_q, scale, bias, None, offsets, None
    return _grouped_gemm.planner(plan, *arrays, x.dtype, accumulate, None)  # type: ignore[return-value]


@Operation
def gated_experts(
    plan: Plan,
    x: Array,
    gate_up: Array,
    gate_up_scale: Array,
    down: Array,
    down_scale: Array,
    experts: Array,
    factors: Array,
    dtype: str,
    accumulate: str,
) -> Array:
    """A whole mixture with SwiGLU and 1x128 activations, from `route` to `mix`."""
    offsets, tokens, places = route.planner(plan, experts, gate_up.shape[0])  # type: ignore[misc]
    first = x, gate_up, gate_up_scale, None, offsets, tokens, dtype, (1, BLOCK), accumulate
    halves: Any = grouped_linear.planner(plan, *first)
    hidden, stored, scale = empty_results(plan, experts.size, down.shape[2], dtype)
    if hidden.size:
        plan.launch(Kernel(swiglu_func, (x.dtype, down.shape[2], dtype, SCALE_PITCH)), halves, hidden, stored)
    second = hidden, down, scale, down_scale, None, None, offsets, None, x.dtype, accumulate, None
    y = _grouped_gemm.planner(plan, *second)
    return mix.planner(plan, y, places, factors)  # type: ignore[return-value]


@Operation
def mix(plan: Plan, rows: Array, places: Array, factors: Array) -> Array:
    """For each token, the sum of its experts' `rows` times their `factors`, in float32."""
    (tokens, chosen), width = places.shape, rows.shape[1]
    out = plan.empty((tokens, width), rows.dtype)
    if out.size:
        kernel = Kernel(mixing_func, (rows.dtype, factors.dtype, chosen, width, plan.device != CPU))
        plan.launch(kernel, *map(plan.packed, (rows, places, factors)), out)
    return out


def _sort(
    chosen: int, experts: np.ndarray, offsets: np.ndarray, tokens: np.ndarray, places: np.ndarray
) -> None:
    order = np.argsort(experts, kind="stable")
    offsets[:] = np.searchsorted(experts[order], np.arange(len(offsets)))
    tokens[:], places[order] = order // chosen, np.arange(len(order))


def _gathered(plan: Plan, x: Array, rows: Array) -> Array:
    """`x[rows]`, laid out as `x` is: by rows, or as 1x128 scales are."""
    shape = rows.size, x.shape[1]
    if x.packed:
        result = plan.empty(shape, x.dtype)
        sides = [y.view((1, *y.shape)) for y in (x, result)]
    else:
        storage, strides = operands.pitched(shape)
        result = plan.empty(storage, x.dtype).view(shape, strides)
        sides = [y.view((shape[1], y.strides[1], 1)) for y in (x, result)]
    if result.size:
        size = sides[0].shape[2] * x.itemsize
        unit = math.gcd(size, _WORD)
        source, out = (y.view((*y.shape[:2], size // unit), dtype=f"uint{8 * unit}") for y in sides)
        form = out.dtype, size // unit, math.gcd(size, ALIGNMENT) // unit, plan.device != CPU
        plan.launch(Kernel(gather_func, form), source, rows, out)
    return result
