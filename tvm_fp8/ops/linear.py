"""Whole layers on narrow weights. Each is one plan, so the host pays for one call whatever its kernels.

An input is compact, of shape (..., K). A weight's scales are as `weights.stored_block_of` takes them.
"""

import math
from dataclasses import replace
from typing import Any

from ..errors import Error
from ..kernels.norm import rms_norm_func
from ..runtime.arrays import Array, dtype_name
from ..runtime.cache import Kernel
from . import narrow, operands, weights
from .dispatch import kernel_for
from .parts import PackedWeight
from .plan import Plan
from .program import Operation, is_rehearsing
from .quantize import MX, _quantize
from .swiglu import empty_results

FEW_ROWS = 16  # one MMA's: a GEMM of no more waits for its weight, so FP8 activations would gain it nothing


@Operation
def linear(
    plan: Plan,
    x: Array,
    weight: Array,
    scale: Array,
    bias: Array | None,
    q: Array | None,
    scale_q: Array | None,
    accumulate: str,
    keep: bool,
) -> Array | tuple[Array | None, ...]:
    """`x @ (weight * scale).T + bias`. `keep` adds the quantized `x`: the next call's `q` and `scale_q`.

    Few rows are not quantized, where they need not be. `q` is then ignored, and what is kept is None.
    """
    is_few = math.prod(x.shape[:-1]) <= FEW_ROWS
    block = weights.stored_block_of(weight.shape, scale.shape, scale.dtype)
    if can_skip_quantization(x.dtype, weight.dtype, block) and (is_few or is_rehearsing()):
        rows = _rows(plan.packed(x), weight.shape[1])
        y = _product(plan, x, operands.check(rows, weight, None, scale, bias, x.dtype, accumulate, "plain"))
        if not is_rehearsing():  # `warm` must see both ways
            return (y, None, None) if keep else y
    if q is None or scale_q is None:
        q, scale_q = _quantized(plan, x, weight, scale)
    y = _product(plan, x, operands.check(q, weight, scale_q, scale, bias, x.dtype, accumulate, "plain"))
    return (y, q, scale_q) if keep else y


@Operation
def narrow_linear(
    plan: Plan,
    x: Array,
    words: Array,
    scales: Array | None,
    zeros: Array | None,
    coarse: Array | None,
    bias: Array | None,
    form: str,
    out_dtype: Any,
    accumulate: str,
) -> Array:
    """`x @ weight.T + bias`, for a packed weight given as its arrays and its `weights.form_of`."""
    arrays = [replace(y, dtype="uint32") if y and y.dtype == "int32" else y for y in (words, scales, zeros)]
    weight = PackedWeight(*weights.parsed_form(form), (*arrays, coarse))
    rows, dtype = _rows(x, weight.shape[1]), dtype_name(out_dtype)
    inputs = narrow.check(plan, rows, weight, None, None, bias, dtype, accumulate, "plain")
    return _product(plan, x, inputs.legal(plan))


@Operation
def gated_mlp(
    plan: Plan,
    x: Array,
    gate_up: Array,
    gate_up_scale: Array,
    down: Array,
    down_scale: Array,
    bias: Array | None,
    accumulate: str,
) -> Array:
    """`quantize`, `swiglu_gemm` and `gemm`."""
    q, scale_q = _quantized(plan, x, gate_up, gate_up_scale)
    first = operands.check(q, gate_up, scale_q, gate_up_scale, None, q.dtype, accumulate, "plain")
    hidden, stored, scale = empty_results(plan, q.shape[0], gate_up.shape[0] // 2, q.dtype)
    if hidden.size:
        kernel = kernel_for(replace(first.spec, swiglu=True), q.shape[0], plan.target)
        plan.launch(kernel, *first.packed(plan), hidden, stored)
    second = operands.check(hidden, down, scale, down_scale, bias, x.dtype, accumulate, "plain")
    return _product(plan, x, second)


@Operation
def rms_norm(plan: Plan, x: Array, weight: Array, epsilon: float) -> Array:
    y = plan.empty(x.shape, x.dtype)
    if y.size:
        rows, out = (_rows(array, weight.size) for array in (plan.packed(x), y))
        plan.launch(Kernel(rms_norm_func, (x.dtype, weight.size, epsilon)), rows, plan.packed(weight), out)
    return y


def can_skip_quantization(x: str, weight: str, block: weights.Block) -> bool:
    """Whether a kernel takes an input of this dtype as it is, and the weight's scales as they lie."""
    return x in operands.HALVES and weight in operands.FP8 and block != MX


def check_input(shape: tuple[int, ...], dtype: str, k: int) -> None:
    if shape[-1:] != (k,):
        raise Error(f"the input has shape {shape}, but the layer takes (..., {k})")
    if dtype not in operands.FLOATS:
        raise Error(
            f"the input is {dtype}: pass one of {', '.join(operands.FLOATS)}. If the model casts it to "
            "`weight.dtype`, name this layer in `convert`'s `skip`"
        )


def _rows(x: Array, k: int) -> Array:
    check_input(x.shape, x.dtype, k)
    return x.view((math.prod(x.shape[:-1]), k))


def _quantized(plan: Plan, x: Array, weight: Array, scale: Array) -> tuple[Array, Array]:
    block = weights.activation_block(weights.stored_block_of(weight.shape, scale.shape, scale.dtype))
    rows, dtype = _rows(plan.packed(x), weight.shape[1]), weights.activation_dtype(weight.dtype)
    return _quantize.planner(plan, rows, dtype, block, False, False, False)  # type: ignore[return-value]


def _product(plan: Plan, x: Array, inputs: operands.Operands) -> Array:
    m, n = inputs.out_shape
    y = plan.empty((*x.shape[:-1], n), inputs.spec.out_dtype)
    if y.size:
        plan.launch(kernel_for(inputs.spec, m, plan.target), *inputs.packed(plan), y.view((m, n)))
    return y
