"""Checks the arguments of a GEMM, and lays them out as `gemm_func` wants them."""

import math
import warnings
from dataclasses import dataclass, replace
from itertools import product

from ..errors import Error
from ..hardware.formats import E2M1, E8M0, SUB_BYTE
from ..hardware.targets import Feature, architecture
from ..ir import ceil_div
from ..kernels.gemm import (
    ACTIVATIONS,
    BLOCK,
    COMPACT,
    MX_BLOCK,
    ROW_ALIGNMENT,
    SCALE_PITCH,
    GemmSpec,
    Grouping,
    Order,
    Scale,
)
from ..kernels.weights import HALVES
from ..runtime.arrays import Array, Shape
from . import sub_byte
from .plan import Plan

FP8 = ("float8_e4m3fn", "float8_e5m2")
FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")
INT8 = ("int8", "uint8")
FLOATS = (*HALVES, "float32")

OCP = (*FP8, *SUB_BYTE)

# (a's dtypes, b's dtypes)
OPERAND_FAMILIES = ((OCP, OCP), (FNUZ, FNUZ), (INT8, INT8), *(((x,), (*FP8, x)) for x in HALVES))
ACCUMULATE_MODES = ("precise", "fast")
K_STEP = 16  # K is padded with zeros to a multiple of this: TMA's rows start on 16-byte boundaries

_PAIRS = {pair for family in OPERAND_FAMILIES for pair in product(*family)}
_MOST_PLANNED_BATCH = 256  # any larger batch fills the device as well


@dataclass(frozen=True)
class Operands:
    """The inputs of a GEMM, checked. A scale is None or has one of the shapes of `scale_shapes`."""

    spec: GemmSpec
    a: Array
    b: Array
    scale_a: Array | None
    scale_b: Array | None
    bias: Array | None
    residual: Array | None = None
    stored: tuple[Array | None, ...] = ()  # what a `weight` is decoded from, or the block scales of `nvfp4`

    @property
    def out_shape(self) -> Shape:
        return (*self.a.shape[:-1], self.spec.n)

    def legal(self, plan: Plan) -> "Operands":
        """With operands of types that the device can multiply."""
        a, b = self.a, self.b
        if a.dtype == b.dtype == E2M1.dtype and b.low_first and not a.bytewise:
            # Two operands that are misread alike have the same product, so the weight needs no copy.
            a, b = (replace(x, low_first=not x.low_first) for x in (a, b))
        a, b = (sub_byte.legal(plan, x) for x in (a, b))
        return replace(self, spec=replace(self.spec, a_dtype=a.dtype, b_dtype=b.dtype), a=a, b=b)

    def activated(self, activation: str | None, residual: Array | None) -> "Operands":
        """With the rest of the epilogue."""
        if activation not in (None, *ACTIVATIONS):
            raise Error(
                f"`activation` is {activation!r}, but must be None or one of {', '.join(ACTIVATIONS)}"
            )
        if (activation or residual) and self.spec.out_dtype == "int32":
            raise Error("an activation or a residual is computed in float32: choose a float `out_dtype`")
        if residual is not None:
            residual.require_dtype(*FLOATS)
            residual.require_shape(self.out_shape)
        spec = replace(self.spec, activation=activation, residual=residual.dtype if residual else None)
        return replace(self, spec=spec, residual=residual)

    def in_place(self, plan: Plan) -> "Operands":
        """With the strides of each operand that TMA can read as it lies, though it is not compact."""
        spec, has = self.spec, architecture(plan.target).has
        same_width = self.a.itemsize == self.b.itemsize and spec.scale_a != "1x32"
        tiled = has(Feature.WGMMA) or (has(Feature.TCGEN05) and spec.a_dtype not in INT8)
        if not (
            tiled and same_width and spec.a_dtype in (*FP8, *INT8, *HALVES) and spec.b_dtype not in SUB_BYTE
        ):
            return self
        return replace(
            self,
            spec=replace(spec, a_order=_order(self.a, spec.k, True), b_order=_order(self.b, spec.k, False)),
        )

    def packed(self, plan: Plan) -> list[Array]:
        """The kernel's first arguments. Whatever is not as it wants is copied."""
        spec = self.spec
        arguments = [
            plan.packed(x, (*x.shape[:-1], spec.k)) if order == COMPACT else _as_stored(x, order)
            for x, order in [(self.a, spec.a_order), *([] if spec.weight else [(self.b, spec.b_order)])]
        ]
        arguments += [plan.packed(x) for x in self.stored if x is not None]
        for scale, kind in ((self.scale_a, spec.scale_a), (self.scale_b, spec.scale_b)):
            if scale is not None:
                arguments.append(_packed_scale(plan, scale, kind))
        return arguments + [plan.packed(x) for x in (self.bias, self.residual) if x is not None]


