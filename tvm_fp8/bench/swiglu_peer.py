"""What follows an unfused peer's GEMM: SwiGLU and 1x128 quantization in one pass, as serving stacks do it."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..kernels.gemm import BLOCK

_ROWS = 16  # of one program


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    y, out, scales, rows, width: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, LARGEST: tl.constexpr
):
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row[:, None] < rows
    gates = y + row[:, None] * (2 * width) + column[None, :]
    gate, up = tl.load(gates, inside).to(tl.float32), tl.load(gates + width, inside).to(tl.float32)
    value = gate * tl.sigmoid(gate) * up
    scale = tl.maximum(tl.max(tl.abs(value), 1), 1e-12) / LARGEST
    quantized = (value * (1 / scale)[:, None]).to(out.dtype.element_ty)
    tl.store(out + row[:, None] * width + column[None, :], quantized, inside)
    tl.store(scales + tl.program_id(0) * rows + row, scale, row < rows)


def swiglu_and_quantize(y: Any) -> tuple[Any, Any]:
    rows, width = y.shape[0], y.shape[1] // 2
    out = y.new_empty((rows, width), dtype=torch.float8_e4m3fn)
    scales = y.new_empty((width // BLOCK, rows), dtype=torch.float32)
    grid = width // BLOCK, triton.cdiv(rows, _ROWS)
    _kernel[grid](y, out, scales, rows, width, _ROWS, BLOCK, torch.finfo(out.dtype).max)
    return out, scales.T
