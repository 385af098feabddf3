"""The GEMMs behind `gemm`, as plain PrimFuncs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any, Literal, NamedTuple

from tvm import te, tirx

from ..hardware.formats import E4M3, E8M0
from ..ir import Expr, Var, cast, ceil_div, like, rewrite, static, substitute, unpacked_size, when
from ..ir.blocks import make_nest, plain_stages, root_block, with_nests
from ..match.matmul import ACCUMULATE, EXPECTED_BATCH, EXPECTED_ROWS, UNSIGNED_SCALES
from ..match.sums import exact_depth
from .gated import quantized_swiglu
from .weights import Weight, WeightSpec

Scale = Literal["none", "tensor", "row", "1x128", "128x128", "1x32"]
Grouping = Literal["plain", "batched", "contiguous", "masked"]

BLOCK = 128
MX_BLOCK, NVFP4_BLOCK = 32, 16
_GELU_SLOPE = math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
ROW_ALIGNMENT = 16  # bytes
SCALE_PITCH = 4  # rows of 1x128 scales are padded to 16 bytes, so that TMA can fetch them


ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: tirx.Select(x < 0, like(x, 0), x),  # which keeps a NaN
    "gelu": lambda x: x * (0.5 + tirx.erf(x * math.sqrt(0.5)) * 0.5),
    "gelu_tanh": lambda x: x * tirx.sigmoid(x * (_GELU_SLOPE + _GELU_SLOPE * 0.044715 * x * x)),
    "silu": lambda x: x * tirx.sigmoid(x),
}


class Order(NamedTuple):
    """How an operand lies in memory. By default it is compact, with K contiguous."""

    transposed: bool = False  # it is stored as (K, rows)
    pitch: int | None = None  # from one stored row to the next, if that is more than their length


COMPACT = Order()


@dataclass(frozen=True)
class GemmSpec:
    """All that tells one GEMM from another. `gemm_func` gives the arguments' shapes."""

    n: int
    k: int
    a_dtype: str = "float8_e4m3fn"
    b_dtype: str = "float8_e4m3fn"
    out_dtype: str = "bfloat16"
    scale_a: Scale = "none"
    scale_b: Scale = "none"
    bias: str | None = None  # its dtype
    accumulate: str = "precise"
    expected_rows: int = 4096  # the M to plan for; with groups, the rows of one group
    m: int | None = None  # None: symbolic
    grouping: Grouping = "plain"
    groups: int = 1  # a batch is symbolic, and this is the size to plan for
    swiglu: bool = False
    activation: str | None = None  # a key of ACTIVATIONS
    residual: str | None = None  # its dtype
    a_order: Order = COMPACT
    b_order: Order = COMPACT
    weight: WeightSpec | None = None  # b is decoded from this, to `b_dtype`
    nvfp4: bool = False  # a and b have NVFP4's block scales, besides `scale_a` and `scale_b`


def gemm_func(spec: GemmSpec) -> tirx.PrimFunc:
    """`main(a, b, [scale_a], [scale_b], [bias], [residual], [rows], out)`.

    | argument         | shape                                                              |
    |------------------|--------------------------------------------------------------------|
    | a, b, out        | (M, K), (N, K), (M, N)                                             |
    | "tensor" scale   | (1,)                                                               |
    | "row" scale      | (R,), where R is M or N                                            |
    | "1x128" scale    | (⌈K/128⌉, R rounded up to 4): transposed                           |
    | "128x128" scale  | (⌈R/128⌉, ⌈K/128⌉)                                                 |
    | "1x32" scale     | (R, 4⌈K/128⌉), float8_e8m0fnu, on both operands; padded with no NaN |
    | bias             | (N,)                                                               |
    | rows, int32      | "contiguous": (G + 1,) offsets into M; "masked": (G,) row counts   |

    Scales are float32, but for "1x32". A residual is shaped as `out`.
    With a `weight`, its words, scales and zero points take the place of b: see `Weight`.
    With `nvfp4`, the block scales of a and of b follow b: (R, 8⌈K/128⌉), float8_e4m3fn, with no sign bit set.
    A transposed `a` has rows of M rounded up to 16 bytes.

    Unless the grouping is "plain", every argument but `rows` and "tensor" scales gains a leading G.
    With "contiguous", a, scale_a and out do not. Rows of `out` that are in no group are left alone.

    With `swiglu`, b holds the H gate rows and then the H up rows, and the results are `out` (M, H) and
    its "1x128" scales.
    """
    gemm = _Definition(spec)
    result = gemm.epilogue(gemm.product())
    if spec.swiglu:
        func = quantized_swiglu(gemm.arguments(), result, spec.out_dtype, SCALE_PITCH)
    else:
        out = te.compute(result.shape, lambda *at: result[at].astype(spec.out_dtype), "out")
        func = te.create_prim_func([*gemm.arguments(), out])
    func = gemm.with_strides(func)
    if gemm.rows is not None:
        func = gemm.store_only_grouped_rows(func)
    attributes: dict[str, Any] = {"global_symbol": "main", ACCUMULATE: spec.accumulate}
    attributes |= {UNSIGNED_SCALES: True} if spec.nvfp4 else {}
    func = func.with_attr(attributes).with_attr(EXPECTED_ROWS, spec.m or spec.expected_rows)
    return func.with_attr(EXPECTED_BATCH, spec.groups) if spec.grouping == "batched" else func


