"""Encodes the tensor maps of FP6 operands, at launch.

TVM bug: its runtime has no way to ask for the driver's 6-bit element type.
"""

import ctypes
from typing import Any

from ...errors import Error

_BYTES = 128


def encode(sink: ctypes.c_void_p, data: ctypes.c_void_p, rank: int, *numbers: int) -> int:
    """`numbers` are the extents, the strides and the box, innermost first."""
    from cuda.bindings import driver

    extents, strides, box = numbers[:rank], numbers[rank : 2 * rank - 1], numbers[2 * rank - 1 :]
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B,
        rank,
        data.value,
        _each(driver.cuuint64_t, extents),
        _each(driver.cuuint64_t, strides),
        _each(driver.cuuint32_t, box),
        _each(driver.cuuint32_t, (1,) * rank),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Error(f"the driver refuses an FP6 operand ({status.name}): it must be aligned to 32 bytes")
    ctypes.memmove(sink, encoded.getPtr(), _BYTES)
    return 0


def _each(kind: Any, numbers: tuple[int, ...]) -> list[Any]:
    return [kind(number) for number in numbers]
