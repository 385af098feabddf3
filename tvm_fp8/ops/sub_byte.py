"""FP6 and FP4 operands of a GEMM. Where the tensor cores cannot take them, they become e4m3, exactly."""

import numpy as np

from ..codegen.tiles.copies import TMA_SUB_BYTE_ROW
from ..errors import Error
from ..hardware.formats import E4M3, SUB_BYTE
from ..hardware.targets import Feature, architecture
from ..kernels.weights import exchange_func
from ..match.widening import widen_func
from ..runtime.arrays import Array
from ..runtime.cache import Kernel
from .plan import Plan


def legal(plan: Plan, operand: Array) -> Array:
    if operand.dtype not in SUB_BYTE:
        return operand
    whole_rows = operand.shape[-1] > 0 and operand.shape[-1] % TMA_SUB_BYTE_ROW == 0
    native = architecture(plan.target).features & (Feature.TCGEN05 | Feature.MMA_F8F6F4)
    return in_tvm_order(plan, operand) if whole_rows and native else widened(plan, operand)


def widened(plan: Plan, operand: Array) -> Array:
    operand, wide = in_tvm_order(plan, operand), plan.empty(operand.shape, E4M3.dtype, operand.name)
    if operand.size and operand.bytewise:
        plan.launch(_assign, operand, wide)
    elif operand.size:
        plan.launch(Kernel(widen_func, (operand.dtype,)), *(x.view((x.size,)) for x in (operand, wide)))
    return wide


def in_tvm_order(plan: Plan, x: Array) -> Array:
    if not (x.bytewise or x.packed):
        raise Error(f"`{x.name}` is {x.dtype} and has gaps or is misaligned: make it contiguous")
    return exchanged(plan, x) if x.low_first else x


def exchanged(plan: Plan, x: Array) -> Array:
    """Packed FP4, from TVM's order to torch's or back."""
    result = plan.empty(x.shape, x.dtype, x.name)
    if x.size:
        plan.launch(Kernel(exchange_func, ()), *(y.view((x.size // 2,), dtype="uint8") for y in (x, result)))
    return result


def _assign(source: np.ndarray, sink: np.ndarray) -> None:
    sink[...] = source.astype("float32")
