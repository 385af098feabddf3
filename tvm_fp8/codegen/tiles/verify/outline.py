"""Sorts a tile kernel's statements by kind, and checks its instruction and the order of its loops."""

from itertools import pairwise
from typing import Any, NoReturn

from tvm import tirx

from ....errors import Error
from ....hardware.targets import ARCHITECTURES, Feature, architecture
from ....ir import Buffer, Load, Stmt, dtype_of, find, statements, static
from ....tensor_intrin.instruction import Memory
from ....tensor_intrin.table import INSTRUCTIONS
from .. import marks
from ..kernel import COMPUTE, HOMES, MOST_CLUSTER, Nest, analyzer_for
from ..marks import CLUSTER, COPY, FRAGMENT, PING_PONG, STAGES, TILE, WARPGROUP
from ..ops import AsyncMma

_MOST_UNROLLED = 64
_ORDER = (TILE, CLUSTER, STAGES, WARPGROUP)

Path = tuple[Any, ...]  # the loops around a statement, outermost first


def refuse(path: Path, rule: str) -> NoReturn:
    where = f"loop {path[-1].loop_var.name}" if path else "the function"
    raise Error(f"cannot lower {where}: {rule}")


def require(holds: Any, path: Path, rule: str) -> None:
    if not holds:
        refuse(path, rule)


def marked(loops: Any, mark: str) -> list[Any]:
    return [loop for loop in loops if marks.has(loop, mark)]


def _is_uniform_branch(stmt: Stmt, path: Path) -> bool:
    """Work on registers that a whole warpgroup does or skips, such as a mask that few K tiles need."""
    if not isinstance(stmt, tirx.IfThenElse) or stmt.else_case is not None or not marked(path, STAGES):
        return False
    nests = [Nest.parse(x, FRAGMENT) for x in statements(stmt.then_case)]
    on_registers = all(x and x.buffer.scope() == "local" and not AsyncMma.within(stmt) for x in nests)
    return on_registers and all(load.source.scope() == "global" for load in find(stmt.condition, Load))