def check(
    a: Array,
    b: Array | None,
    scale_a: Array | None,
    scale_b: Array | None,
    bias: Array | None,
    out_dtype: str,
    accumulate: str,
    grouping: Grouping,
) -> Operands:
    b = _check_factors(a, b, grouping)
    if accumulate not in ACCUMULATE_MODES:
        raise Error(f"`accumulate` is {accumulate!r}, but must be 'precise' or 'fast'")
    n, k = b.shape[-2:]
    if scale_b is not None and n > 1 and scale_b.shape in _ambiguous(b.shape):
        warnings.warn(
            f"`scale_b` has shape {scale_b.shape}, which is taken as {_ambiguous(b.shape)[scale_b.shape]}: "
            f"for a scale a row of `b`, pass {(*b.shape[:-1], 1)}",
            RuntimeWarning,
            stacklevel=1,
        )
    kind_a, scale_a = classify(scale_a, a, ("row", "1x128", "128x128"))
    kind_b, scale_b = classify(scale_b, b, ("row", "128x128", "1x128"))
    if "1x32" in (kind_a, kind_b) and (kind_a != kind_b or a.dtype not in OCP):
        raise Error("MX scales go on both operands, or on `b` alone: `quantize` with block=(1, 32)")

    if k == 0:  # the sum is zero, even where a scale is infinite
        kind_a, scale_a, kind_b, scale_b = "none", None, "none", None

    integers = a.dtype in INT8
    if bias is not None:
        bias.require_dtype(*FLOATS, *(("int32",) if integers else ()))
        bias.require_shape((n,), b.shape[:-1])
        bias = bias.broadcast(b.shape[:-1])
    exact = integers and scale_a is None and scale_b is None and (bias is None or bias.dtype == "int32")
    if out_dtype not in (results := (*FLOATS, *FP8, *FNUZ, *(("int32",) if exact else ()))):
        raise Error(f"the result cannot be {out_dtype}: with these arguments it can be {', '.join(results)}")

    spec = GemmSpec(
        n=n,
        k=padded_k(k),
        a_dtype=a.dtype,
        b_dtype=b.dtype,
        out_dtype=out_dtype,
        scale_a=kind_a,
        scale_b=kind_b,
        bias=None if bias is None else bias.dtype,
        accumulate=accumulate,
        grouping=grouping,
    )
    if grouping == "batched":
        spec = replace(spec, groups=min(1 << (b.shape[0] - 1).bit_length(), _MOST_PLANNED_BATCH))
    elif grouping != "plain":
        spec = replace(spec, groups=b.shape[0])
    return Operands(spec, a, b, scale_a, scale_b, bias)


