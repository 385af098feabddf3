"""`scaled_mm`: the arguments of `torch._scaled_mm`, in the layouts that cuBLASLt gave them."""

import torch
from torch import Tensor

from ..errors import Error
from ..kernels.gemm import BLOCK, MX_BLOCK
from . import ops

_PADDING = 4  # cuBLASLt pads the blocks along K to a multiple of this


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`torch._scaled_mm`, on our kernels: `mat2` is (K, N), and `scale_b` is laid out likewise."""
    given = {"input": input, "mat2": mat2, "scale_a": scale_a, "scale_b": scale_b, "bias": bias, "out": out}
    for name, x in given.items():
        if not isinstance(x, Tensor) and not (x is None and name in ("scale_a", "bias", "out")):
            raise Error(f"`{name}` is a {type(x).__name__}: pass a torch tensor")
    out_dtype = out_dtype or (input if out is None else out).dtype
    if out is not None and (out.dtype, out.device) != (out_dtype, input.device):
        raise Error(f"`out` is {out.dtype} on {out.device}, but must be {out_dtype} on {input.device}")
    if input.ndim != 2 or mat2.ndim != 2 or input.shape[1] != mat2.shape[0]:
        raise Error(f"cannot multiply {tuple(input.shape)} by {tuple(mat2.shape)}: pass (M, K) and (K, N)")
    if scale_result is not None and out_dtype.itemsize == 1:  # torch, too, ignores it for wider results
        raise Error("`scale_result` is not supported: fold it into `scale_a` and `bias`")
    m, (k, n) = input.shape[0], mat2.shape
    blocks = _count(k, BLOCK)
    if scale_a is not None and scale_a.dtype == scale_b.dtype == torch.float8_e8m0fnu:
        if (scale_a.shape, scale_b.shape) == ((m, _count(k, MX_BLOCK)), (_count(k, MX_BLOCK), n)):
            scale_b = scale_b.mT
        else:
            scale_a, scale_b = _unswizzled(scale_a, "scale_a", m, k), _unswizzled(scale_b, "scale_b", n, k)
    else:
        if scale_b.shape == (n, 1) and n not in (1, blocks, _padded(blocks)):
            raise Error(
                f"`scale_b` has shape {tuple(scale_b.shape)}, but a scale a column is (1, N): transpose it"
            )
        scale_b = _unpadded(scale_b.mT, n, blocks) if scale_b.ndim == 2 else scale_b
        scale_a = None if scale_a is None else _unpadded(scale_a, m, blocks)
    bias = None if bias is None else bias.reshape(-1)
    y = ops.gemm(input, mat2.mT, scale_a, scale_b, bias, out_dtype, "fast" if use_fast_accum else "precise")
    return y if out is None else (out if out.shape == y.shape else out.resize_(y.shape)).copy_(y)


def _unpadded(scale: Tensor, rows: int, blocks: int) -> Tensor:
    return scale[:, :blocks] if scale.shape == (_count(rows, BLOCK), _padded(blocks)) else scale


def _unswizzled(scale: Tensor, name: str, rows: int, k: int) -> Tensor:
    """MX scales come flat, in tiles of 128 rows by 4 blocks. A tile has its rows 0, 32, 64, 96, 1, 33..."""
    down, across = _count(rows, BLOCK), _count(k, BLOCK)
    if scale.numel() != (size := down * across * BLOCK * _PADDING):
        raise Error(
            f"`{name}` has shape {tuple(scale.shape)}: pass MX scales as torch does, {size} swizzled values "
            "for this one, or as (M, K / 32) and (K / 32, N)"
        )
    tiles = scale.view(torch.uint8).reshape(down, across, 32, 4, _PADDING).permute(0, 3, 2, 1, 4)
    return tiles.reshape(down * BLOCK, across * _PADDING)[:rows, : _count(k, MX_BLOCK)].view(scale.dtype)


def _count(extent: int, size: int) -> int:
    return (extent + size - 1) // size


def _padded(blocks: int) -> int:
    return _count(blocks, _PADDING) * _PADDING