class Outline:
    def __init__(self, root: Stmt, target: Any, portable: bool) -> None:
        self.root, self.analyzer, self.loops = root, analyzer_for(root), find(root, tirx.For)
        self.mmas: list[tuple[Path, AsyncMma]] = []
        self.copies: list[tuple[Path, Nest]] = []
        self.fragments: list[tuple[Path, Nest]] = []
        self.homes: dict[Buffer, Path] = {}  # where each buffer is allocated
        self._find_instruction(target, portable)
        self._sort(root, ())
        self._check_tile_loops()
        self.k_loop = self._k_loop()
        home = HOMES[self.row.d.memory]
        self.extents = {
            CLUSTER: self._extent(CLUSTER, MOST_CLUSTER),
            WARPGROUP: self._extent(WARPGROUP, home.most_warpgroups),
        }
        if marks.value(self.k_loop, PING_PONG, 0):
            alone = self.extents[WARPGROUP] == 1 and home.issuer == COMPUTE
            require(alone, (self.k_loop,), f'"{PING_PONG}" goes with wgmma, and tiles of one warpgroup')
        for path, _ in (*self.mmas, *self.fragments):
            self._check_order(path)
            self._check_threads(path)
        for path, _ in self.copies:
            self._check_order(path)
            plain = all(loop.annotations for loop in path) and not marked(path, WARPGROUP)
            require(
                plain, path, "a copy serves all warpgroups, so it lies right under a tile, cluster or K loop"
            )

    def _find_instruction(self, target: Any, portable: bool) -> None:
        found, machine = AsyncMma.within(self.root), architecture(target)
        path = tuple(loop for loop in self.loops[::-1] if AsyncMma.within(loop))
        self.row, self.swapped = INSTRUCTIONS[found[0].instruction], found[0].swapped
        # Sums in registers may each have an instruction of their own, if all lie the same way.
        apart = all(
            INSTRUCTIONS[x.instruction].d.memory == Memory.REGISTERS and x.swapped == self.swapped
            for x in found
        )
        for mma in found:
            same = [x for x in found if x.d.source.same_as(mma.d.source) or not apart]
            variants = sorted({x.instruction + ("_swapped" if x.swapped else "") for x in same})
            require(
                len(variants) == 1, path, f"these sums take one instruction, not {' and '.join(variants)}"
            )
        able = ", ".join(name for name, x in ARCHITECTURES.items() if x.has(self.row.needs))
        rule = f"{machine.name} has no {self.row.name}; compile for {able}"
        require(machine.has(Feature.MMA_SYNC if portable else self.row.needs), path, rule)

    def _sort(self, body: Stmt, path: Path) -> None:
        for stmt in statements(body):
            if isinstance(stmt, tirx.AllocBuffer):
                self.homes[stmt.buffer] = path
            elif AsyncMma.matches(stmt):
                self.mmas.append((path, AsyncMma.of(stmt)))
            elif mark := next((x for x in (COPY, FRAGMENT) if marks.has(stmt, x)), None):
                nest = Nest.parse(stmt, mark)
                if nest is None or any(static(loop.extent) is None for loop in nest.loops):
                    refuse((stmt,), f'"{mark}" goes on every loop of a static nest around one store')
                (self.copies if mark == COPY else self.fragments).append(((*path, stmt), nest))
            elif isinstance(stmt, tirx.For):
                self._sort(stmt.body, (*path, stmt))
            elif (
                isinstance(stmt, tirx.Bind) and "int" in dtype_of(stmt.var) and path == (*marked(path, TILE),)
            ):
                memories = {load.source.scope() for load in find(stmt.value, Load)}
                require(memories <= {"global"}, path, f"{stmt.var.name} can be read only from global memory")
            elif _is_uniform_branch(stmt, path):
                self._sort(stmt.then_case, path)
            else:
                refuse(
                    path,
                    f'each store must lie in loops marked "{COPY}" or "{FRAGMENT}", and nothing may be bound '
                    f"to a thread or lie under a condition; found a {type(stmt).__name__}",
                )

    def _check_tile_loops(self) -> None:
        path, _ = self.mmas[0]
        tiles = marked(path, TILE)
        outermost = 2 <= len(tiles) == len(marked(self.loops, TILE)) and tiles[0].same_as(path[0])
        nested = all(outer.body.same_as(inner) for outer, inner in pairwise(tiles))
        rule = f'the two or more outermost loops must be marked "{TILE}", with nothing between them'
        require(outermost and nested, path[:1], rule)

    def _k_loop(self) -> Any:
        loops = marked(self.loops, STAGES)
        require(len(loops) == 1, self.mmas[0][0], f'exactly one loop must be marked "{STAGES}"')
        require(marks.value(loops[0], STAGES) >= 2, tuple(loops), "a pipeline needs at least 2 stages")
        return loops[0]

    def _extent(self, mark: str, most: int) -> int:
        loops = marked(self.loops, mark)
        for loop in loops:
            require(
                0 < (static(loop.extent) or 0) <= most, (loop,), f'a "{mark}" loop has 1 to {most} iterations'
            )
        return max((int(loop.extent) for loop in loops), default=1)

    def _check_order(self, path: Path) -> None:
        levels = [
            next((at for at, x in enumerate(_ORDER) if marks.has(loop, x)), len(_ORDER)) for loop in path
        ]
        once = all(len(marked(path, mark)) <= 1 for mark in _ORDER[1:])
        rule = "loops go, from the outside: tiles; at most one each of cluster, stages, warpgroup; the rest"
        require(levels == sorted(levels) and once, path, rule)
        for loop in path:
            if not any(marks.has(loop, mark) for mark in marks.ALL):
                serial = loop.kind in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED)
                rule = f"an unmarked loop is unrolled, so it is serial, with 1 to {_MOST_UNROLLED} iterations"
                require(serial and 0 < (static(loop.extent) or 0) <= _MOST_UNROLLED, (loop,), rule)

    def _check_threads(self, path: Path) -> None:
        """Work that no loop spreads would be done by every warpgroup, or by every block."""
        warpgroups, blocks = (
            max((int(x.extent) for x in marked(path, mark)), default=0) for mark in (WARPGROUP, CLUSTER)
        )
        count, cluster = self.extents[WARPGROUP], self.extents[CLUSTER]
        rule = f'all work on fragments lies in a "{WARPGROUP}" loop of {count} iterations'
        require(max(warpgroups, 1) == (1 if marked(path, marks.COLUMNS) else count), path, rule)
        fewest = cluster if marked(path, STAGES) else 1
        rule = f'all work on fragments lies in a "{CLUSTER}" loop, and the K loop in the longest'
        require(cluster == 1 or blocks >= fewest, path, rule)
