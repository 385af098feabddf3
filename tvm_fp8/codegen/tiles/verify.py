"""Refuses a schedule that the later passes cannot lower, naming the loop and the rule."""

from itertools import pairwise
from typing import Any, NoReturn

import tvm_ffi
from tvm import tirx

from ..._ir import (
    Buffer,
    Load,
    Stmt,
    dtype_of,
    find,
    is_zero,
    itemsize,
    overshoot,
    statements,
    static,
    substitute,
    unpacked_size,
    uses,
)
from ...errors import Error
from ...targets import ARCHITECTURES, architecture
from ...tensor_intrin import tcgen05
from ...tensor_intrin.asynchronous import SHARED
from ...tensor_intrin.ops import MMA_ASYNC
from ...tensor_intrin.table import INSTRUCTIONS
from . import budget, marks
from .copies import source_box
from .kernel import (
    COLUMN_GROUP,
    MOST_CLUSTER,
    SWIZZLE_BYTES,
    SWIZZLE_ROWS,
    Nest,
    accesses,
    analyzer_for,
    calls,
)
from .ops import target_of

_MOST_UNROLLED = 64

Path = tuple[Any, ...]  # the loops around a statement, outermost first


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.VerifyTiles")
def verify_tiles(func: Any, _mod: Any, _context: Any) -> Any:
    for stmt in statements(func.body):
        if calls(stmt, MMA_ASYNC):
            _Verifier(stmt, func.attrs["target"]).run()
        elif find(stmt, tirx.AllocBuffer, lambda x: x.buffer.scope().startswith("shared")):
            raise Error(
                "a function with a wgmma or tcgen05 kernel cannot use shared memory elsewhere: split it in two"
            )
        elif isinstance(stmt, tirx.For) and not find(
            stmt, tirx.AttrStmt, lambda x: x.attr_key == "thread_extent"
        ):
            refuse((stmt,), "it is bound to no thread; bind it, or let tvm_fp8.compile schedule it")
    return func


def refuse(path: Path, rule: str) -> NoReturn:
    where = f"loop {path[-1].loop_var.name}" if path else "the function's body"
    raise Error(f"cannot lower {where}: {rule}")


def require(holds: Any, path: Path, rule: str) -> None:
    if not holds:
        refuse(path, rule)


def _marked(path: Path, mark: str) -> list[Any]:
    return [loop for loop in path if marks.has(loop, mark)]