def _long(extent: Expr) -> Expr:
    return cast("int64", extent)


class _Definition:
    """Every stage is indexed [group..., row, column], whatever the grouping."""

    def __init__(self, spec: GemmSpec) -> None:
        self.spec = spec
        self.m = te.var("m", "int64") if spec.m is None else _long(spec.m)
        self.n, self.k, self.blocks = _long(spec.n), _long(spec.k), _long(ceil_div(spec.k, BLOCK))
        self.block = NVFP4_BLOCK if spec.nvfp4 else MX_BLOCK if spec.scale_a == "1x32" else BLOCK
        # Scales that the decode leaves out are applied to the sums of their groups.
        self.scales_sums = bool(spec.weight and spec.weight.scale and not spec.weight.folds(spec.b_dtype))
        self.block = spec.weight.group if spec.weight and self.scales_sums else self.block
        self.blocks *= BLOCK // self.block
        groups = te.var("batch", "int64") if spec.grouping == "batched" else _long(spec.groups)
        self.lead = () if spec.grouping == "plain" else (groups,)
        self.contiguous = spec.grouping == "contiguous"
        self.a_lead = () if self.contiguous else self.lead
        a, self.a = self._operand((*self.a_lead, self.m), spec.a_dtype, spec.a_order, "a")
        weights, self.factor, self.group_scale = self._weights()
        self.blocks_a, self.blocks_b = (
            te.placeholder((*lead, rows, self.blocks), E4M3.dtype, name) if spec.nvfp4 else None
            for lead, rows, name in ((self.a_lead, self.m, "blocks_a"), (self.lead, self.n, "blocks_b"))
        )
        self.scale_a = self._scale(spec.scale_a, self.a_lead, self.m, "scale_a")
        self.scale_b = self._scale(spec.scale_b, self.lead, self.n, "scale_b")
        self.bias = te.placeholder((*self.lead, self.n), spec.bias, "bias") if spec.bias else None
        grouped = spec.grouping in ("contiguous", "masked")
        self.rows = (
            te.placeholder((_long(spec.groups + self.contiguous),), "int32", "rows") if grouped else None
        )
        integers = "int" in spec.a_dtype  # a sum that could leave int32 is left for `normalize` to cut up
        whole = spec.out_dtype == "int32" or self._has_block_scales()
        fits = integers and (whole or spec.k <= exact_depth(spec.a_dtype, spec.b_dtype))
        self.sum_dtype = "int32" if fits else "float32"
        shape = (*self.lead, self.m, self.n)
        self.residual = te.placeholder(shape, spec.residual, "residual") if spec.residual else None
        scales = self.blocks_a, self.blocks_b, self.scale_a, self.scale_b
        self.inputs = [a, *weights, *scales, self.bias, self.residual, self.rows]
        if spec.swiglu:
            self._halve()

    def arguments(self) -> list[te.Tensor]:
        return [x for x in self.inputs if x is not None]

    def with_strides(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        """te's tensors have none."""
        strided = {}
        for old, order in zip(func.params, (self.spec.a_order, self.spec.b_order), strict=False):
            unit = ROW_ALIGNMENT // unpacked_size(old.dtype)
            if order.pitch or (order.transposed and (static(old.shape[-1]) or 1) % unit):
                strides = [_long(order.pitch or ceil_div(old.shape[-1], unit) * unit), _long(1)]
                strides[:0] = [strides[0] * old.shape[-2]] if len(old.shape) > 2 else []
                strided[old] = tirx.decl_buffer(old.shape, old.dtype, old.name, strides=strides, layout=None)
        return rewrite(func, Var, lambda var: strided.get(var, var)) if strided else func

    def _operand(self, rows: tuple[Expr, ...], dtype: str, order: Order, name: str) -> tuple[Any, Any]:
        """The argument, and its view as (..., rows, K)."""
        shape = (*rows[:-1], self.k, rows[-1]) if order.transposed else (*rows, self.k)
        x = te.placeholder(shape, dtype, name)
        if not order.transposed:
            return x, x
        return x, te.compute((*rows, self.k), lambda *at: x[(*at[:-2], at[-1], at[-2])], f"{name}_by_row")

    def _weights(self) -> tuple[list[te.Tensor], float, Any]:
        """Sets b. Gives its arguments, and what it lacks: a factor, and scales (..., block, N)."""
        spec = self.spec
        if spec.weight is None:
            b, self.b = self._operand((*self.lead, self.n), spec.b_dtype, spec.b_order, "b")
            return [b], 1, None
        weight = Weight(spec.weight, self.lead, spec.n, spec.k)
        self.b, factor = weight.operand(spec.b_dtype)
        if not self.scales_sums:
            return weight.arguments, factor, None

        def scale(*at: Expr) -> Expr:
            return weight.scale(*at[:-2], at[-1], at[-2]).astype("float32")

        return weight.arguments, factor, te.compute((*self.lead, self.blocks, self.n), scale, "group_scale")

    def _halve(self) -> None:
        """The gate and the up projection as a batch of two that shares a."""
        self.lead, self.n = (_long(2),), self.n // 2

        def halves(x: te.Tensor, axis: int, half: Expr) -> te.Tensor:
            def view(part: Expr, *at: Expr) -> Expr:
                return x[(*at[:axis], part * half + at[axis], *at[axis + 1 :])]

            shape = (*self.lead, *x.shape[:axis], half, *x.shape[axis + 1 :])
            return te.compute(shape, lambda *at: view(*at), f"{x.name}_by_part")

        self.b = halves(self.b, 0, self.n)
        if self.group_scale is not None:
            self.group_scale = halves(self.group_scale, 1, self.n)
        if self.blocks_b is not None:
            self.blocks_b = halves(self.blocks_b, 0, self.n)
        kind = self.spec.scale_b
        if kind not in ("none", "tensor"):
            self.scale_b = halves(
                self.scale_b, int(kind == "1x128"), self.n // (BLOCK if kind == "128x128" else 1)
            )

    def _of_a(self, at: Any) -> tuple[Expr, ...]:
        """Indices of a or of its scales, from those that start with the group."""
        return tuple(at[self.spec.swiglu :])

    def product(self) -> te.Tensor:
        a, b, shape = self._by_group(self.a, "a"), self.b, (*self.lead, self.m, self.n)
        if not self._has_block_scales():
            k = te.reduce_axis((_long(0), self.k), "k")
            return te.compute(
                shape,
                lambda *at: te.sum(self._term(a[self._of_a((*at[:-1], k))], b[(*at[:-2], at[-1], k)]), k),
                "sum",
            )

        a, b = self._by_block(a, "a"), self._by_block(b, "b")
        k, block = (
            te.reduce_axis((_long(0), _long(self.block)), "k"),
            te.reduce_axis((_long(0), self.blocks), "block"),
        )
        partial = te.compute(
            (*self.lead, self.blocks, self.m, self.n),
            lambda *at: te.sum(self._term(a[self._of_a((*at[:-1], k))], b[(*at[:-2], at[-1], k)]), k),
            "partial",
        )
        scale_a = self._block_scale(self.spec.scale_a, self.scale_a, self.contiguous)
        scale_b = self._block_scale(self.spec.scale_b, self.scale_b, False)
        if self.spec.nvfp4:  # they are indexed as MX's are
            scale_a = self._block_scale("1x32", self.blocks_a, self.contiguous)
            scale_b = self._block_scale("1x32", self.blocks_b, False)

        def scaled(*at: Expr) -> Expr:
            *group, i, j = at
            sides = (scale_a, self._of_a(group), i), (scale_b, group, j)
            scales = [scale(lead, block, x) for scale, lead, x in sides if scale]
            scales += [] if self.group_scale is None else [self.group_scale[(*group, block, j)]]
            return te.sum(partial[(*group, block, i, j)].astype("float32") * reduce(mul, scales), block)

        return te.compute(shape, scaled, "sum")

    def epilogue(self, total: te.Tensor) -> te.Tensor:
        spec = self.spec
        scale_a = self._by_group(self.scale_a, "scale_a") if spec.scale_a == "row" else self.scale_a

        def value(*at: Expr) -> Expr:
            *group, i, j = at
            result = total(*at) if self.factor == 1 else total(*at) * self.factor
            sides = (
                (spec.scale_a, scale_a, self._of_a((*group, i))),
                (spec.scale_b, self.scale_b, (*group, j)),
            )
            for kind, scale, place in sides:
                if kind in ("tensor", "row"):
                    result = result.astype("float32") * scale[place if kind == "row" else (_long(0),)]
            if self.bias is not None:
                exact = result.ty.dtype == "int32" == spec.bias
                dtype = "int32" if exact else "float32"
                result = result.astype(dtype) + self.bias[(*group, j)].astype(dtype)
            if spec.activation:
                result = ACTIVATIONS[spec.activation](result.astype("float32"))
            if self.residual is not None:
                result = result.astype("float32") + self.residual[at].astype("float32")
            return result

        plain = not (spec.bias or spec.activation or spec.residual) and not {spec.scale_a, spec.scale_b} & {
            "tensor",
            "row",
        }
        return total if plain and self.factor == 1 else te.compute(total.shape, value, "scaled")

    def store_only_grouped_rows(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        """te cannot say "leave this row alone", so the last block is rewritten."""
        *stages, last = plain_stages(func)
        *inputs, rows, _ = func.params
        out = tirx.decl_buffer((*self.a_lead, self.m, self.n), self.spec.out_dtype, "out")

        def store(group: Expr, i: Expr, j: Expr) -> Any:
            value = substitute(last.store.value, dict(zip(last.axes, (group, i, j), strict=True)))
            if not self.contiguous:
                return when(
                    i < tirx.min(_long(rows[group]), self.m), tirx.BufferStore(out, value, [group, i, j])
                )
            first, end = self._first_row(rows, group), tirx.min(_long(rows[group + 1]), self.m)
            return when(i < end - first, tirx.BufferStore(out, value, [first + i, j]))

        nests = [*(stage.nest for stage in stages), make_nest("out", last.output.shape, (), store)]
        body = with_nests(func, nests, root_block(func).alloc_buffers).body
        return tirx.PrimFunc([*inputs, rows, out], body, attrs=func.attrs)

    def _term(self, a: Expr, b: Expr) -> Expr:
        return a.astype(self.sum_dtype) * b.astype(self.sum_dtype)

    def _has_block_scales(self) -> bool:
        kinds = {self.spec.scale_a, self.spec.scale_b}
        return self.scales_sums or self.spec.nvfp4 or bool(kinds & {"1x128", "128x128", "1x32"})

    def _scale(self, kind: Scale, lead: tuple[Expr, ...], rows: Expr, name: str) -> Any:
        blocks = _long(ceil_div(self.spec.k, BLOCK))
        shapes = {
            "tensor": (_long(1),),
            "row": (*lead, rows),
            "1x128": (*lead, blocks, ceil_div(rows, SCALE_PITCH) * SCALE_PITCH),
            "128x128": (*lead, ceil_div(rows, BLOCK), blocks),
        }
        if kind == "1x32":
            return te.placeholder((*lead, rows, self.blocks), E8M0.dtype, name)
        return te.placeholder(shapes[kind], "float32", name) if kind in shapes else None

    def _block_scale(self, kind: Scale, scale: te.Tensor, gathered: bool) -> Any:
        """(group, block of K, row) -> the scale, or None."""
        if kind not in ("1x128", "128x128", "1x32"):
            return None

        def read(group: list[Expr], block: Expr, row: Expr) -> Expr:
            if kind == "1x32":
                return scale[(*group, row, block)].astype("float32")
            block //= BLOCK // self.block
            return scale[(*group, block, row) if kind == "1x128" else (*group, row // BLOCK, block)]

        if not gathered:
            return read

        def gather(group: Expr, block: Expr, i: Expr) -> Expr:
            row = self._first_row(self.rows, group) + i
            end = scale.shape[-1] if kind == "1x128" else self.m
            return tirx.if_then_else(row < end, read([], block, row), 0.0)

        view = te.compute((*self.lead, self.blocks, self.m), gather, "scale_a_by_group")
        return lambda group, block, row: view[(*group, block, row)]

    def _by_group(self, x: te.Tensor, name: str) -> te.Tensor:
        """Contiguous groups as a batch: each starts at its first row, and runs on into its successors."""
        if not self.contiguous:
            return x

        def gather(group: Expr, i: Expr, *rest: Expr) -> Expr:
            row = self._first_row(self.rows, group) + i
            return tirx.if_then_else(row < self.m, x[(row, *rest)], tirx.const(0, x.dtype))

        return te.compute((*self.lead, *x.shape), lambda *at: gather(*at), f"{name}_by_group")

    def _by_block(self, x: te.Tensor, name: str) -> te.Tensor:
        def view(*at: Expr) -> Expr:
            *group, block, row, k = at
            column = block * self.block + k
            return tirx.if_then_else(column < self.k, x[(*group, row, column)], tirx.const(0, x.dtype))

        return te.compute(
            (*x.shape[:-2], self.blocks, x.shape[-2], _long(self.block)), view, f"{name}_by_block"
        )

    @staticmethod
    def _first_row(rows: Any, group: Expr) -> Expr:
        return tirx.max(_long(rows[group]), _long(0))
