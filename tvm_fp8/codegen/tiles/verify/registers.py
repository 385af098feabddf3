"""The rules for accumulators: each thread touches only its own, and none while an MMA writes them."""

from typing import Any, NamedTuple

import tvm_ffi
from tvm import tirx

from ....ir import Buffer, Expr, Load, dtype_of, find, is_zero, itemsize, overshoot, static, substitute, uses
from ....tensor_intrin.table import INSTRUCTIONS
from .. import marks
from ..kernel import COLUMN_GROUP, Nest, accesses
from ..marks import CLUSTER, COLUMNS, STAGES, TILE, WARPGROUP
from ..ops import AsyncMma
from .outline import Outline, Path, marked, require

Step = tuple[int | None, ...] | None


class _Layout(NamedTuple):
    """Which thread holds which element of a local buffer, according to one access."""

    axes: list[int]  # the dimensions that are a fragment's rows and, unless it is a vector, its columns
    width: int
    by_warpgroup: Step  # how the fragment's corner moves from one warpgroup to the next
    by_rank: Step


def check(outline: Outline) -> None:
    checker = _Checker(outline)
    for path, mma in outline.mmas:
        checker.mma(path, mma)
    for path, nest in outline.fragments:
        checker.fragment(path, nest)


class _Checker:
    def __init__(self, outline: Outline) -> None:
        self.outline, self.analyzer, self.shape = outline, outline.analyzer, outline.row.shape
        self.layouts: dict[Buffer, _Layout] = {}
        self.depths = {x.operands[0].source: INSTRUCTIONS[x.instruction].shape.k for _, x in outline.mmas}
        self.origin = {loop.loop_var: 0 for loop in outline.loops}
        of_columns = [nest for path, nest in outline.fragments if marked(path, COLUMNS)]
        self.vectors = {x.buffer: x.extents[0] for x in of_columns if x.buffer.scope() == "local"}

    def mma(self, path: Path, mma: AsyncMma) -> None:
        d, operands, shape = mma.d, mma.operands, INSTRUCTIONS[mma.instruction].shape
        axes = [len(d.indices) - 2, len(d.indices) - 1]
        self.layout(path, d.source, list(d.indices), axes[::-1] if self.outline.swapped else axes, shape.n)
        if (first := operands[0]).source.scope() == "local":
            rank = len(first.indices)
            self.layout(path, first.source, list(first.indices), [rank - 2, rank - 1], shape.k)
        if self.outline.row.scales:  # `fold_scales` has stricter rules
            return
        along_k = [x.indices[-1] for x in operands]
        k_steps = {loop for loop in path if not loop.annotations and uses(along_k, loop.loop_var)}
        touching = [
            (around, nest)
            for around, nest in self.outline.fragments
            if marked(around, STAGES) and any(buffer.same_as(d.source) for buffer, _ in accesses(around[-1]))
        ]
        afresh = all(nest.buffer.same_as(d.source) and is_zero(nest.value) for _, nest in touching[:1])
        if len(touching) > 1:  # a loop over blocks of scales restarts the sum, and takes it, in each turn
            k_steps -= set.intersection(*(set(around) for around, _ in touching))
        for around, _ in touching:
            require(
                afresh and k_steps.isdisjoint(around),
                around,
                f"it touches the accumulator {d.source.name} while MMAs into it are in flight; move it after "
                "the K loop, or factor out a partial sum that starts from zero each K tile",
            )

    def fragment(self, path: Path, nest: Nest) -> None:
        rows, *columns = [self.shape.m] * len(marked(path, COLUMNS)) + nest.extents
        require(
            rows == self.shape.m and len(columns) <= 1 and all(x % COLUMN_GROUP == 0 for x in columns),
            path,
            f"a fragment is {self.shape.m} rows, outermost, by a multiple of {COLUMN_GROUP} columns; "
            f"this is {nest.extents}",
        )
        copied = {copy.buffer for _, copy in self.outline.copies}
        for buffer, indices in accesses(path[-1]):
            if buffer in self.vectors or (buffer.scope() == "local" and marked(path, COLUMNS)):
                self.columns(path, nest, buffer, list(indices))
            elif buffer.scope() == "local":
                # What an operand reads of other registers is checked as it is decoded.
                if nest.buffer not in self.depths or buffer.same_as(nest.buffer):
                    self.access(path, nest, buffer, list(indices))
            else:
                rule = f"{buffer.name} must be local, global, or filled by a copy"
                require(buffer.scope() == "global" or buffer in copied, path, rule)
        (self.update if nest.buffer.scope() == "local" else self.store)(path, nest)

    def columns(self, path: Path, nest: Nest, buffer: Buffer, indices: list[Expr]) -> None:
        """Every thread holds its own columns of such a vector, and all warpgroups make it together."""
        varying = [x for x in indices if static(x) != 0]
        whole = len(varying) == 1 and self.analyzer.can_prove_equal(varying[0], nest.variables[-1])
        has_columns = len(nest.loops) > 1 or marked(path, COLUMNS)
        rule = f'{buffer.name} must be one fragment\'s columns, which a "{COLUMNS}" loop has set'
        require(whole and has_columns and self.vectors.get(buffer) == nest.extents[-1], path, rule)
        if buffer.same_as(nest.buffer) and len(nest.loops) > 1:
            value, in_turns = nest.value, marks.value(self.outline.k_loop, marks.PING_PONG, 0)
            loop = next(x for x in path if not any(marks.has(x, y) for y in (TILE, CLUSTER)))
            takes_in = isinstance(value, tirx.Max) and tvm_ffi.structural_equal(value.a, buffer[nest.indices])
            alone = len(find(loop, tirx.BufferStore)) == 1 and not in_turns
            rule = "only `x[j] = max(x[j], ...)` can reduce rows: all of them, in loops of its own"
            fits = takes_in and alone and not uses([value.b, *nest.guards], buffer)
            require(fits and not uses(list(nest.guards), nest.variables[0]), path, rule)

    def store(self, path: Path, nest: Nest) -> None:
        after = nest.buffer.scope() == "global" and not marked(path, STAGES)
        require(after, path, "results go to global memory, after the K loop")
        reads = find(self.outline.root, Load, lambda x: x.source.same_as(nest.buffer))
        in_place = all(tvm_ffi.structural_equal(list(x.indices), list(nest.indices)) for x in reads)
        rule = f"tiles and threads run in any order, so each must have its own elements of {nest.buffer.name}"
        require(in_place and all(self.spreads(nest, loop) for loop in (*path, *nest.loops)), path, rule)

    def spreads(self, nest: Nest, loop: Any) -> bool:
        """Whether the loop moves the store, or only its first iteration stores."""
        binds = find(self.outline.root, tirx.Bind, lambda x: uses(x.value, loop.loop_var))
        if uses(list(nest.indices), loop.loop_var, *[x.var for x in binds]) or self.analyzer.can_prove(
            loop.extent <= 1
        ):
            return True
        with self.analyzer.constraint_scope(loop.loop_var >= 1):
            return any(self.analyzer.can_prove(tirx.Not(guard)) for guard in nest.guards)

    def update(self, path: Path, nest: Nest) -> None:
        if len(nest.loops) == 2 and not uses(list(nest.indices), nest.variables[1]):
            value, old = nest.value, nest.buffer[nest.indices]
            sides = (value.a, value.b) if isinstance(value, tirx.Add | tirx.Max | tirx.Min) else ()
            own = [tvm_ffi.structural_equal(x, old) for x in sides if uses(x, nest.buffer)]
            reduces = own == [True] and itemsize(dtype_of(value)) == 4
            rule = "only a 32-bit max or min, or `x[i] += ...`, can reduce columns, and it takes all of them"
            require(reduces and not uses(list(nest.guards), nest.variables[1]), path, rule)
        for guard in nest.guards:  # it will be dropped
            rule = f"registers cannot be updated under the condition {guard}; pad with pad_einsum"
            require(self.is_edge_of_output(guard), path, rule)

    def is_edge_of_output(self, guard: Expr) -> bool:
        excess = overshoot(guard)
        if excess is None or uses(guard, self.outline.k_loop.loop_var):
            return False
        # TVM may resize an output that is a temporary, and the guards of its store then tell its edges.
        stores = [nest for _, nest in self.outline.fragments if nest.buffer.scope() == "global"]
        excesses = [x for nest in stores for x in map(overshoot, nest.guards) if x is not None]
        edges = [n for nest in stores for n in nest.buffer.shape] + [
            -substitute(x, self.origin) for x in excesses
        ]
        return any(self.analyzer.can_prove_equal(-substitute(excess, self.origin), edge) for edge in edges)

    def access(self, path: Path, nest: Nest, buffer: Buffer, indices: list[Expr]) -> None:
        along = [(at, var) for var in nest.variables for at, index in enumerate(indices) if uses(index, var)]
        axes, corner = [at for at, _ in along], list(indices)
        for at, var in along:
            corner[at] = self.analyzer.simplify(corner[at] - var)
        distinct = len(set(axes)) == len(axes) <= 2 and uses(indices, nest.variables[0])
        rule = f"a thread has only its own registers, so {buffer.name} must be indexed [row + i, column + j]"
        require(distinct and not uses(corner, *nest.variables), path, rule)
        width = self.depths.get(buffer, nest.extents[-1]) if axes[1:] else 0
        is_split = self.outline.extents[CLUSTER] > 1
        self.layout(path, buffer, corner, axes, width, not is_split and not buffer.same_as(nest.buffer))

    def layout(
        self,
        path: Path,
        buffer: Buffer,
        corner: list[Expr],
        axes: list[int],
        width: int,
        only_read: bool = False,
    ) -> None:
        """Every access of a local buffer must agree on which thread holds which element."""
        home, tiles = self.outline.homes.get(buffer, ()), marked(path, TILE)
        moves = uses(corner, *[loop.loop_var for loop in (*tiles, self.outline.k_loop)])
        rule = f"{buffer.name} must belong to one tile; compute its producer and consumers at the tile loops"
        require(len(marked(home, TILE)) == len(tiles) and not moves, path, rule)

        row, *column = (corner[at] for at in axes)
        if only_read and column and (made := self.layouts.get(buffer)) and made.width > width:
            start = static(self.analyzer.simplify(column[0]))  # any groups of one fragment's columns
            if start is not None and start % COLUMN_GROUP == 0 and start % made.width + width <= made.width:
                column, width = [], made.width
        whole = [row % self.shape.m == 0, *[x % width == 0 for x in column]]
        rule = f"a fragment of {buffer.name} starts at a multiple of its own height and width"
        require(all(map(self.analyzer.can_prove, whole)), path, rule)

        own = _Layout(axes, width, *(self.step(path, home, corner, mark) for mark in (WARPGROUP, CLUSTER)))
        first = self.layouts.setdefault(buffer, own)
        rule = f"it cuts {buffer.name} into other fragments than its producer does; split both alike"
        require(own == first or _is_slice(own, first, path), path, rule)

    def step(self, path: Path, home: Path, corner: list[Expr], mark: str) -> Step:
        if self.outline.extents[mark] == 1 or marked(home, mark):
            return None
        (loop,) = marked(path, mark)
        first, second = ([substitute(x, {loop.loop_var: at}) for x in corner] for at in (0, 1))
        step = tuple(static(self.analyzer.simplify(b - a)) for a, b in zip(first, second, strict=True))
        rule = f'the iterations of a "{mark}" loop must have their own accumulators'
        require(None not in step and (any(step) or int(loop.extent) == 1), path, rule)
        return step


def _is_slice(read: _Layout, written: _Layout, path: Path) -> bool:
    """Split-K: each of the first blocks reads its own slice of the columns of every block's partial sums."""
    if (read.axes, read.by_warpgroup) != (written.axes, written.by_warpgroup) or written.by_rank is None:
        return False
    senders = [at for at, step in enumerate(written.by_rank) if step and at not in read.axes]
    owners = int(marked(path, CLUSTER)[0].extent)
    slices = tuple(read.width * (at == read.axes[-1] and owners > 1) for at in range(len(written.by_rank)))
    return len(senders) == 1 and read.by_rank == slices and read.width * owners == written.width