class _Verifier:
    def __init__(self, root: Stmt, target: Any) -> None:
        self.root, self.architecture, self.analyzer = root, architecture(target), analyzer_for(root)
        self.mmas: list[tuple[Path, Any]] = []
        self.copies: list[tuple[Path, Nest]] = []
        self.fragments: list[tuple[Path, Nest]] = []
        self.homes: dict[Buffer, Path] = {}
        self.layouts: dict[Buffer, tuple[Any, ...]] = {}
        self.loops = find(root, tirx.For)

    def run(self) -> None:
        self.check_instructions()
        self.walk(self.root, ())
        self.check_loops()
        for path, nest in self.copies:
            self.check_copy(path, nest)
        for path, call in self.mmas:
            self.check_mma(path, call)
        for path, nest in self.fragments:
            self.check_fragment(path, nest)

    def check_instructions(self) -> None:
        found = calls(self.root, MMA_ASYNC)
        path = tuple(loop for loop in self.loops[::-1] if calls(loop, MMA_ASYNC))
        variants = sorted({call.args[0].value + "_swapped" * int(call.args[4]) for call in found})
        require(len(variants) == 1, path, f"a kernel uses one instruction, not {' and '.join(variants)}")
        self.row, self.swapped = INSTRUCTIONS[found[0].args[0].value], bool(int(found[0].args[4]))
        able = ", ".join(name for name, x in ARCHITECTURES.items() if x.has(self.row.needs))
        rule = f"{self.architecture.name} has no {self.row.name}; compile for {able}"
        require(self.architecture.has(self.row.needs), path, rule)

    def walk(self, body: Stmt, path: Path) -> None:
        for stmt in statements(body):
            if isinstance(stmt, tirx.AllocBuffer):
                self.homes[stmt.buffer] = path
            elif MMA_ASYNC.matches(stmt):
                self.mmas.append((path, stmt.value))
            elif marks.has(stmt, marks.COPY) or marks.has(stmt, marks.FRAGMENT):
                mark = marks.COPY if marks.has(stmt, marks.COPY) else marks.FRAGMENT
                nest = Nest.parse(stmt, mark)
                if nest is None or any(static(loop.extent) is None for loop in nest.loops):
                    refuse((stmt,), f'"{mark}" goes on every loop of a static nest around one store')
                (self.copies if mark == marks.COPY else self.fragments).append(((*path, stmt), nest))
            elif isinstance(stmt, tirx.For):
                self.walk(stmt.body, (*path, stmt))
            else:
                refuse(
                    path,
                    f'each store must lie in loops marked "{marks.COPY}" or "{marks.FRAGMENT}", and nothing may be bound to a thread or lie under a condition; found a {type(stmt).__name__}',
                )

    def check_loops(self) -> None:
        path, _ = self.mmas[0]
        tiles, k_loops = _marked(path, marks.TILE), [x for x in self.loops if marks.has(x, marks.STAGES)]
        nested = all(x.body.same_as(y) for x, y in pairwise(tiles))
        whole = len(tiles) == sum(marks.has(x, marks.TILE) for x in self.loops)
        require(
            len(tiles) >= 2 and tiles[0].same_as(path[0]) and nested and whole,
            path[:1],
            f'the two or more outermost loops must be marked "{marks.TILE}", with nothing between them',
        )
        require(len(k_loops) == 1, path, f'exactly one loop must be marked "{marks.STAGES}"')
        (self.k_loop,) = k_loops
        require(
            marks.value(self.k_loop, marks.STAGES) >= 2, (self.k_loop,), "a pipeline needs at least 2 stages"
        )
        self.extents = {}
        most_warpgroups = 1 if self.row.family == tcgen05.FAMILY else max(budget.REBALANCED)
        for mark, most in ((marks.CLUSTER, MOST_CLUSTER), (marks.WARPGROUP, most_warpgroups)):
            loops = [x for x in self.loops if marks.has(x, mark)]
            for loop in loops:
                require(
                    0 < (static(loop.extent) or 0) <= most,
                    (loop,),
                    f'a "{mark}" loop has 1 to {most} iterations',
                )
            self.extents[mark] = max((int(x.extent) for x in loops), default=1)
        for around, _ in (*self.mmas, *self.fragments, *self.copies):
            self.check_path(around, is_copy=marks.has(around[-1], marks.COPY))

    def check_path(self, path: Path, is_copy: bool) -> None:
        order = [marks.TILE, marks.CLUSTER, marks.STAGES, marks.WARPGROUP, None]
        levels = [
            next(at for at, mark in enumerate(order) if mark is None or marks.has(x, mark)) for x in path
        ]
        rule = (
            "from the outside, loops go: tiles, at most one each of cluster, stages and warpgroup, the rest"
        )
        require(levels == sorted(levels) and all(levels.count(at) <= 1 for at in (1, 2, 3)), path, rule)
        for loop in path[len(levels) - levels.count(4) :]:
            if not set(loop.annotations.keys()) & set(marks.ALL):
                plain = loop.kind in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED) and not is_copy
                rule = f"an unmarked loop is unrolled, so it is serial, holds no copy, and has 1 to {_MOST_UNROLLED} iterations"
                require(plain and 0 < (static(loop.extent) or 0) <= _MOST_UNROLLED, (loop,), rule)
        groups, ranks = _marked(path, marks.WARPGROUP), _marked(path, marks.CLUSTER)
        if is_copy:
            require(not groups, path, "a copy serves all warpgroups, so it lies outside their loop")
            return
        count = self.extents[marks.WARPGROUP]
        rule = f'all work on fragments lies in a "{marks.WARPGROUP}" loop of {count} iterations'
        require((int(groups[0].extent) if groups else 1) == count, path, rule)
        whole = not _marked(path, marks.STAGES) or (
            ranks and int(ranks[0].extent) == self.extents[marks.CLUSTER]
        )
        require(
            self.extents[marks.CLUSTER] == 1 or (ranks and whole),
            path,
            f'all work on fragments lies in a "{marks.CLUSTER}" loop, and the K loop in the longest',
        )

    def check_copy(self, path: Path, nest: Nest) -> None:
        sources = {load.source.scope() for load in find(nest.value, Load)}
        require(
            nest.buffer.scope() == SHARED and sources <= {"global"},
            path,
            f'a copy goes from global memory to "{SHARED}"',
        )
        once = sum(other.buffer.same_as(nest.buffer) for _, other in self.copies) == 1
        require(
            once and find(self.root, Load, lambda x: x.source.same_as(nest.buffer)),
            path,
            f"{nest.buffer.name} must be filled by one copy, and read",
        )

    def check_mma(self, path: Path, call: Any) -> None:
        require(_marked(path, marks.STAGES), path, f'an MMA lies in the "{marks.STAGES}" loop')
        d, *operands = (target_of(x) for x in call.args[1:4])
        for operand in operands:
            self.check_operand(path, operand)
        if self.row.modifier == tcgen05.PAIR:
            self.check_pair(path, operands[not self.swapped].source)
        axes = [len(d.indices) - 2, len(d.indices) - 1]
        self.check_layout(path, d.source, d.indices, axes[::-1] if self.swapped else axes, self.row.shape.n)

        touching = [
            (p, x)
            for p, x in self.fragments
            if _marked(p, marks.STAGES) and any(b.same_as(d.source) for b, _ in accesses(p[-1]))
        ]
        steps = [
            x
            for x in path
            if not x.annotations
            and uses(operands, x.loop_var)
            and not uses(d, x.loop_var)
            and uses([y.indices[-1] for y in operands], x.loop_var)
        ]
        for around, _ in touching:
            starts_afresh = touching[0][1].buffer.same_as(d.source) and is_zero(touching[0][1].value)
            between = any(x.same_as(y) for x in steps for y in around)
            rule = f"it touches the accumulator {d.source.name} while MMAs into it are in flight; move it after the K loop, or factor out a partial sum that starts from zero each K tile"
            folded = self.row.modifier == tcgen05.MICROSCALED  # `fold_scales` has stricter rules
            require(folded or (starts_afresh and not between), around, rule)

    def check_pair(self, path: Path, halved: Buffer) -> None:
        where, nest = next((p, x) for p, x in self.copies if x.buffer.same_as(halved))
        ranks = [x.loop_var for x in _marked(where, marks.CLUSTER)]
        box = source_box(nest, 2, self.analyzer)
        same = box and not uses(box.corner, *ranks) and nest.extents[-2] == self.row.shape.n
        rule = f"{self.row.name} needs a cluster of 2 that shares {halved.name}, in tiles of its width"
        require(self.extents[marks.CLUSTER] == 2 and same, path, rule)

    def check_operand(self, path: Path, operand: Any) -> None:
        buffer = operand.source
        copy = next(
            ((p, x) for p, x in self.copies if x.buffer.same_as(buffer) and _marked(p, marks.STAGES)), None
        )
        if copy is None:
            refuse(
                path,
                f'{buffer.name} must be filled by a "{marks.COPY}" nest inside the "{marks.STAGES}" loop',
            )
        where, nest = copy
        fits = (
            len(nest.loops) >= 2
            and nest.extents[-1] * unpacked_size(buffer.dtype) == SWIZZLE_BYTES
            and nest.extents[-2] % SWIZZLE_ROWS == 0
        )
        require(
            fits and static(buffer.shape[-1]) == nest.extents[-1],
            where,
            f"an operand's tile is {SWIZZLE_BYTES} bytes of K wide, and a multiple of {SWIZZLE_ROWS} rows high; this is {nest.extents}",
        )
        box = source_box(nest, 2, self.analyzer)
        rule = "TMA copies a box of a tensor whose K is contiguous and whose rows are a multiple of 16 bytes (of 128 values, for FP6 and FP4), and pads only with zeros, only beyond its edges; repack the operand with a cache_read to global first"
        require(box and box.aligned(self.analyzer), where, rule)
        row, column = operand.indices[-2:]
        aligned = self.analyzer.can_prove(tirx.all(row % SWIZZLE_ROWS == 0, column % self.row.shape.k == 0))
        require(
            aligned,
            path,
            f"an operand starts at a multiple of {SWIZZLE_ROWS} rows and {self.row.shape.k} columns",
        )

    def check_fragment(self, path: Path, nest: Nest) -> None:
        rows, *columns = nest.extents
        rule = f"a fragment is {self.row.shape.m} rows, outermost, by a multiple of {COLUMN_GROUP} columns; this is {nest.extents}"
        require(
            rows == self.row.shape.m and len(columns) <= 1 and all(x % COLUMN_GROUP == 0 for x in columns),
            path,
            rule,
        )
        for buffer, indices in accesses(path[-1]):
            if buffer.scope() == "local":
                self.check_register_access(path, nest, buffer, indices)
            else:
                filled = any(x.buffer.same_as(buffer) for _, x in self.copies)
                require(
                    buffer.scope() == "global" or filled,
                    path,
                    f"{buffer.name} must be local, global, or filled by a copy",
                )
        if nest.buffer.scope() == "local":
            self.check_update(path, nest)
            return
        require(
            nest.buffer.scope() == "global" and not _marked(path, marks.STAGES),
            path,
            "results go to global memory, after the K loop",
        )
        spread = all(
            uses(list(nest.indices), x.loop_var)
            or self.analyzer.can_prove(x.extent <= 1)
            or self.overhangs(nest, x)
            for x in (*path, *nest.loops)
        )
        own = find(self.root, Load, lambda x: x.source.same_as(nest.buffer))
        in_place = all(tvm_ffi.structural_equal(list(x.indices), list(nest.indices)) for x in own)
        require(
            spread and in_place,
            path,
            f"tiles and threads run in any order, so each must have its own elements of {nest.buffer.name}",
        )

    def overhangs(self, nest: Nest, loop: Any) -> bool:
        """Whether a guard keeps all but the loop's first iteration from storing."""
        with self.analyzer.constraint_scope(loop.loop_var >= 1):
            return any(self.analyzer.can_prove(tirx.Not(guard)) for guard in nest.guards)

    def check_update(self, path: Path, nest: Nest) -> None:
        if len(nest.loops) == 2 and not uses(list(nest.indices), nest.variables[1]):
            reduces = isinstance(nest.value, tirx.Max | tirx.Min) and itemsize(dtype_of(nest.value)) == 4
            require(
                reduces and not uses(list(nest.guards), nest.variables[1]),
                path,
                "only a 32-bit max or min can reduce columns, and it takes all of them",
            )
        extents = [n for _, x in self.fragments if x.buffer.scope() == "global" for n in x.buffer.shape]
        for guard in nest.guards:  # it is dropped, so it may only exclude what is never stored
            excess = overshoot(guard)
            edge = excess is not None and -substitute(excess, {x.loop_var: 0 for x in self.loops})
            clips = excess is not None and any(self.analyzer.can_prove_equal(edge, n) for n in extents)
            require(
                clips and not uses(guard, self.k_loop.loop_var),
                path,
                f"registers cannot be updated under the condition {guard}; pad with pad_einsum",
            )

    def check_register_access(self, path: Path, nest: Nest, buffer: Buffer, indices: Any) -> None:
        axes, corner = [], list(indices)
        for var in nest.variables:
            along = [at for at, index in enumerate(indices) if uses(index, var)]
            for at in along:
                corner[at] = self.analyzer.simplify(corner[at] - var)
            axes += along
        own = (
            axes
            and len(set(axes)) == len(axes) <= 2
            and uses(list(indices), nest.variables[0])
            and not uses(corner, *nest.variables)
        )
        require(
            own,
            path,
            f"a thread reaches only its own registers, so {buffer.name} must be indexed [row + i, column + j]",
        )
        self.check_layout(path, buffer, corner, axes, nest.extents[1] if axes[1:] else 0)

    def check_layout(self, path: Path, buffer: Buffer, corner: Any, axes: list[int], width: int) -> None:
        """Every access of a local buffer must agree on which thread holds which element."""
        home = self.homes.get(buffer, ())
        inside = len(_marked(home, marks.TILE)) == len(_marked(path, marks.TILE))
        moving = [x.loop_var for x in (*_marked(path, marks.TILE), self.k_loop)]
        require(
            inside and not uses(list(corner), *moving),
            path,
            f"{buffer.name} must belong to one tile; compute its producer and its consumers at the tile loops",
        )
        by_warpgroup, by_rank = (
            self.step(path, home, corner, mark) for mark in (marks.WARPGROUP, marks.CLUSTER)
        )
        start = [
            static(self.analyzer.simplify(substitute(corner[at], {x.loop_var: 0 for x in self.loops})))
            for at in axes
        ]
        whole = self.analyzer.can_prove(corner[axes[0]] % self.row.shape.m == 0) and not any(start[1:])
        require(
            whole,
            path,
            f"a fragment of {buffer.name} starts at a multiple of {self.row.shape.m} rows, in its first column",
        )
        known = self.layouts.setdefault(buffer, (axes, by_warpgroup, by_rank, width))
        rule = f"it cuts {buffer.name} into other fragments than its producer does; the row loop comes first, and is split alike"
        require(known[:2] == (axes, by_warpgroup), path, rule)
        if known[2:] != (by_rank, width):  # the one exception: a slice of other blocks' partial sums
            senders = [at for at, step in enumerate(known[2] or ()) if step and at not in axes]
            ranks = _marked(path, marks.CLUSTER)
            owners = int(ranks[0].extent) if ranks else 0
            slices = tuple(width * (at == axes[-1] and owners > 1) for at in range(len(corner)))
            require(len(senders) == 1 and by_rank == slices and width * owners == known[3], path, rule)

    def step(self, path: Path, home: Path, corner: Any, mark: str) -> tuple[Any, ...] | None:
        """How far the corner moves from one iteration of the marked loop to the next."""
        loops = _marked(path, mark)
        if self.extents[mark] == 1 or _marked(home, mark):
            return None
        var = loops[0].loop_var
        steps = tuple(
            static(self.analyzer.simplify(substitute(x, {var: 1}) - substitute(x, {var: 0}))) for x in corner
        )
        require(
            None not in steps and (any(steps) or int(loops[0].extent) == 1),
            path,
            f'the iterations of a "{mark}" loop must have their own accumulators',
        )
        return steps
