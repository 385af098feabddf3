"""From a packed weight to its values, or back to what was packed."""

import math
from typing import Any

from ..ir import bits, ceil_div
from ..kernels.gemm import BLOCK
from ..kernels.weights import ZERO_DTYPE, codes_func, unpack_func
from ..runtime.arrays import Array
from ..runtime.cache import Kernel
from . import operands, parts
from .parts import PackedWeight
from .plan import Plan
from .program import Operation


def unpacked(plan: Plan, weight: PackedWeight, dtype: str) -> Array:
    out, (*lead, n, k), (*stored, coarse) = plan.empty(weight.shape, dtype), weight.shape, weight.arrays
    if out.size == 0:
        return out
    arguments, block = [plan.packed(x) for x in stored if x], None
    kind, coarse = operands.classify(coarse, out, ("row", "128x128"))
    if coarse:
        block = (BLOCK, BLOCK) if kind == "128x128" else (1, k)
        scales = coarse if kind == "128x128" else coarse.view((*coarse.shape, 1), (*coarse.strides, 0))
        arguments.append(plan.packed(scales.broadcast((*lead, ceil_div(n, block[0]), ceil_div(k, block[1])))))
    batched = [x.view((math.prod(lead), *x.shape[len(lead) :])) for x in (*arguments, out)]
    plan.launch(Kernel(unpack_func, (weight.spec, n, k, block, dtype)), *batched)
    return out


def unpack_weight(weight: PackedWeight) -> tuple[Any, Any, Any]:
    """Its codes, each in a uint8, and the scales and zero points of its groups, or None where it has none."""
    result: tuple[Any, Any, Any] = parts.call(_unpack, (weight,), ())
    return result


@Operation
def _unpack(plan: Plan, q: PackedWeight) -> tuple[Array | None, ...]:
    assert q.spec
    (words, scales, zeros, _), (*lead, n, k), spec = q.arrays, q.shape, q.spec
    codes = plan.empty(q.shape, "uint8", "codes")
    batched = [x.view((math.prod(lead), *x.shape[len(lead) :])) for x in (plan.packed(words), codes)]
    plan.launch(Kernel(codes_func, (spec, n, k)), *batched)

    def in_rows(x: Array, dtype: Any) -> Array:
        count, result = x.shape[-2], plan.empty((*lead, n, ceil_div(k, spec.group)), dtype)
        rows = plan.packed(x.view((*lead, count, n), x.strides).T)
        rows = rows.view((*lead, n, count * bits(x.dtype) // bits(dtype)), dtype=dtype)
        plan.copy(rows.view(result.shape, rows.strides), result)
        return result

    return codes, scales and in_rows(scales, spec.scale), zeros and in_rows(zeros, ZERO_DTYPE)
