"""Gives each marked product of a tile kernel the instruction that fits it, in place of `tensorize`."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ...errors import Error
from ...ir import Load, Stmt, dtype_of, find, seq, static, substitute, uses, when
from ...tensor_intrin import wgmma
from ...tensor_intrin.asynchronous import SHARED
from . import marks, ops
from .kernel import analyzer_for, rewrite_loops, serial


@dataclass(frozen=True)
class Product:
    """`for i, j, k: d[..., i, j] += float32(a[..., i, k]) * float32(b[..., j, k])`, each from some corner."""

    loops: tuple[Any, ...]
    d: Any
    a: Any
    b: Any

    @staticmethod
    def parse(loop: Any) -> "Product":
        loops, store, analyzer = [], loop, analyzer_for(loop)
        while isinstance(store, tirx.For):
            loops.append(store)
            store = store.body
        value = getattr(store, "value", None)
        if len(loops) == 3 and isinstance(value, tirx.Add) and isinstance(value.b, tirx.Mul):
            (i, j, k), d = (x.loop_var for x in loops), store.buffer[tuple(store.indices)]
            a, b = (x.value if isinstance(x, tirx.Cast) else x for x in (value.b.a, value.b.b))

            def sweeps(load: Any, *axes: Any) -> bool:
                *outer, row, column = [0, *load.indices] if isinstance(load, Load) else [0, 0]
                corner = [analyzer.simplify(x - axis) for x, axis in zip((row, column), axes, strict=True)]
                return not uses([*outer, *corner], i, j, k)

            own = isinstance(value.a, Load) and value.a.source.same_as(d.source)
            own = own and all(map(analyzer.can_prove_equal, value.a.indices, d.indices))
            whole = all(static(x.extent) and static(x.min) == 0 for x in loops)
            if own and whole and sweeps(d, i, j) and sweeps(a, i, k) and sweeps(b, j, k):
                return Product(tuple(loops), d, a, b)
        raise Error(
            f'cannot lower loop {loop.loop_var.name}: "{marks.MMA}" goes on the first of three static loops '
            "around `d[..., i, j] += float32(a[..., i, k]) * float32(b[..., j, k])`"
        )

    @property
    def variables(self) -> list[Any]:
        return [loop.loop_var for loop in self.loops]

    @property
    def extents(self) -> list[int]:
        return [int(loop.extent) for loop in self.loops]


def marks_products(func: tirx.PrimFunc) -> bool:
    return bool(find(func.body, tirx.For, lambda loop: marks.MMA in loop.annotations))


def with_implied_marks(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A function that marks its products need not mark its other nests, which `T.grid` could not.

    Loops right inside a tile loop are tile loops. A nest around one store is a fragment within a
    warpgroup's loop, and else a copy.
    """

    def implied(stmt: Stmt, mark: str) -> Stmt:
        if isinstance(stmt, tirx.SeqStmt):
            return seq(*[implied(part, mark) for part in stmt.seq])
        if isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None:
            return when(stmt.condition, implied(stmt.then_case, mark))
        if not isinstance(stmt, tirx.For) or marks.has(stmt, marks.MMA):
            return stmt
        own, body = dict(stmt.annotations), stmt.body
        if not own and stmt.kind == tirx.ForKind.SERIAL and len(find(stmt, tirx.BufferStore)) == 1:
            own = {mark: 1}
        elif marks.has(stmt, marks.TILE) and isinstance(body, tirx.For) and not body.annotations:
            body = serial(body.loop_var, body.extent, body.body, {marks.TILE: 1})
        body = implied(body, marks.FRAGMENT if marks.has(stmt, marks.WARPGROUP) else mark)
        return tirx.For(stmt.loop_var, stmt.min, stmt.extent, stmt.kind, body, None, own)

    def on_tiles(tiles: Any) -> Stmt:
        marked = find(tiles, tirx.For, lambda loop: marks.MMA in loop.annotations)
        return implied(tiles, marks.COPY) if marked else tiles

    return func.with_body(rewrite_loops(func.body, marks.TILE, on_tiles))


def select_instructions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """By the operands' types and memories, and the product's width.

    for mma:              ->   for i:
      s = f(s, q, k)             mma_async(s, q, k)
    """
    if not marks_products(func):
        return func
    body = rewrite_loops(with_implied_marks(func).body, marks.MMA, _selected)
    return func.with_body(body).with_attr(marks.PORTABLE, True)


def _selected(loop: Any) -> Stmt:
    product = Product.parse(loop)
    (i, j, k), (m, n, depth), (a, b, d) = (
        product.variables,
        product.extents,
        (product.a, product.b, product.d),
    )
    row = wgmma.find(dtype_of(a), dtype_of(b), n, from_registers=a.source.scope() == "local")
    placed = a.source.scope() in ("local", SHARED) and (b.source.scope(), d.source.scope()) == (
        SHARED,
        "local",
    )
    if row is None or m != row.shape.m or depth % row.shape.k or dtype_of(d) != row.d.dtype or not placed:
        raise Error(
            f"cannot lower loop {i.name}: no wgmma is a {m}x{n}x{depth} product of {dtype_of(a)} by "
            f'{dtype_of(b)}, from "{SHARED}" (or the first from "local") into "local": see docs/support.md'
        )
    step = tirx.Var(k.name, dtype_of(k))
    corners = substitute([d, a, b], {i: 0, j: 0, k: step * row.shape.k})
    return serial(step, depth // row.shape.k, seq(ops.AsyncMma(row.name, *corners, False)))  # type: ignore[call-arg]
