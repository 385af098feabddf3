"""The tile scheduler: which tiles each cluster of a persistent grid computes, and in what order."""

from functools import partial, reduce
from operator import mul
from typing import Any

import tvm
from tvm import tirx

from ...ir import Buffer, Expr, Stmt, cast, find, like, seq, statements, static, uses
from . import budget, marks, ops
from .kernel import LOAD, PREFETCH, SETUP, Kernel, in_role, registers, rewrite_loops, role_of, serial


def make_persistent(kernel: Kernel) -> Kernel:
    """A grid that fills the GPU once takes the tiles in turn.

    Its launch also overlaps the end of the previous kernel: each role waits for that only when it must.

        load:                           for cluster in grid:
          for tile:                ->     load:; while tiles are left:
            load_tile(a, k_full)            wait_for_grid(); start_next_grid(); load_tile(a, k_full)
    """
    scheduler = TileScheduler(kernel)
    prefetch = scheduler.prefetch()
    roles = [in_role(PREFETCH, *prefetch)] if prefetch else []
    for stmt in statements(kernel.body):
        role, body = role_of(stmt), ops.PrefetchTile.rewrite(stmt.body, lambda x: seq() if x.k_tiles else x)
        start: list[Any] = [] if role == SETUP else [ops.WaitForGrid()]
        if role == LOAD:
            start.append(ops.StartNextGrid())
        # The loading thread finds its tile first, unless that takes reading a group's bounds.
        early, late = ([], start) if role == LOAD and not scheduler.bounds else (start, [])
        roles.append(
            in_role(role, *early, rewrite_loops(body, marks.TILE, partial(scheduler.loop, start=late)))
        )
    return kernel.changed(
        serial(scheduler.cluster, scheduler.clusters, seq(*roles), {marks.GRID: 1}), scheduler.cells
    )


class TileScheduler:
    """Clusters take the tiles in turn. Blocks that split K have one tile each: their exchange has no ring."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.cluster = tirx.Var("cluster", "int32")
        self.cells: list[Buffer] = []
        self.tiles = list({x.loop_var: x for x in kernel.loops(marks.TILE)}.values())
        self.bounds = [bind.var for bind in find(kernel.body, tirx.Bind)]
        # Where data limits a loop, its extent is min(that limit, the most tiles).
        most = _count([x.extent.b if uses(x.extent, *self.bounds) else x.extent for x in self.tiles])
        resident = budget.resident_clusters(kernel.multiprocessors, kernel.cluster) * kernel.resident
        self.clusters = tvm.sym.Analyzer().simplify(most if kernel.split_k else tirx.min(most, resident))

    def loop(self, outer: Any, start: list[Any]) -> Stmt:
        """Tiles are numbered across groups. Where data sizes the groups, each is counted as it is reached."""
        loops = [outer]
        while marks.has(inner := statements(loops[-1].body)[-1], marks.TILE):
            loops.append(inner)
        *binds, _ = statements(outer.body) if loops[1:] else [None]
        flat = loops[1:] if binds else loops
        count, tile = _count([x.extent for x in flat]), self.cell("tile")
        first, step = self.walk(tile)
        body = tirx.While(tile[0] < count, seq(*self.place(flat, tile[0]), *start, loops[-1].body, step))
        if binds:
            body = serial(
                outer.loop_var, outer.extent, seq(*binds, body, tirx.BufferStore(tile, tile[0] - count, [0]))
            )
        return seq(first, body)

    def walk(self, tile: Buffer) -> tuple[Stmt, Stmt]:
        """To a cluster's first tile, and to its next. A snake evens out tiles that grow steadily shorter."""
        first = tirx.BufferStore(tile, self.cluster, [0])
        if not any(marks.value(loop, marks.SNAKE, 0) for loop in self.tiles):
            return first, tirx.BufferStore(tile, tile[0] + self.clusters, [0])
        stride = self.cell("stride")
        turn = tirx.BufferStore(stride, 2 * self.clusters - stride[0], [0])
        first = seq(first, tirx.BufferStore(stride, 2 * self.cluster + 1, [0]))
        return first, seq(turn, tirx.BufferStore(tile, tile[0] + stride[0], [0]))

    def place(self, loops: list[Any], tile: Expr) -> list[Stmt]:
        """Binds the loops' variables. The last two are walked in bands, of which the last may be lower."""
        extents = [cast("uint32", x.extent) for x in loops]
        tile, places = cast("uint32", tile), []
        for at in range(len(loops) - 2):
            inside = reduce(mul, extents[at + 1 :])
            places.append(tirx.truncdiv(tile, inside))
            tile = tirx.truncmod(tile, inside)
        if len(loops) == 1:
            places.append(tile)
        else:
            rows, columns = extents[-2:]
            band = cast("uint32", marks.value(loops[-2], marks.BAND))
            top, within = tirx.truncdiv(tile, band * columns) * band, tirx.truncmod(tile, band * columns)
            even = (static(loops[-2].extent) or 1) % int(band) == 0
            height = band if even else tirx.min(band, rows - top)
            places += [top + tirx.truncmod(within, height), tirx.truncdiv(within, height)]
        binds = []
        for loop, place in zip(loops, places, strict=True):
            cell = self.cell(
                loop.loop_var.name
            )  # else TVM's simplifier copies the divisions into every index
            binds += [
                tirx.BufferStore(cell, cast("int32", place), [0]),
                tirx.Bind(loop.loop_var, like(loop.loop_var, cell[0])),
            ]
        return binds

    def prefetch(self) -> list[Stmt]:
        """The first K tiles may start towards L2 early: L2 is coherent, so that reads nothing stale."""
        loads, k_loop = (
            [x for x in ops.PrefetchTile.within(self.kernel.body) if x.k_tiles],
            self.kernel.k_loop,
        )
        if self.bounds or not loads:
            return []
        depth = tirx.min(k_loop.extent, like(k_loop.extent, loads[0].k_tiles))
        return [
            *self.place(self.tiles, self.cluster),
            serial(k_loop.loop_var, depth, seq(*loads), {"disable_unroll": True}),
        ]

    def cell(self, name: str) -> Buffer:
        self.cells.append(registers(name, 1, "int32"))
        return self.cells[-1]


def _count(extents: list[Expr]) -> Expr:
    return reduce(mul, (cast("int32", extent) for extent in extents))
