"""`pack_weight`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import tvm_ffi
from tvm.target import Target

from ..errors import Error
from ..hardware import targets
from ..hardware.formats import E2M1, E8M0
from ..hardware.targets import Feature
from ..ir import bits
from ..kernels.weights import FOLDED_SCALES, Layout, extremes_func, pack_func, rebase_func
from ..runtime.arrays import Array, dtype_name
from ..runtime.cache import Kernel
from . import narrow, operands, parts
from .operands import FLOATS, FNUZ, HALVES, INT8, OCP, padded_k
from .parts import PackedWeight, Scale, Scales
from .plan import Plan
from .program import Operation
from .quantize import INT4

_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int8": (-128, 127), "uint8": (0, 255)}
_EXACT_IN_FP8, _EXACT_IN_HALVES = 16, 256  # e4m3 and bfloat16 hold every integer up to these
_NATIVE_MX = Feature.TCGEN05 | Feature.MMA_F8F6F4 | Feature.MFMA_SCALE


def pack_weight(
    q: Any, scale: Any, zero: Any = None, *, activations: Any = "bfloat16", target: str | Target | None = None
) -> PackedWeight:
    """The weight `(q - zero) * scale`, laid out once for `gemm`, `grouped_gemm` and `swiglu_gemm`.

    `q` is (N, K) or (G, N, K), of FP8, FP6, FP4 or integers, with scales as `quantize` gives them. `zero` is
    for integers, and is shaped as their scales. The layout suits `activations` of that dtype, on `target`: by
    default the device of `q`. docs/weights.md has the rest.
    """
    activations = dtype_name(activations)
    if activations not in (*HALVES, *OCP, *FNUZ):
        raise Error(f"`activations` is {activations}, but must be one of {', '.join((*HALVES, *OCP, *FNUZ))}")
    name = None if target is None else targets.architecture(targets.target(target)).name
    options = name, *_integers(q, zero)
    spec, shape, *arrays = parts.call(_pack, (q, scale, zero), (activations, *options))
    if spec and spec.layout is Layout.INDEXED_QUADS and _extremes(arrays.pop())[1] >= len(FOLDED_SCALES):
        spec, shape, *arrays = parts.call(_pack, (q, scale, zero), ("bfloat16", *options))
    return PackedWeight(shape, spec, tuple(arrays) if spec else (q, *(arrays or [scale])))


@Operation
def _pack(
    plan: Plan,
    q: Array,
    scale: Scale,
    zero: Array | None,
    activations: str,
    target: str | None,
    dtype: str | None,
    reach: float,
) -> tuple[Any, ...]:
    """`dtype` and `reach` are those of `_integers`. `INDEXED_QUADS` adds the spread of rows' scales."""
    if not isinstance(q, Array) or q.ndim not in (2, 3):
        raise Error(
            f"`q` is {q if isinstance(q, PackedWeight) else q.shape}: pass an (N, K) or (G, N, K) array"
        )
    if zero is not None and dtype is None:
        raise Error(f"`q` is {q.dtype}, and only integers have zero points: leave `zero` out")
    if q.dtype in FLOATS:
        raise Error(f"`q` is {q.dtype}: `quantize` it first, and pass both results")
    machine = targets.architecture(plan.target if target is None else targets.target(target))
    q = replace(q, dtype=dtype, bytewise=True) if dtype and (q.bytewise or q.dtype in INT8) else q
    if activations not in HALVES and dtype is None and not isinstance(scale, Scales):
        is_mx = scale is not None and scale.dtype == E8M0.dtype
        if machine.features & _NATIVE_MX if is_mx else bits(q.dtype) == 8 and operands.fits(scale, q):
            if scale and is_mx:
                scale.require_shape(operands.scale_shapes(q.shape)["1x32"])
            return None, q.shape
    if activations == E2M1.dtype and narrow.is_native_nvfp4(machine, q, scale):
        assert isinstance(scale, Scales)
        return None, q.shape, narrow.unsigned(plan, scale.blocks), _own(plan, scale.tensor)
    rows = narrow.in_rows(plan, q, scale, zero)
    (words, *groups, coarse), (*lead, n, k) = rows.arrays, q.shape
    assert rows.spec
    is_fp4 = q.dtype == E2M1.dtype
    if is_fp4 and rows.spec.scale == E8M0.dtype and activations in OCP and q.size:
        layout = Layout.INDEXED_QUADS
    elif narrow.takes_fp8(rows.spec, activations) and reach <= _EXACT_IN_FP8:
        layout = Layout.QUADS
    else:
        layout = Layout.SPREAD_PAIRS if is_fp4 and activations != "float16" else Layout.PAIRS
    spec = replace(rows.spec, bits=bits(rows.spec.dtype), layout=layout)
    packed = plan.empty((*lead, *spec.words_shape(n, padded_k(k))), "uint32", "words")

    def launch(define: Any, specs: tuple[Any, ...], *arrays: Array) -> None:
        batched = [x.view((math.prod(lead), *x.shape[len(lead) :])) for x in arrays]
        plan.launch(Kernel(define, (*specs, n, padded_k(k))), *batched)

    if packed.size:
        launch(pack_func, (rows.spec, spec), words, packed)
    if layout is not Layout.INDEXED_QUADS:
        return spec, q.shape, packed, *groups, coarse and _own(plan, coarse)
    top, spread, rest = (plan.empty((*lead, n), x, "scale") for x in ("int32", "int32", "float32"))
    folded = plan.empty(groups[0].shape, "uint32", "scale")
    launch(extremes_func, (rows.spec,), words, groups[0], top, spread)
    launch(rebase_func, (spec,), groups[0], top, folded, rest)
    return spec, q.shape, packed, folded, None, rest, spread


def _own(plan: Plan, scale: Array) -> Array:
    """A copy, as the caller may change its own."""
    copy = plan.empty(scale.shape, scale.dtype, "scale")
    plan.copy(scale, copy)
    return copy


def _integers(q: Any, zero: Any) -> tuple[str | None, float]:
    """The narrowest type that holds an integer `q`, and how far from zero `q - zero` can then be.

    Torch has no 4-bit integers, so the values decide. This is the one step that waits for the device.
    """
    given = dtype_name(getattr(q, "dtype", ""))
    if given not in _RANGES:
        return None, 0
    low, high = _RANGES[given] if given in INT4 else _extremes(q)
    dtype = next(name for name, (least, most) in _RANGES.items() if least <= low and high <= most)
    dtype = dtype if dtype in INT4 else given
    first, last = _extremes(0 if zero is None else zero)
    reach = max(_RANGES[dtype][1] - first, last - _RANGES[dtype][0])
    if not reach <= _EXACT_IN_HALVES:
        raise Error(
            f"`zero` runs from {first} to {last}: pass whole numbers in the range of `q`, {_RANGES[dtype]}"
        )
    return dtype, reach


def _extremes(x: Any) -> tuple[float, float]:
    """The least and the greatest of some whole numbers."""
    if not hasattr(x, "min"):
        x = x.numpy() if isinstance(x, tvm_ffi.Tensor) else np.asarray(x)
    if 0 in x.shape:
        return 0, 0
    if "int" not in dtype_name(x.dtype) and ("float" not in dtype_name(x.dtype) or (x % 1 != 0).any()):
        raise Error(
            "`zero` must hold whole numbers, or `q - zero` would be rounded: round it, or `dequantize` `q`"
        )
    return float(x.min()), float(x.max())
