"""Recognises a matmul by its structure, and describes it."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..codegen.tiles.copies import is_addressable, row_unit
from ..errors import Error
from ..ir import (
    Call,
    Expr,
    Load,
    Var,
    bits,
    dtype_of,
    find,
    is_zero,
    itemsize,
    only_clips,
    op_name,
    static,
    uses,
    zero_filled,
)
from ..ir.blocks import Stage, is_temporary, plain_stages, spans
from .decode import SPAN, Decode, recognize_decode
from .effects import Effects, effects_of
from .epilogue import Epilogue, recognize_epilogue

ACCUMULATE = "fp8.accumulate"  # function attribute: "precise" or "fast"
EXPECTED_ROWS = "fp8.expected_rows"  # function attribute: the M to plan for, where M is symbolic
EXPECTED_BATCH = "fp8.expected_batch"  # the same for a symbolic batch
GATES_APART = "fp8.gates_apart"  # set by the scheduler: no gate joins a kernel that decodes
UNSIGNED_SCALES = "fp8.unsigned_scales"  # if true, no block scale has its sign bit set
PROMOTION = 128  # precise sums move to FP32 after this much of K

_UNKNOWN_EXTENT = 4096
_MX_BLOCK = 32  # a tile of K takes several such blocks, so only the first must be aligned
_ACCUMULATORS = ("float32", "int32")


@dataclass(frozen=True)
class Operand:
    dtype: str
    read_index: int  # in the multiplying block's reads
    # Whether its tiles can be fetched as they lie: K contiguous, and rows a multiple of 16 bytes.
    in_place: bool
    in_place_transposed: bool = False  # as `in_place`, but with M or N contiguous
    # TMA asks less: its rows may also lie apart. This is the axis that is contiguous for it, "k" or "mn".
    major: str | None = None
    overhangs: bool = False  # a tile that passes its last row would read other data, and not zeros
    decode: Decode | None = None  # at most one operand has it. The other fields describe the decoded values


@dataclass(frozen=True)
class Vector:
    """A scale or a bias: an input that varies along at most one side of the output."""

    axis: int | None  # 0 for M, 1 for N
    itemsize: int
    each_block: bool  # it scales each block of K
    coarse: bool  # one value serves many rows


@dataclass(frozen=True)
class Matmul:
    """acc[batch..., m, n] = sum over k of a[m, k] * b[n, k], and the elementwise blocks that follow.

    With block scales it has two stages: `product` sums one block of K, and `total` sums its scaled results.
    """

    product: Stage
    total: Stage  # is `product`, without block scales
    a: Operand
    b: Operand
    m: Expr
    n: Expr
    k: Expr
    batch: tuple[Expr, ...]
    scale_block: int | None  # the extent of K that shares a scale
    accumulate: str
    rows: int  # M, or the M to plan for
    batches: int  # likewise, the product of `batch`
    epilogue: Epilogue
    scaled_term: Expr | None  # with block scales: what `total` sums, its elementwise inputs inlined
    unsigned_scales: bool = False

    def with_rows(self, rows: Any) -> "Matmul":
        """Planned for another M, or for an array of them. Unlike `replace`, it keeps what was analysed."""
        _ = self.vectors, self.matrices, self.has_one_plain_matrix, self.has_heavy_epilogue
        other = copy.copy(self)
        object.__setattr__(other, "rows", rows)
        return other

    @property
    def decoded(self) -> Operand | None:
        """The operand that has a decode, or else is narrower than a 16-bit partner and lies as TMA wants."""
        pairs = (self.b, self.a), (self.a, self.b)
        narrow = (x for x, other in pairs if bits(x.dtype) < bits(other.dtype) == 16 and x.major == "k")
        return next((x for x, _ in pairs if x.decode), None) or next(narrow, None)

    @property
    def decode(self) -> Decode | None:
        """Of that operand. Widening alone is the simplest."""
        operand = self.decoded
        return (operand.decode or Decode((SPAN * bits(operand.dtype) // 8,))) if operand else None

    @property
    def columns(self) -> int:
        return _or_unknown(self.n)

    @property
    def depth(self) -> int:
        return _or_unknown(self.k)

    @property
    def out_dtype(self) -> str:
        return str((self.epilogue.elementwise[-1] if self.epilogue.elementwise else self.total).output.dtype)

    @property
    def promotes(self) -> bool:
        """Whether tensor-core sums are added to a second accumulator every block of K."""
        return self.scale_block is not None or self.accumulate == "precise"

    @property
    def parts(self) -> int:
        return self.epilogue.parts

    @property
    def transposed(self) -> bool:
        """Whether the fused output's contiguous axis is not N."""
        return self._epilogue_value[1]

    @cached_property
    def has_heavy_epilogue(self) -> bool:
        """Whether it divides, calls a function or reads a second matrix."""
        if not self.epilogue.elementwise:
            return False
        value = self._epilogue_value[0]
        others = {x.source for x in find(value, Load)} - {
            self.total.output,
            self.epilogue.elementwise[-1].output,
        }
        vectors = sum(not vector.each_block for vector in self.vectors)
        divides = find(value, tirx.Div, lambda x: not isinstance(x.b, tirx.FloatImm))
        calls = find(value, Call, lambda x: not op_name(x).endswith("if_then_else"))
        return len(others) > vectors or bool(divides or calls)

    @cached_property
    def vectors(self) -> list[Vector]:
        found = []
        stages = [(self.total, self.total.store.value, True)] if self.scale_block else []
        for stage, value, each_block in [
            *stages,
            *[(x, self._epilogue_value[0], False) for x in self.epilogue.elementwise[-1:]],
        ]:
            own = (self.product if each_block else self.total).output
            axes = list(find(value, Load, lambda x, own=own: x.source.same_as(own))[0].indices)[-2:]
            for load in {x.source: x for x in find(value, Load)}.values():
                along = [at for at, axis in enumerate(axes) if uses(load, axis)]
                if len(along) < 2 and not load.source.same_as(stage.output):
                    coarse = not any(index.same_as(axis) for index in load.indices for axis in axes)
                    found.append(
                        Vector(along[0] if along else None, itemsize(load.source.dtype), each_block, coarse)
                    )
        return found

    @cached_property
    def matrices(self) -> list[int]:
        """The bytes of an element of each other input that varies along both M and N, as a residual does."""
        return [itemsize(x.dtype) for x in dict.fromkeys(load.source for load in self._matrix_loads[0])]

    @cached_property
    def has_one_plain_matrix(self) -> bool:
        """Whether there is just one of those, which lies as the sums do, and which TMA can fetch."""
        loads, axes = self._matrix_loads
        if len(self.matrices) != 1 or not self.matrices[0] or self.grouped:
            return False
        places = [list(x.indices) for x in loads]
        plain = all(isinstance(x, Var) for x in places[0]) and all(
            tvm_ffi.structural_equal(x, [*places[0][:-2], *axes]) for x in places
        )
        return plain and is_addressable(loads[0].source, tvm.sym.Analyzer())

    @cached_property
    def _matrix_loads(self) -> tuple[list[Any], list[Expr]]:
        """Their loads, and the axes of M and N."""
        if not self.epilogue.elementwise:
            return [], []
        loads, sums = find(self._epilogue_value[0], Load), self.total.output
        axes = list(next(x for x in loads[::-1] if x.source.same_as(sums)).indices)[-2:]
        return [x for x in loads if not x.source.same_as(sums) and all(uses(x, axis) for axis in axes)], axes

    @cached_property
    def _epilogue_value(self) -> tuple[Expr, bool]:
        """The epilogue's value with its temporaries inlined, and whether it is stored transposed."""
        if not self.epilogue.elementwise:
            return None, False
        value = self.epilogue.elementwise[-1].store.value
        for stage in reversed(self.epilogue.elementwise[:-1]):
            value = stage.inline_into(value)
        load = find(value, Load, lambda x: x.source.same_as(self.total.output))[0]
        return value, not uses(self.epilogue.elementwise[-1].store.indices[-1], load.indices[-1])

    @property
    def stages(self) -> list[Stage]:
        """Those that one kernel may compute, in their order."""
        return [*dict.fromkeys((self.product, self.total, *self.epilogue.stages))]

    @property
    def grouped(self) -> bool:
        """Whether data decides which rows are stored."""
        return bool(self.epilogue.elementwise) and self.epilogue.elementwise[-1].guard is not None


