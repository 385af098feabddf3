"""Restates a sum of products as a plain matmul, with stages before and after it for all the rest.

The new sum is in float32 (int32 for integers) and is rounded once. Scales leave it: those that change along K
go to a second stage, and the others to the epilogue.

    C[i, j] += bf16(A[i * K + k]) * s[i] * bf16(B[j, k])

    operand[i, k] = A[i * K + k]
    sum[i, j] += f32(operand[i, k]) * f32(B[j, k])
    C[i, j] = bf16(sum[i, j] * s[i] + f32(C[i, j]))
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from ..ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    Var,
    all_of,
    bits,
    cast,
    ceil_div,
    conjuncts,
    dtype_of,
    find,
    is_zero,
    like,
    seq,
    static,
    substitute,
    uses,
    when,
)
from ..ir.blocks import Stage, make_nest, make_serial_nest, spans
from ..legalize.values import is_number
from . import summands
from .matmul import PROMOTION
from .summands import Product
from .untangle import restated

REPAIR = "fp8.repair"  # on a block that sums anew those few results of a matmul that are NaN


@dataclass(frozen=True)
class Sum:
    """A stage that is a matmul."""

    stage: Stage
    product: Product
    axes: list[Any]  # those that it stores, in the order of the output
    rows: list[Any]  # some of them: none for a vector, and several for a convolution
    columns: list[Any]

    @property
    def dtype(self) -> str:
        """Of the tensor cores' sums."""
        operands, exact = self.product.operands, str(self.stage.output.dtype) == "int32"
        integers = all("int" in dtype_of(x) and summands.is_narrow(x) for x in operands)
        return "int32" if exact or integers else "float32"

    @property
    def is_empty(self) -> bool:
        return 0 in map(static, (self.product.depth, *map(self.stage.extent, self.stage.axes)))

    @property
    def operand_size(self) -> int:
        """The elements of the larger operand, as far as its extents are known."""
        shapes = [
            [self.stage.extent(x) for x in self.axes if uses(side, x)] for side in self.product.operands
        ]
        return max(math.prod(static(x) or 1 for x in (*shape, self.product.depth)) for shape in shapes)


def restate(found: Sum) -> tuple[list[Stmt], list[Buffer]]:
    """The nests that replace its stage, and the temporaries that they need."""
    builder = _Builder(found)
    if found.is_empty:
        builder.finish(builder.start)
    else:
        builder.build()
    return builder.nests, builder.allocated


def is_never_empty(extent: Expr) -> bool:
    return static(extent) != 0 and bool(tvm.sym.Analyzer().can_prove(extent > 0))


def is_tileable(depth: Expr) -> bool:
    whole = static(depth) or tvm.sym.Analyzer().can_prove(depth % PROMOTION == 0)
    return bool(whole) and is_never_empty(depth)


def exact_depth(*dtypes: str) -> int:
    """No sum of this many products of such integers leaves int32."""
    return (2**31 - 1) // math.prod(2 ** bits(x) - 1 if "uint" in x else 2 ** (bits(x) - 1) for x in dtypes)


