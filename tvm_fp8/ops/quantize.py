"""`quantize` and `dequantize`."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from tvm import tirx

from ..errors import Error
from ..hardware.formats import E2M1, E4M3, E8M0, FORMATS, SUB_BYTE
from ..ir import bits, ceil_div
from ..kernels import scaling
from ..kernels.gemm import BLOCK
from ..kernels.scaling import ScalingSpec
from ..runtime.arrays import ALIGNMENT, CPU, Array, Shape, dtype_name
from ..runtime.cache import Kernel
from ..schedule import blockwise
from ..schedule.reductions import MOST_ELEMENTS
from ..schedule.row_kernel import RowConfig
from . import parts, sub_byte
from .operands import FLOATS, INT8, pitched, reject_swizzled, tensor_scale_shapes
from .parts import PackedWeight, Scale, Scales
from .plan import Plan
from .program import Operation
from .unpacking import unpacked

ROW = (1, -1)
MX = (1, 32)
NVFP4 = (1, 16)
BLOCKS = ((1, BLOCK), (BLOCK, BLOCK), (1, 64), MX, NVFP4)
INT4 = ("int4", "uint4")
NARROW = (*(dtype for dtype, fmt in FORMATS.items() if fmt.signed), "int4")

_ONLY_FOR = {NVFP4: E2M1.dtype, (1, 64): "int4"}
_SHORT_BLOCK = 64

_CHUNK = 4096  # of a row that shares its scale with more than itself, or is too long for registers
_GEMM_RANKS = (2, 3)
_WHOLE_BYTES = 4  # this many packed FP6 or FP4 values


def quantize(
    x: Any,
    dtype: Any = "float8_e4m3fn",
    block: tuple[int, int] | None = None,
    *,
    power_of_two: bool = False,
    transpose: bool = False,
) -> tuple[Any, Any]:
    """Returns `(q, scale)` with `x ≈ q * scale`, where a scale is a block's largest magnitude over `dtype`'s.

    `block` is None (one scale), (1, -1) (one a row), (1, 128), (128, 128), or (1, 32) for the MX formats,
    whose scales are float8_e8m0fnu. FP4 in blocks of (1, 16) is NVFP4, and its `scale` is a pair. "int4" has
    float32 scales, also for (1, 64) and (1, 32). `power_of_two` rounds scales up to powers of two.
    `transpose` quantizes the transpose of the last two axes. docs/quantize.md has the rest.
    """
    block = tuple(block) if isinstance(block, list) else block
    name = dtype_name(dtype).removesuffix("_x2")  # torch's FP4 counts in pairs
    result = _quantize((x,), (name, block, power_of_two, transpose, isinstance(x, np.ndarray)))
    return result if len(result) == 2 else (result[0], result[1:])


def dequantize(q: Any, scale: Any = None, *, out_dtype: Any = "float32") -> Any:
    """`q * scale`, multiplied in float32. The scale's shape says which elements share one.

    What `pack_weight` made holds its own scales.
    """
    if isinstance(q, PackedWeight) and scale is not None:
        raise Error("a packed weight holds its scales: leave `scale` out")
    if isinstance(q, PackedWeight) and q.spec is None:
        q, first, *second = q.arrays
        scale = Scales(first, *second) if second else 1.0 if first is None else first
    return parts.call(_dequantize, (q, scale), (dtype_name(out_dtype),))


@Operation
def _quantize(
    plan: Plan, x: Array, dtype: str, block: Any, power_of_two: bool, transpose: bool, bytewise: bool
) -> tuple[Array, ...]:
    x.require_dtype(*FLOATS)
    if dtype not in NARROW:
        raise Error(f"cannot quantize to {dtype}: use one of {', '.join(NARROW)}")
    if block not in (None, ROW, *BLOCKS):
        raise Error(f"`block` is {block!r}: use None, {', '.join(map(str, (ROW, *BLOCKS)))}")
    if _ONLY_FOR.get(block, dtype) != dtype or (block == NVFP4 and power_of_two):
        raise Error(f"blocks of {block} are for {_ONLY_FOR[block]}, NVFP4's with no `power_of_two`: use {MX}")
    if x.ndim < (axes := 2 if transpose or block == (BLOCK, BLOCK) else int(block is not None)):
        raise Error(f"`x` has shape {x.shape}, but needs {axes} axes for this: reshape it")
    x = x.T if transpose else x
    low_first = x.low_first and dtype == E2M1.dtype
    q = plan.empty(x.shape, "int8" if dtype == "int4" and not bytewise else dtype, "q")
    narrow_scales = {MX: E8M0.dtype, NVFP4: E4M3.dtype} if dtype in FORMATS else {}
    scale = _new_scale(plan, x.shape, block, narrow_scales.get(block, "float32"))
    column_major = x.ndim > 1 and not x.packed and x.T.packed
    x = x if column_major else plan.packed(x)
    if block is None and not column_major:
        x = x.view(_reshaped_freely(x.shape))
    batch, rows, columns = _as_matrices(x.shape)
    spec = ScalingSpec(
        columns,
        (1, columns) if block in (None, ROW) else (int(block[0]), int(block[1])),
        x.dtype,
        dtype,
        scale.dtype,
        bool(power_of_two) or scale.dtype == E8M0.dtype,
        batch != 1,
        column_major,
        _is_spread(q, bytewise),
        block == NVFP4,
    )
    source = x.view((batch, columns, rows) if column_major else (batch, rows, columns))
    codes = q.view((batch, rows, columns), dtype="uint8" if spec.spread else q.dtype)
    in_registers = 0 < columns <= MOST_ELEMENTS and not column_major
    tensor = [plan.empty((), "float32", "scale")] if spec.two_levels else []
    for whole in tensor:
        _find_scales(plan, _in_chunks(spec), source, whole, codes.shape)
    if block in BLOCKS or (block == ROW and in_registers):
        scales = _by_block(scale, codes, spec), *(whole.view((1,)) for whole in tensor)
        _launch(plan, scaling.quantize_func, spec, source, *scales, codes)
    elif scale.size:
        spec = _in_chunks(spec)
        _find_scales(plan, spec, source, scale, codes.shape)
        _launch(plan, scaling.divide_func, spec, source, _by_block(scale, codes, spec), codes)
    return sub_byte.exchanged(plan, q) if low_first else q, scale, *tensor


def _find_scales(plan: Plan, spec: ScalingSpec, x: Array, scale: Array, shape: Shape) -> None:
    """In a pass of their own, since each covers more than one block of threads can hold."""
    maxima = plan.empty(_block_counts(shape, spec.block), "uint32", "maxima")
    _launch(plan, scaling.peaks_func, spec, x, maxima)
    finish = Kernel(_scales_kernel, (spec.narrow, spec.power_of_two, spec.two_levels, plan.device != CPU))
    count = maxima.size // scale.size
    rows = plan.packed(maxima.view((scale.size, count)), (scale.size, max(count, 1)))  # of nothing: zero
    plan.launch(finish, rows, scale.view((scale.size,)))


@Operation
def _dequantize(plan: Plan, q: Array | PackedWeight, scale: Scale, out_dtype: str) -> Array:
    if out_dtype not in FLOATS:
        raise Error(f"cannot dequantize to {out_dtype}: use one of {', '.join(FLOATS)}")
    if isinstance(q, PackedWeight):
        return unpacked(plan, q, out_dtype)
    blocks, tensor = scale if isinstance(scale, Scales) else (scale, None)
    return dequantized(plan, q, blocks, tensor, out_dtype)


def dequantized(plan: Plan, q: Array, scale: Array | None, tensor: Array | None, out_dtype: str) -> Array:
    """`tensor` is a second scale, for all of `q` or for each of its matrices."""
    q.require_dtype(*NARROW, *INT4[1:], *INT8)
    if scale is None:
        raise Error("`scale` is None: pass the scales that `quantize` gave, or 1.0")
    scale.require_dtype("float32", E8M0.dtype, *([E4M3.dtype] if q.dtype == E2M1.dtype else []))
    reject_swizzled(scale, q)
    if q.ndim > 1 and scale.shape == q.shape[:-1]:
        scale = scale.view((*scale.shape, 1), (*scale.strides, 0))
    block = _block_of(scale, q)
    if tensor is not None:
        tensor.require_dtype("float32")
        tensor.require_shape(*(tensor_scale_shapes(q) if block else [(), (1,)]))
    q = sub_byte.in_tvm_order(plan, q) if q.dtype in SUB_BYTE else q
    spread = _is_spread(q, q.bytewise)
    x = plan.empty(q.shape, out_dtype)
    shape = _as_matrices(_reshaped_freely(q.shape) if block is None else q.shape)
    spec = ScalingSpec(shape[-1], block or ROW, out_dtype, q.dtype, scale.dtype, batched=shape[0] != 1)
    spec = replace(spec if block in BLOCKS else _in_chunks(spec), spread=spread, two_levels=bool(tensor))
    if not scale.aligned or not _merges_into_one_batch(scale):
        scale = plan.packed(scale)
    codes = plan.packed(q).view(shape, dtype="uint8" if spread else q.dtype)
    scales = [_by_block(scale, codes, spec), *([plan.packed(tensor).view((tensor.size,))] if tensor else [])]
    _launch(plan, scaling.dequantize_func, spec, codes, *scales, x.view(shape))
    return x


def _launch(
    plan: Plan, define: Callable[[ScalingSpec], tirx.PrimFunc], spec: ScalingSpec, *arrays: Array
) -> None:
    (matrix, scales, *_), (height, width) = arrays, spec.block
    short = spec.block in BLOCKS and height == 1 and width <= _SHORT_BLOCK
    alike = all(x.ndim > 1 or x.size == 1 for x in arrays)  # no matrix has a second scale of its own
    if short and alike and spec.columns % width == 0 and scales.packed and not spec.column_major:
        # Threads take blocks that lie one below the other. Blocks this short must be neighbours in memory.
        spec = replace(spec, columns=width, batched=False)
        arrays = tuple(
            x.view((1, scales.size, 1 if x is scales else width)) if x.ndim > 1 else x for x in arrays
        )
    if matrix.size:
        plan.launch(kernel(define, spec, plan.device != CPU), *arrays)


def kernel(define: Callable[[ScalingSpec], tirx.PrimFunc], spec: ScalingSpec, on_gpu: bool) -> Kernel:
    """A block that spans its row may be widened at will, and is, to what the threads hold between them."""
    # A column-major input is read an element at a time anyway, so its vectors suit the stores.
    itemsize = 1 if spec.column_major else np.dtype(spec.wide).itemsize
    vector = math.gcd(spec.columns, ALIGNMENT // itemsize)
    config = blockwise.heuristic(math.prod(spec.block), vector, spec.column_major)
    spec = replace(spec, block=(spec.block[0], config.size // spec.block[0]))
    return Kernel(_blockwise_kernel, (define.__name__, spec, config if on_gpu else None))


def _blockwise_kernel(define: str, spec: ScalingSpec, config: RowConfig | None) -> tirx.PrimFunc:
    func = getattr(scaling, define)(spec)
    if config:
        return blockwise.schedule_gpu(func, config)
    # TVM counts bits to vectorise a reinterpretation, so it would see 12 bytes in 16 FP6 codes.
    return blockwise.schedule_cpu(func, vectorize=not spec.spread)


def _scales_kernel(narrow: str, power_of_two: bool, two_levels: bool, on_gpu: bool) -> tirx.PrimFunc:
    return blockwise.schedule_rows(scaling.scales_func(narrow, power_of_two, two_levels), on_gpu)


def _in_chunks(spec: ScalingSpec) -> ScalingSpec:
    """Blocks that are only units of work, since many have one scale."""
    if spec.column_major:
        return replace(spec, block=(1, BLOCK))
    return replace(spec, block=(1, max(min(spec.columns, _CHUNK), 1)))


def _is_spread(q: Array, bytewise: bool) -> bool:
    """NumPy gives every FP6 or FP4 value a byte. Other libraries pack them."""
    if bits(q.dtype) == 8:
        return False
    if not bytewise and q.dtype in INT4:
        raise Error(f"`{q.name}` is {q.dtype}, which only NumPy may have: pass its values as int8")
    if not bytewise and (q.shape or (1,))[-1] % _WHOLE_BYTES:
        raise Error(
            f"rows of packed {q.dtype} must fill whole bytes: pad them to a multiple of {_WHOLE_BYTES}"
        )
    return bytewise


def _scale_shape(shape: Shape, block: Any) -> Shape:
    if block is None:
        return ()
    return (*shape[:-1], 1) if block == ROW else _block_counts(shape, block)


def _block_counts(shape: Shape, block: tuple[int, int]) -> Shape:
    sizes = ((1,) * len(shape) + block)[-len(shape) :]
    return tuple(int(ceil_div(extent, size)) for extent, size in zip(shape, sizes, strict=True))


def _new_scale(plan: Plan, shape: Shape, block: Any, dtype: str) -> Array:
    logical = _scale_shape(shape, block)
    if block != (1, BLOCK) or len(shape) not in _GEMM_RANKS or not math.prod(logical):
        return plan.empty(logical, dtype, "scale")
    storage, strides = pitched(logical)
    return plan.empty(storage, "float32", "scale").view(logical, strides)


def _block_of(scale: Array, q: Array) -> Any:
    """Where a shape fits several blocks, they mean the same."""
    if scale.size == 1:
        return None
    blocks = [block for block in (ROW, *BLOCKS) if q.ndim >= 1 + (block[0] > 1)]
    blocks = [x for x in blocks if x not in _ONLY_FOR or (_ONLY_FOR[x] in FORMATS) == (q.dtype in FORMATS)]
    for block in blocks:
        if scale.shape == _scale_shape(q.shape, block):
            return block
    choices = "".join(f", or {_scale_shape(q.shape, block)} for blocks of {block}" for block in blocks)
    raise Error(f"`scale` has shape {scale.shape}, which does not fit `q` {q.shape}: pass a scalar{choices}")


def _as_matrices(shape: Shape) -> tuple[int, int, int]:
    *lead, rows, columns = (1, 1, *shape)
    return math.prod(lead), rows, columns


def _reshaped_freely(shape: Shape) -> Shape:
    """With one scale the shape means nothing, so many shapes can share one kernel."""
    size = math.prod(shape)
    columns = math.gcd(size, _CHUNK)
    if columns < BLOCK and shape and size:
        columns = shape[-1]
    return size // columns, columns


def _merges_into_one_batch(scale: Array) -> bool:
    lead = [(n, step) for n, step in zip(scale.shape[:-2], scale.strides, strict=False) if n > 1]
    return all(outer == n * step for (_, outer), (n, step) in pairwise(lead))


def _by_block(scale: Array, q: Array, spec: ScalingSpec) -> Array:
    """The scales as a kernel indexes them: one a block of the 3-D `q`, repeated where they are shared."""
    axes = list(zip((1, 1, *scale.shape), (0, 0, *scale.strides), strict=True))
    batch = next((step for n, step in reversed(axes[:-2]) if n > 1), 0)
    strides = (batch, *(step if n > 1 else 0 for n, step in axes[-2:]))
    return scale.view(_block_counts(q.shape, spec.block), strides)