def recognize(func: tirx.PrimFunc) -> Matmul | None:
    """The first matmul of the function that has no schedule yet. `normalize` widens what this finds."""
    stages = plain_stages(func)
    return next(filter(None, (_describe(func, stages, stage) for stage in stages)), None)


def describe(func: tirx.PrimFunc, product: Stage) -> Matmul | None:
    """The matmul whose multiplying stage this is."""
    stages = plain_stages(func)
    return _describe(func, stages, next(x for x in stages if x.position == product.position))


def summand(stage: Stage) -> Expr | None:
    """x, if the stage is `out[...] = sum(x)` over one axis."""
    init, value = stage.block.init, stage.store.value
    if len(stage.reduction_axes) != 1 or stage.guard is not None or not isinstance(value, tirx.Add):
        return None
    if not (stage.starts_in_place and is_zero(init.value)) or isinstance(init.value, tirx.Cast):
        return None
    own, other = value.a, value.b  # `rfactor` knows only this order
    in_place = (
        isinstance(own, Load) and own.source.same_as(stage.output) and _same(own.indices, stage.store.indices)
    )
    return other if in_place and not uses(other, stage.output) else None


def _describe(func: tirx.PrimFunc, stages: list[Stage], product: Stage) -> Matmul | None:
    term = summand(product)
    if not isinstance(term, tirx.Mul) or dtype_of(term) not in _ACCUMULATORS:
        return None
    loads = [x.value if isinstance(x, tirx.Cast) else x for x in (term.a, term.b)]
    (k,) = product.reduction_axes
    if not all(isinstance(x, Load) and uses(x, k) and _are_axes(x.indices) for x in loads):
        return None
    indices = list(product.store.indices)
    if len(indices) < 2 or not product.is_permutation([*indices, k]):
        return None
    *outer, row, column = indices
    a, b = loads if uses(loads[0], row) else loads[::-1]
    if uses(a, column) or uses(b, row) or not (uses(a, row) and uses(b, column)):
        return None

    if not (product.fills_output and _is_whole(product, a) and _is_whole(product, b)):
        return None

    effects = effects_of(func)
    maps = [stage for stage in stages if stage.output in effects.inlinable]
    total = _scaled_sum(effects, product) or product
    depth, scale_block, block = product.extent(k), None, None
    if total is not product:
        scale_block, depth = static(depth), depth * product.extent(block := outer.pop())
    decode_b = recognize_decode(effects, product, b, a, column, block)
    decode_a = None if decode_b else recognize_decode(effects, product, a, b, row, block)
    batch = tuple(product.extent(axis) for axis in outer)
    accumulate = str(func.attrs.get(ACCUMULATE, "precise"))
    if accumulate not in ("precise", "fast"):
        raise Error(f'the function attribute {ACCUMULATE} is {accumulate!r}: use "precise" or "fast"')
    is_decoded = bool(decode_a or decode_b)
    return Matmul(
        product,
        total,
        replace(_operand(func, maps, product, a, row, total is product), decode=decode_a),
        replace(_operand(func, maps, product, b, column, total is product), decode=decode_b),
        product.extent(row),
        product.extent(column),
        tvm.sym.Analyzer().simplify(depth),
        batch,
        scale_block,
        accumulate,
        _expected(func, EXPECTED_ROWS, _or_unknown(product.extent(row))),
        _expected(func, EXPECTED_BATCH, prod(static(extent) or 1 for extent in batch)),
        recognize_epilogue(effects, product, total, is_decoded, is_decoded and GATES_APART in func.attrs),
        None if total is product else effects.inlined(summand(total)),
        bool(_expected(func, UNSIGNED_SCALES, False)),
    )


