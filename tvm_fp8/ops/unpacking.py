"""`dequantize` of a packed weight."""

import math

from ..ir import ceil_div
from ..kernels.gemm import BLOCK
from ..kernels.weights import unpack_func
from ..runtime.arrays import Array
from ..runtime.cache import Kernel
from . import operands
from .parts import PackedWeight
from .plan import Plan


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
