"""`gemm` and `grouped_gemm`."""

import functools
from typing import Any

import numpy as np

from ..errors import Error
from ..ir import ceil_div
from ..kernels.gemm import GemmSpec
from ..runtime.arrays import CPU, Array, Shape, dtype_name
from . import narrow, parts
from .dispatch import kernel_for
from .parts import PackedWeight, Scale, Weight
from .plan import Plan
from .program import Operation


class _Default(str):
    """An `out_dtype` that the caller did not choose, and that `out` therefore overrules."""


_BFLOAT16 = _Default("bfloat16")


def gemm(
    a: Any,
    b: Any,
    scale_a: Any = None,
    scale_b: Any = None,
    *,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    out_dtype: Any = _BFLOAT16,
    accumulate: str = "precise",
    out: Any = None,
) -> Any:
    """`activation((a * scale_a) @ (b * scale_b).T + bias) + residual`, for `a` (M, K) and `b` (N, K).

    Each may also be a batch. `activation` is "relu", "gelu", "gelu_tanh" or "silu".

    Takes NumPy, torch, TVM and other DLPack arrays, runs where they live and on the caller's stream, and
    returns the same kind. A scale is float32, and its shape says what it covers: a scalar the whole operand;
    (rows,) or (rows, 1) a row; (rows, ⌈K/128⌉) a 1×128 block; (⌈rows/128⌉, ⌈K/128⌉) a 128×128 block.
    MX scales are float8_e8m0fnu, of shape (rows, ⌈K/32⌉). `b` may also be a narrow weight, or what
    `pack_weight` made of one: see docs/weights.md.
    `accumulate="fast"` lets the tensor cores keep the whole sum, which costs accuracy when K is long.
    """
    chosen = None if out_dtype is _BFLOAT16 else out_dtype
    arrays, options = (a, b, scale_a, scale_b, bias, out, residual), (chosen, accumulate, activation)
    return parts.call(_gemm, arrays, options)


def grouped_gemm(
    a: Any,
    b: Any,
    scale_a: Any = None,
    scale_b: Any = None,
    *,
    offsets: Any = None,
    counts: Any = None,
    expected_rows: int | None = None,
    bias: Any = None,
    out_dtype: Any = _BFLOAT16,
    accumulate: str = "precise",
    out: Any = None,
) -> Any:
    """One `gemm` for each of the G matrices of `b` (G, N, K), as in a mixture of experts. Give one of:

    `offsets`, int32 (G + 1,): `a` is (M, K), and group g has its rows offsets[g] to offsets[g + 1].
    `counts`, int32 (G,): `a` is (G, M, K), and group g has the first counts[g] rows of a[g].

    Both are read on the device, so the host waits for nothing. Rows in no group are not written.
    `expected_rows` is the size of a typical group, and only guides the choice of kernel.
    """
    chosen = None if out_dtype is _BFLOAT16 else out_dtype
    arrays = (a, b, scale_a, scale_b, bias, out, offsets, counts)
    return parts.call(_grouped_gemm, arrays, (chosen, accumulate, expected_rows))


@Operation
def _gemm(
    plan: Plan,
    a: Array,
    b: Weight,
    scale_a: Scale,
    scale_b: Scale,
    bias: Array | None,
    out: Array | None,
    residual: Array | None,
    out_dtype: Any,
    accumulate: str,
    activation: str | None,
) -> Array:
    dtype = _result_dtype(out_dtype, out)
    inputs = narrow.check(
        plan, a, b, scale_a, scale_b, bias, dtype, accumulate, "batched" if a.ndim == 3 else "plain"
    )
    inputs = inputs.activated(activation, residual).legal(plan).in_place(plan)
    destination, result = plan.output(out, inputs.out_shape, dtype)
    if result.size:
        plan.launch(kernel_for(inputs.spec, a.shape[-2], plan.target), *inputs.packed(plan), destination)
    return result


@Operation
def _grouped_gemm(
    plan: Plan,
    a: Array,
    b: Weight,
    scale_a: Scale,
    scale_b: Scale,
    bias: Array | None,
    out: Array | None,
    offsets: Array | None,
    counts: Array | None,
    out_dtype: Any,
    accumulate: str,
    expected_rows: int | None,
) -> Array:
    rows = offsets or counts
    if rows is None or (offsets and counts):
        raise Error("pass either `offsets`, for `a` of shape (M, K), or `counts`, for `a` of shape (G, M, K)")
    if not (expected_rows is None or (isinstance(expected_rows, int | np.integer) and expected_rows >= 0)):
        raise Error(f"`expected_rows` is {expected_rows!r}, but must be a number of rows or None")
    dtype = _result_dtype(out_dtype, out)
    inputs = narrow.check(
        plan, a, b, scale_a, scale_b, bias, dtype, accumulate, "masked" if counts else "contiguous"
    ).legal(plan)
    spec = inputs.spec
    if spec.scale_a == "128x128":
        raise Error("a grouped GEMM takes no 128x128 scales for `a`: use row or 1x128 scales")
    rows.require_dtype("int32")
    rows.require_shape((spec.groups + bool(offsets),))

    destination, result = plan.output(out, inputs.out_shape, dtype, keep=True)
    if result.size == 0 or spec.groups == 0:
        return result
    if plan.device == CPU:
        arrays = (*(inputs.stored or [inputs.b]), inputs.scale_a, inputs.scale_b, inputs.bias)
        loop = functools.partial(_loop_over_groups, spec, inputs.b.shape[1:], [x is not None for x in arrays])
        plan.launch(loop, rows, destination, inputs.a, *filter(None, arrays))
        return result
    if expected_rows is None:
        expected_rows = a.shape[-2] if counts else ceil_div(a.shape[0], spec.groups)
    kernel = kernel_for(spec, expected_rows, plan.target)
    plan.launch(kernel, *inputs.packed(plan), plan.packed(rows), destination)
    return result


def _loop_over_groups(
    spec: GemmSpec, shape: Shape, present: list[bool], rows: Any, out: Any, a: Any, *others: np.ndarray
) -> None:
    """The CPU can read `rows` at no cost, so it needs no kernel of its own, and can check them."""
    m, masked = a.shape[-2], spec.grouping == "masked"
    if rows.min() < 0 or rows.max() > m or not (masked or (np.diff(rows) >= 0).all()):
        name, rule = ("counts", "lie") if masked else ("offsets", "not fall, and must lie")
        raise Error(f"`{name}` is {rows}, but must {rule} between 0 and M = {m}")
    given = iter(others)
    *weights, scale_a, scale_b, bias = (next(given) if there else None for there in present)

    def part(x: np.ndarray | None, index: Any, kind: str = "row") -> np.ndarray | None:
        return x if x is None or kind == "tensor" else x[index]

    for group in range(spec.groups):
        mine = np.s_[group, : rows[group]] if masked else np.s_[rows[group] : rows[group + 1]]
        b = [*(part(x, group) for x in weights), part(scale_b, group, spec.scale_b)]
        weight, scale = (PackedWeight(shape, spec.weight, tuple(b)), None) if spec.weight else b
        options = {"bias": part(bias, group), "accumulate": spec.accumulate, "out": out[mine]}
        gemm(a[mine], weight, part(scale_a, mine, spec.scale_a), scale, **options)


def _result_dtype(out_dtype: Any, out: Array | None) -> str:
    if out_dtype is not None:
        return dtype_name(out_dtype)
    return "bfloat16" if out is None else out.dtype