def _order(x: Array, k: int, any_rows: bool) -> Order:
    """With `any_rows`, the kernel serves every number of rows, so its pitch may not depend on that."""
    if x.packed or not x.aligned or x.shape[-1] != k or min(x.shape[-2:]) < 2:
        return COMPACT
    transposed, unit = x.strides[-1] != 1, ROW_ALIGNMENT // x.itemsize
    stored = x.T if transposed else x
    pitch, least = stored.strides[-2], ceil_div(stored.shape[-1], unit) * unit
    order = Order(transposed, None if pitch == least else pitch)
    regular = pitch >= least and pitch % unit == 0 and stored.has_strides(_as_stored(x, order).strides)
    usable = not transposed or (x.dtype in HALVES and not (any_rows and order.pitch))
    return order if regular and usable else COMPACT


def _as_stored(x: Array, order: Order) -> Array:
    stored = x.T if order.transposed else x
    pitch = stored.strides[-2]
    return stored.view(stored.shape, (*(pitch * stored.shape[-2] for _ in stored.shape[:-2]), pitch, 1))


def padded_k(k: int) -> int:
    return int(max(ceil_div(k, K_STEP), 1) * K_STEP)


def scale_shapes(operand: Shape) -> dict[Scale, Shape]:
    """The shape of each kind of scale, for an operand of shape (..., rows, K)."""
    *lead, rows, k = operand
    return {
        "tensor": (1,),
        "row": (*lead, rows),
        "1x128": (*lead, rows, ceil_div(k, BLOCK)),
        "128x128": (*lead, ceil_div(rows, BLOCK), ceil_div(k, BLOCK)),
        "1x32": (*lead, rows, ceil_div(k, MX_BLOCK)),
    }


def tensor_scale_shapes(q: Array) -> list[Shape]:
    """Of the second of a pair of scales: one for all of `q`, or one a matrix."""
    lead = q.shape[:-2]
    return [(), (1,), lead, (*lead, 1), (*lead, 1, 1)]


def pitched(shape: Shape) -> tuple[Shape, Shape]:
    """How 1x128 scales of this shape are stored: the storage's shape, and their strides in it."""
    *lead, rows, blocks = shape
    pitch = ceil_div(rows, SCALE_PITCH) * SCALE_PITCH
    return (*lead, max(blocks, 1), pitch), (*(blocks * pitch for _ in lead), 1, pitch)


def _check_factors(a: Array, b: Array | None, grouping: Grouping) -> Array:
    if b is None:
        raise Error("`b` is None: pass an array")
    layouts = {
        "plain": ("MK", "NK"),
        "batched": ("BMK", "BNK"),
        "contiguous": ("MK", "GNK"),
        "masked": ("GMK", "GNK"),
    }[grouping]
    scale_like = b.dtype in ("float32", E8M0.dtype) and b.size <= ceil_div(a.size, K_STEP)
    if a.dtype in (*OCP, *FNUZ) and scale_like and b.shape[-1:] != a.shape[-1:]:
        raise Error(f"`b` is {b.dtype} {b.shape}, like a scale: the order is `a, b, scale_a, scale_b`")
    axes = "".join(layouts)
    ranks_fit = (a.ndim, b.ndim) == tuple(map(len, layouts))
    if not ranks_fit or len(set(zip(axes, a.shape + b.shape, strict=True))) != len(set(axes)):
        wanted = " and ".join(f"({', '.join(layout)})" for layout in layouts)
        hint = (
            "; if `b` is (K, N), pass its transpose" if b.shape[-2:-1] == a.shape[-1:] != b.shape[-1:] else ""
        )
        if grouping in ("plain", "batched") and a.ndim > b.ndim == 2 and a.shape[-1] == b.shape[-1]:
            hint = "; for one weight, reshape `a` to (-1, K)"
        raise Error(f"`a` and `b` have shapes {a.shape} and {b.shape}, but must be {wanted}{hint}")
    if (a.dtype, b.dtype) not in _PAIRS:
        raise Error(f"cannot multiply {a.dtype} by {b.dtype}: {_cure(a.dtype, b.dtype)}")
    return b


