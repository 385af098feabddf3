"""FP6 and FP4 operands of a GEMM. Where the tensor cores cannot take them, they become e4m3, exactly."""

import numpy as np

from ..codegen.tiles.copies import TMA_SUB_BYTE_ROW
from ..errors import Error
from ..hardware.formats import E4M3, SUB_BYTE
from ..hardware.targets import Feature, architecture
from ..match.widening import widen_func
from ..runtime.arrays import Array
from ..runtime.cache import Kernel
from .plan import Plan


def legal(plan: Plan, operand: Array) -> Array:
    if operand.dtype not in SUB_BYTE:
        return operand
    if not (operand.bytewise or operand.packed):
        raise Error(f"`{operand.name}` is {operand.dtype} and has gaps or is misaligned: make it contiguous")
    whole_rows = operand.shape[-1] > 0 and operand.shape[-1] % TMA_SUB_BYTE_ROW == 0
    if whole_rows and architecture(plan.target).features & (Feature.TCGEN05 | Feature.MMA_F8F6F4):
        return operand
    wide = plan.empty(operand.shape, E4M3.dtype, operand.name)
    if operand.size and operand.bytewise:
        plan.launch(_assign, operand, wide)
    elif operand.size:
        plan.launch(Kernel(widen_func, (operand.dtype,)), *(x.view((x.size,)) for x in (operand, wide)))
    return wide


def _assign(source: np.ndarray, sink: np.ndarray) -> None:
    sink[...] = source.astype("float32")
