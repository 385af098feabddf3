"""FP6 and FP4 tensors from and to NumPy, where ml_dtypes spends a byte on each element."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import tvm

from ..errors import Error
from ..hardware.formats import FORMATS, Format
from .packing import HIGH_FIRST


def pack(array: np.ndarray, device: tvm.runtime.Device | None = None) -> tvm.runtime.Tensor:
    """A packed tensor with the array's shape and dtype, by default on the CPU."""
    fmt = _format(array, np.ndarray)
    codes = np.ascontiguousarray(array).view(np.uint8).reshape(-1, 1)
    order = _bit_order(fmt)
    digits = np.unpackbits(codes, axis=1, bitorder=order)[:, _digits(fmt)]
    data = np.packbits(digits, bitorder=order)
    tensor = tvm.runtime.empty(array.shape, fmt.dtype, device or tvm.cpu())
    if data.size:
        _bytes_of(tensor, fmt).copyfrom(data)
    return tensor


def unpack(tensor: tvm.runtime.Tensor) -> np.ndarray:
    """The inverse of `pack`."""
    fmt = _format(tensor, tvm.runtime.Tensor)
    size, order = math.prod(tensor.shape), _bit_order(fmt)
    digits = np.zeros((size, 8), np.uint8)
    if size:
        data = np.unpackbits(_bytes_of(tensor, fmt).numpy(), count=size * fmt.bits, bitorder=order)
        digits[:, _digits(fmt)] = data.reshape(size, fmt.bits)
    return np.packbits(digits, bitorder=order).view(getattr(ml_dtypes, fmt.dtype)).reshape(tensor.shape)


def _format(data: Any, kind: type) -> Format:
    if not isinstance(data, kind):
        raise Error(f"expected a {kind.__module__}.{kind.__name__}, not a {type(data).__name__}")
    dtype = str(data.dtype)  # type: ignore[attr-defined]
    if dtype not in FORMATS:
        raise Error(f"{dtype} is not a narrow float: convert it to one of {', '.join(FORMATS)}")
    return FORMATS[dtype]


def _bit_order(fmt: Format) -> Any:
    return "big" if fmt in HIGH_FIRST else "little"


def _digits(fmt: Format) -> slice:
    """Where a code lies among the unpacked bits of its byte."""
    return slice(8 - fmt.bits, 8) if fmt in HIGH_FIRST else slice(fmt.bits)


def _bytes_of(tensor: tvm.runtime.Tensor, fmt: Format) -> tvm.runtime.Tensor:
    return tensor._create_view([math.ceil(math.prod(tensor.shape) * fmt.bits / 8)], "uint8")