def _cure(a: str, b: str) -> str:
    if a in HALVES and b in HALVES:
        return "convert both to one 16-bit type"
    if floats := [f"`{name}`" for name, x in (("a", a), ("b", b)) if x in (*FLOATS, "float64")]:
        return f"`quantize` {' and '.join(floats)} first, and pass the scales too"
    if partners := next((right for left, right in OPERAND_FAMILIES if a in left), None):
        return f"with that `a`, `b` must be one of {', '.join(partners)}"
    return f"`a` must be one of {', '.join(x for left, _ in OPERAND_FAMILIES for x in left)}"


def _ambiguous(operand: Shape) -> dict[Shape, str]:
    """The shapes of a scale that would also broadcast over the result's columns, with what they do mean."""
    *groups, n, _ = operand
    meanings = {scale_shapes(operand)["128x128"]: "128x128 blocks", tuple(groups): "a scale a matrix"}
    return {shape: meaning for shape, meaning in meanings.items() if shape in ((n,), (1, n))}


def classify(scale: Array | None, operand: Array, kinds: tuple[Scale, ...]) -> tuple[Scale, Array | None]:
    """Where a shape fits several kinds they mean the same. We take the one that other M would give."""
    if scale is None:
        return "none", None
    shapes = scale_shapes(operand.shape)
    if scale.dtype == E8M0.dtype:
        reject_swizzled(scale, operand)
        scale.require_shape(shapes["1x32"])
        return "1x32", scale
    scale.require_dtype("float32")
    if scale.shape == (*shapes["row"], 1):
        return "row", scale.view(shapes["row"], scale.strides[:-1])
    if scale.size == 1 and scale.shape != shapes["row"]:
        return "tensor", scale.view((1,))
    groups = operand.shape[:-2]
    if groups and scale.shape in (groups, (*groups, 1), (*groups, 1, 1)):
        return "row", scale.view(shapes["row"], (scale.strides[0], 0))
    for kind in kinds:
        if scale.shape == shapes[kind]:
            return kind, scale
    raise Error(
        f"`{scale.name}` has shape {scale.shape}, which does not fit `{operand.name}` {operand.shape}: "
        f"pass a scalar, {(*shapes['row'], 1)} for rows, {shapes['1x128']} for 1x128 blocks or "
        f"{shapes['128x128']} for 128x128 blocks"
    )


def reject_swizzled(scale: Array, operand: Array) -> None:
    """cuBLAS keeps narrow scales in tiles of 128 rows by 4 blocks. Torch passes those flat, or 16 wide."""
    if scale.itemsize > 1 or operand.ndim < 2:
        return
    *lead, rows, k = operand.shape
    blocks = ceil_div(k, MX_BLOCK if scale.dtype == E8M0.dtype else MX_BLOCK // 2)
    tiles = math.prod(lead) * ceil_div(rows, BLOCK) * ceil_div(blocks, 4)
    if scale.shape != (*lead, rows, blocks) and scale.size == tiles * BLOCK * 4:
        raise Error(
            f"`{scale.name}` has shape {scale.shape}, like scales in cuBLAS's swizzled layout: "
            f"pass them as they were before that, with shape {(*lead, rows, blocks)}"
        )


def fits(scale: Array | None, weight: Array) -> bool:
    """Whether it is one of the scales that `check` takes."""
    try:
        classify(scale, weight, ("row", "128x128", "1x128"))
    except Error:
        return False
    return True


def _packed_scale(plan: Plan, scale: Array, kind: Scale) -> Array:
    if kind == "1x32":
        each = BLOCK // MX_BLOCK
        return plan.packed(scale, (*scale.shape[:-1], ceil_div(scale.shape[-1], each) * each))
    if kind != "1x128":
        return plan.packed(scale)
    storage, strides = pitched(scale.shape)
    if scale.size and scale.aligned and scale.has_strides(strides):
        return scale.view(storage)  # the padding shares its 16 bytes with the last row, so it can be read
    return plan.packed(scale.T, storage)
