"""The wgmma family: which tile configs fit on Hopper, and which to take."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tvm import s_tir
from tvm.target import Target

from ..codegen.tiles import budget
from ..errors import Error
from ..targets import Feature, architecture, multiprocessors
from ..tensor_intrin import wgmma
from ..tensor_intrin.instruction import MatrixInstruction
from . import hopper_cost, tiles
from .family import Family
from .matmul import PROMOTION, Matmul
from .tiles import K_TILE, TileConfig

_ROWS = {(row.shape.n, row.a.dtype, row.b.dtype): row for row in wgmma.ROWS}
_MOST_STAGES = 12
_WARPGROUPS_AND_WAVES = ((1, 1), (2, 1), (3, 1), (1, 2), (2, 2))
_PANEL_SLOT = wgmma.M * 128  # the least that a warpgroup's stores need
_BARRIERS = 1024
_SWAP_BELOW = 257  # rows: from here on, neither operand is narrow


def accepts(matmul: Matmul, target: Target) -> bool:
    return (
        architecture(target).has(Feature.WGMMA)
        and (wgmma.WIDTHS[0], matmul.a.dtype, matmul.b.dtype) in _ROWS
        and str(matmul.total.output.dtype) == "float32"
        and matmul.scale_block in (None, PROMOTION)
    )


def instruction(matmul: Matmul, config: TileConfig) -> MatrixInstruction:
    first, second = (matmul.b, matmul.a) if config.swap else (matmul.a, matmul.b)
    return _ROWS[config.n, first.dtype, second.dtype]


def apply(
    sch: s_tir.Schedule, matmul: Matmul, config: TileConfig, target: Target, tensorize: bool = True
) -> None:
    if problem := objection(matmul, config, target):
        raise Error(f"{config} does not fit: {problem}")
    tiles.apply(sch, matmul, config, instruction(matmul, config), tensorize)


def objection(matmul: Matmul, config: TileConfig, target: Target) -> str | None:
    """Why the config cannot be built, or would spill."""
    if config.n not in wgmma.WIDTHS:
        return "n must be a multiple of 8, from 8 to 256"
    if problem := tiles.objection(matmul, config):
        return problem
    if config.warpgroups > max(budget.REBALANCED):
        return f"a block has registers for at most {max(budget.REBALANCED)} warpgroups"
    if (needed := registers(matmul, config)) > (there := budget.thread_registers(config.warpgroups)):
        return f"a thread needs {needed} registers and has {there}: lower n or waves"
    if (needed := shared_memory(matmul, config)) > (there := architecture(target).shared_memory):
        return f"it needs {needed} bytes of shared memory and has {there}: use fewer stages or a smaller tile"
    return None


def registers(matmul: Matmul, config: TileConfig) -> int:
    fragments = config.waves * matmul.parts + matmul.promotes
    return fragments * config.n // 2 + budget.OVERHEAD_REGISTERS + 8 * bool(matmul.scale_block)


def shared_memory(matmul: Matmul, config: TileConfig) -> int:
    """An upper bound."""
    rows, columns = config.rows(wgmma.M), config.n * matmul.parts
    each_stage, once = tiles.staged_inputs(matmul, config, wgmma.M)
    inbox = rows * config.n // tiles.owners(config) * config.split_k * 4 if config.split_k > 1 else 0
    panels = 0 if config.swap and not matmul.transposed else config.warpgroups * _PANEL_SLOT
    return config.stages * ((rows + columns) * K_TILE + each_stage) + once + inbox + panels + _BARRIERS


def space(matmul: Matmul, target: Target) -> list[TileConfig]:
    """Each tiling with every depth, band and unrolling that is worth a trial."""
    configs = []
    for tiling in tilings(matmul, target):
        depths = {tiling.stages, max(tiling.stages - 1, 2), max(tiling.stages // 2, 2)}
        bands = (1,) if hopper_cost.tile_counts(matmul, tiling)[0] == 1 else (2, 4, 8, 16)
        unrolls = (1, 2, 4) if matmul.promotes else (1,)
        configs += [
            replace(tiling, stages=s, band=b, unroll=u) for s, b, u in product(sorted(depths), bands, unrolls)
        ]
    return configs


def tilings(matmul: Matmul, target: Target) -> Iterator[TileConfig]:
    """The tile shapes and clusters that fit and are not plainly wasteful, with as many stages as fit."""
    room, sms = architecture(target).shared_memory, multiprocessors(target)
    clusters = [(1, False, split) for split in (1, 2, 3, 4, 6, 8)] + [(2, False, 1), (2, True, 1)]
    for swap, n, (warpgroups, waves) in product((False, True), wgmma.WIDTHS, _WARPGROUPS_AND_WAVES):
        rows, columns = (matmul.columns, matmul.rows) if swap else (matmul.rows, matmul.columns)
        too_large = n - 8 >= columns or (warpgroups * waves - 1) * wgmma.M >= max(rows, 1)
        too_small = n < min(columns, 32) or (n % 16 and n > 8 and not swap and n < columns)
        if (
            (too_large and (n, warpgroups, waves) != (8, 1, 1))
            or too_small
            or (swap and matmul.rows >= _SWAP_BELOW)
        ):
            continue
        for cluster, across, split_k in clusters:
            config = TileConfig(n, warpgroups, waves, 2, cluster, across, swap, split_k)
            down, along = hopper_cost.tile_counts(matmul, replace(config, cluster=1))
            if split_k > 1 and (
                down * along * matmul.batches * split_k > 2 * sms or matmul.depth < 2 * K_TILE * split_k
            ):
                continue
            if (cluster > 1 and (along if across else down) < 2) or objection(matmul, config, target):
                continue
            least = shared_memory(matmul, config)
            more = (room - least) // (shared_memory(matmul, replace(config, stages=3)) - least)
            yield replace(config, stages=min(2 + more, _MOST_STAGES))


def heuristic(matmul: Matmul, target: Target) -> TileConfig:
    sms = multiprocessors(target)
    return min(tilings(matmul, target), key=lambda config: hopper_cost.microseconds(matmul, config, sms))


FAMILY = Family("wgmma", TileConfig, accepts, space, heuristic, apply)