def _expected(func: tirx.PrimFunc, attribute: str, default: int) -> int:
    value = func.attrs.get(attribute, default)
    try:
        return int(value)
    except (TypeError, ValueError):
        raise Error(f"the function attribute {attribute} is {value}: a PrimFunc takes one number") from None


def _is_whole(product: Stage, load: Any) -> bool:
    """Padding goes by a buffer's shape and by the block's regions, so both must be the operand's own."""
    regions = [[span.min for span in x.region] for x in product.block.reads if x.source.same_as(load.source)]
    extents = {axis: product.extent(axis) for axis in product.axes if uses(load, axis)}
    return len(regions) == 1 and _same(regions[0], load.indices) and spans(load.source, load.indices, extents)


def _scaled_sum(effects: Effects, product: Stage) -> Stage | None:
    """The stage `total[..., i, j] = sum over kb of product[..., kb, i, j] * scales`."""
    readers = effects.readers(product)
    if len(readers) != 1 or not effects.is_private(product.output, [product, *readers]):
        return None
    (total,) = readers
    if effects.is_written(effects.sources(product), product.index, total.index + 1):
        return None
    if not isinstance(summand(total), tirx.Mul) or static(product.extent(*product.reduction_axes)) is None:
        return None
    kept = list(total.store.indices)
    wanted = [*kept[:-2], *total.reduction_axes, *kept[-2:]]
    fits = total.is_permutation(wanted) and all(_same(x.indices, wanted) for x in total.loads(product.output))
    return total if fits and total.fills_output else None