class _Builder:
    """Makes the stages that replace one sum. Expressions are in terms of the old stage's axes."""

    def __init__(self, found: Sum) -> None:
        self.stage, self.product, self.dtype = found.stage, found.product, found.dtype
        stage, self.stored = self.stage, found.axes
        self.nests: list[Stmt] = []
        self.allocated: list[Buffer] = []
        self.name, self.k = stage.block.name_hint, self.product.k
        self.wide = "int32" if str(stage.output.dtype) == "int32" else "float32"
        self.extents = {axis: stage.extent(axis) for axis in stage.axes} | {self.k: self.product.depth}
        self.old = tirx.BufferLoad(stage.output, stage.store.indices)
        self.start = self.old if stage.block.init is None else stage.block.init.value
        self.of_new: dict[Any, Expr] = {}  # each old axis that was fused, in terms of the new one
        self.of_old: dict[Any, Expr] = {}  # and the other way round
        self.row, self.column = map(self._fused, (found.rows, found.columns))
        self.batch = [axis for axis in found.axes if not uses([found.rows, found.columns], axis)]

    def build(self) -> None:
        product, stage = self.product, self.stage
        axes, depth = [*self.batch, self.row, self.column], static(product.depth)
        longest = exact_depth(*map(dtype_of, product.operands)) if self.dtype != self.wide else math.inf
        if product.block or (depth is None and longest < math.inf):
            summed, term = self._scaled_blocks(product.block or PROMOTION)
        elif (depth or 0) > longest:
            self._conclude(self._sum_of_pieces(ceil_div(depth, int(longest) // PROMOTION * PROMOTION)))
            return
        else:
            summed, term = self._whole_product()

        bare = is_zero(self.start) and not (product.scales or product.conditions or product.may_spoil)
        same_axes = len(axes) == len(self.old.indices) and all(map(Var.same_as, axes, self.old.indices))
        fills = spans(stage.output, stage.store.indices, stage.spatial_extents)
        if bare and same_axes and fills and dtype_of(term) == str(stage.output.dtype):
            self._define(self.name, axes, term, summed, stage.output)
        else:
            self._conclude(self._define(f"{self.name}_sum", axes, term, summed))

    def finish(self, value: Expr) -> None:
        """With no init, the stage's guard may be what keeps its store within the output."""
        stage = self.stage
        guards = [x for x in conjuncts(stage.guard) if not uses(x, *stage.reduction_axes)]
        store = tirx.BufferStore(stage.output, cast(str(stage.output.dtype), value), stage.store.indices)
        self.nests.append(restated(stage, when(all_of(guards if stage.block.init is None else []), store)))

    def _conclude(self, total: Expr) -> None:
        product = self.product
        value = functools.reduce(tirx.Mul, [cast(self.wide, x) for x in (total, *product.scales)])
        value, conditions = substitute(value, self.of_old), [*product.conditions]
        if product.scales and not is_never_empty(product.depth):
            conditions.append(product.depth > 0)  # zero times an infinite scale is NaN
        if conditions:
            value = summands.masked(all_of(conditions), value)
        if product.may_spoil:
            value = self._repaired(value)
        self.finish(value if is_zero(self.start) else tirx.Add(value, cast(self.wide, self.start)))

    def _whole_product(self) -> tuple[Any, Expr]:
        """The axis to sum over, and the term. A symbolic K is padded to whole tiles, and to one at least."""
        operands, k, depth = self.product.operands, self.k, self.product.depth
        if not is_tileable(depth):
            k = self._axis("k", ceil_div(tirx.max(depth, 1), PROMOTION) * PROMOTION)
            operands = [summands.masked(k < depth, substitute(x, {self.k: k})) for x in operands]
        a, b = (self._operand(x, side, k) for x, side in zip(operands, (self.row, self.column), strict=True))
        return k, tirx.Mul(a, b)

    def _scaled_blocks(self, size: int) -> tuple[Any, Expr]:
        """The axis over blocks of K, and the term to sum over it."""
        product, never_empty = self.product, is_never_empty(self.product.depth)
        blocks = ceil_div(product.depth if never_empty else tirx.max(product.depth, 1), size)
        block, within, partial = self._partial_sums(blocks, size)
        scales = [
            cast(self.wide, summands.by_block(x, self.k, block, within, size)) for x in product.block_scales
        ]
        if not never_empty:
            scales = [summands.masked(product.depth > 0, x) for x in scales]
        scales = [self._by_block(x, block) if not never_empty or self._gathers(x) else x for x in scales]
        scale = functools.reduce(tirx.Mul, scales or [cast(self.wide, 1)])
        return block, tirx.Mul(cast(self.wide, partial), scale)

    def _gathers(self, scale: Expr) -> bool:
        """Whether data says where each row's scale lies, so that no box of the buffer holds a tile's."""
        tables = find([load.indices for load in find(substitute(scale, self.of_new), Load)], Load)
        return uses(tables, self.row, self.column)

    def _by_block(self, scale: Expr, block: Any) -> Expr:
        """The scale as a view, which a schedule can stage."""
        scale = substitute(scale, self.of_new)
        axes = [x for x in (*self.batch, block, self.row, self.column) if x is block or uses(scale, x)]
        return self._define(f"{self.name}_scale", axes, scale)

    def _sum_of_pieces(self, pieces: int) -> Expr:
        """Of an integer sum that could leave int32."""
        size = ceil_div(int(self.product.depth), pieces * PROMOTION) * PROMOTION
        piece, _, partial = self._partial_sums(pieces, size)
        return functools.reduce(
            tirx.Add, [cast(self.wide, substitute(partial, {piece: x})) for x in range(pieces)]
        )

    def _partial_sums(self, blocks: Expr, size: int) -> tuple[Any, Any, Expr]:
        """Defines the sum of each block of K. Gives the axis over blocks, that within one, and the sum."""
        block, within = self._axis("block", blocks), self._axis("within", size)

        def padded(operand: Expr, side: Any) -> Expr:
            value = summands.by_block(operand, self.k, block, within, size)
            return self._operand(
                summands.masked(block * size + within < self.product.depth, value), block, side, within
            )

        a, b = map(padded, self.product.operands, (self.row, self.column))
        axes = [*self.batch, block, self.row, self.column]
        return block, within, self._define(f"{self.name}_partial", axes, tirx.Mul(a, b), within)

    def _repaired(self, value: Expr) -> Expr:
        """A term that was masked out can only turn a sum into NaN. Those are summed again, as written."""
        stage = self.stage
        result = self._define(f"{self.name}_masked", self.stored, value, fused=False)
        term = cast(self.wide, summands.added(stage))
        units = {axis: 0 for axis in stage.spatial_extents if not uses(self.stored, axis)}
        turns = {axis: Var(axis.name, axis.ty) for axis in stage.reduction_axes}
        again = substitute(tirx.BufferStore(result.source, result + term, self.stored), units | turns)
        for axis, turn in reversed(turns.items()):
            again = tirx.For(turn, like(turn, 0), stage.extent(axis), tirx.ForKind.SERIAL, again)
        zero = tirx.BufferStore(result.source, cast(self.wide, 0), self.stored)
        body = when(tirx.Not(is_number(result)), seq(zero, again))
        extents = {axis: self.extents[axis] for axis in self.stored}
        self.nests.append(make_serial_nest(f"{self.name}_repair", extents, body, {REPAIR: 1}))
        return result

    def _operand(self, value: Expr, *inner: Any) -> Expr:
        """A load that runs over the whole of a buffer of its own, widened."""
        value = substitute(value, self.of_new)
        axes = [*(x for x in self.batch if uses(value, x)), *inner]
        is_own = isinstance(value, Load) and not all(uses(x, value.source) for x in self.product.operands)
        if not (is_own and spans(value.source, value.indices, {x: self.extents[x] for x in axes})):
            value = self._define(f"{self.name}_operand", axes, value)
        return cast(self.dtype, value)

    def _fused(self, axes: list[Any]) -> Any:
        """One axis that runs over all of these."""
        if len(axes) == 1:
            return axes[0]
        fused = self._axis("fused", math.prod(self.extents[axis] for axis in axes))
        position, step = like(fused, 0), like(fused, 1)
        for axis in reversed(axes):
            self.of_new[axis] = fused // step if axis is axes[0] else fused // step % self.extents[axis]
            position, step = axis * step + position, step * self.extents[axis]
        self.of_old[fused] = position
        return fused

    def _axis(self, name: str, extent: Expr) -> Any:
        axis = Var(name, self.k.ty)
        self.extents[axis] = like(axis, extent)
        return axis

    def _define(
        self,
        name: str,
        axes: list[Any],
        value: Expr,
        summed: Any = None,
        buffer: Buffer = None,
        fused: bool = True,
    ) -> Expr:
        """`fused` says whether the axes are the new ones."""
        shape = [self.extents[axis] for axis in axes]
        if buffer is None:
            buffer = tirx.decl_buffer(shape, dtype_of(value), name)
            self.allocated.append(buffer)
        reduce = [] if summed is None else [summed]
        result, value = tirx.BufferLoad(buffer, axes), substitute(value, self.of_new) if fused else value
        store = tirx.BufferStore(buffer, tirx.Add(result, value) if reduce else value, axes)
        units = {axis: 0 for axis in self.stage.axes if not uses([*axes, *reduce], axis)}

        def body(*at: Expr) -> Stmt:
            return substitute(store, units | dict(zip([*axes, *reduce], at, strict=True)))

        self.nests.append(make_nest(name, shape, [self.extents[axis] for axis in reduce], body))
        return result