def _operand(
    func: tirx.PrimFunc, stages: list[Stage], product: Stage, load: Any, row: Any, pads_k: bool
) -> Operand:
    (k,) = product.reduction_axes
    read_index = next(at for at, x in enumerate(product.block.reads) if x.source.same_as(load.source))
    value = load
    for stage in reversed(stages):
        if is_view(func, stage):
            value = stage.inline_into(value)
    source, guards = zero_filled(value)
    analyzer = tvm.sym.Analyzer()
    for axis in product.block.iter_vars:
        analyzer.bind(axis.var, axis.dom)

    def lies_as(slow: Any, fast: Any) -> bool:
        if len(source.indices) < 2:
            return False
        *outer, down, along = source.indices
        offsets = [analyzer.simplify(down - slow), analyzer.simplify(along - fast)]
        elements = row_unit(source.source.dtype)
        return (
            not uses([*outer, *offsets], row, k)
            and uses(down, slow)
            and (not pads_k or _ends_at_edge(product, k, source))
            and is_addressable(source.source, analyzer)
            and analyzer.can_prove(
                offsets[1]
                % (elements if pads_k else min(elements, _MX_BLOCK, static(product.extent(k)) or 1))
                == 0
            )
            and all(only_clips(guard, source.source, source.indices, analyzer) for guard in guards)
        )

    major = "k" if lies_as(row, k) else "mn" if lies_as(k, row) else None
    clipped = major is not None and _ends_at_edge(product, row, source)
    compact = major if clipped and not source.source.strides else None
    return Operand(str(load.source.dtype), read_index, compact == "k", compact == "mn", major, not clipped)


def _ends_at_edge(product: Stage, axis: Any, source: Any) -> bool:
    """Whether the padding beyond an axis lies outside the tensor, where a tensor copy gives zeros."""
    analyzer = tvm.sym.Analyzer()
    for other in product.block.iter_vars:
        if not other.var.same_as(axis):
            analyzer.bind(other.var, other.dom)
    return only_clips(axis < product.extent(axis), source.source, source.indices, analyzer)


def is_view(func: tirx.PrimFunc, stage: Stage) -> bool:
    """Whether the stage only moves or zero-pads data."""
    moves = stage.is_map and isinstance(zero_filled(stage.store.value)[0], Load)
    return moves and is_temporary(func, stage.output)


def _are_axes(indices: Any) -> bool:
    return all(isinstance(index, tvm.ir.Var) for index in indices)


def _same(these: Any, those: Any) -> bool:
    return len(these) == len(those) and all(x.same_as(y) for x, y in zip(these, those, strict=True))


def _or_unknown(extent: Expr) -> int:
    known = static(extent)
    return _UNKNOWN_EXTENT if known is None else known
