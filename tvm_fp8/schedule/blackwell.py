"""The tcgen05 family: which tile configs fit on Blackwell, and which to take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from tvm import s_tir
from tvm.target import Target

from ..codegen.layouts.shared import LINE
from ..codegen.sm100.microscaling import multiplied, scale_bytes, uncast
from ..codegen.tiles import budget
from ..errors import Error
from ..hardware.formats import FORMATS
from ..hardware.targets import Feature, architecture, multiprocessors
from ..ir import Load, bits, ceil_div, static, uses, zero_filled
from ..match.matmul import PROMOTION, Matmul
from ..tensor_intrin import tcgen05
from ..tensor_intrin.instruction import MatrixInstruction
from . import tile_config, tiles, warp_family
from .aliases import with_aliases
from .family import Family
from .tile_config import TileConfig, footprint, k_tile

_ROWS = {(row.modifier, row.shape.n, row.a.dtype, row.b.dtype): row for row in tcgen05.ROWS}
_SCALINGS = {block: name for name, (_, block) in tcgen05.SCALES.items()}
_MOST_STAGES = 12
# Up to this many rows, writing a decoded weight out and reading it back is estimated to take longer
# than all of the matmul on mma.sync, which decodes it in registers.
_MOST_ROWS_FOR_WARPS = 128
_SWAP_BELOW = 257  # rows: from here on, neither operand is narrow
_REGISTERS = budget.thread_registers(2) - budget.OVERHEAD_REGISTERS  # that sums may fill

# The cost model, in cycles of one multiprocessor. Its figures are round numbers from data sheets.
_PRODUCTS_A_CYCLE = 8192
_SHARED_BYTES_A_CYCLE = 128
_L2_BYTES_A_CYCLE = 48
_DRAM_BYTES_A_CYCLE = 4000  # of the whole card
_CYCLES_A_COLUMN = 6  # to store it
_CYCLES_A_PROMOTED_COLUMN = 2.5
_EXCHANGE = 800


@with_aliases
@dataclass(frozen=True)
class Tcgen05Config(TileConfig):
    """A tile is one instruction's 128 rows by `n`, so `warpgroups`, `m_repeats` and `n_repeats` are 1."""

    warpgroups: int = 1
    pair: bool = False  # the cluster of 2 runs each MMA together, and holds its second operand once
    weight_stationary: bool = False  # the `.ws` form


def accepts(matmul: Matmul, target: Target) -> bool:
    return (
        architecture(target).has(Feature.TCGEN05)
        and (tcgen05.PLAIN, tcgen05.M, matmul.a.dtype, matmul.b.dtype) in _ROWS
        and str(matmul.total.output.dtype) == "float32"
        and (matmul.scale_block in (None, PROMOTION) or _is_microscaled(matmul))
        and not _is_better_on_warps(matmul, target)
    )


def _is_better_on_warps(matmul: Matmul, target: Target) -> bool:
    """tcgen05 takes no operand from registers, so a decode before it is a kernel of its own."""
    partner = matmul.rows if matmul.b.decode else matmul.columns if matmul.a.decode else None
    return partner is not None and partner <= _MOST_ROWS_FOR_WARPS and warp_family.accepts(matmul, target)


def _is_microscaled(matmul: Matmul) -> bool:
    """Whether it has MX or NVFP4 scales that the tensor cores can take as they lie."""
    depth, total = static(matmul.k), matmul.total
    row = _ROWS.get((_scaling(matmul), tcgen05.M, matmul.a.dtype, matmul.b.dtype))
    if not (row and row.scales and depth) or depth % LINE:
        return False
    dtype = row.scales[0].dtype
    if FORMATS[dtype].signed and not matmul.unsigned_scales:  # the instruction's have no sign
        return False
    factors = [zero_filled(x)[0] for x in multiplied(matmul.scaled_term)]
    scales = [x for x in map(uncast, factors) if isinstance(x, Load) and str(x.source.dtype) == dtype]
    sides = sorted(tuple(uses(x, axis) for axis in list(total.store.indices)[-2:]) for x in scales)
    return (
        matmul.a.in_place
        and matmul.b.in_place
        and len(factors) == 3
        and sides == [(False, True), (True, False)]
        and all(not x.source.strides for x in scales)
        and all(x.indices[-1].same_as(total.reduction_axes[0]) for x in scales)
        and all((static(x.source.shape[-1]) or 1) % (LINE // row.block) == 0 for x in scales)
    )


def _scaling(matmul: Matmul) -> str:
    return _SCALINGS.get(matmul.scale_block or 0, tcgen05.PLAIN)


def _form(config: Tcgen05Config) -> str:
    if config.pair:
        return tcgen05.PAIR
    return tcgen05.WEIGHT_STATIONARY if config.weight_stationary else tcgen05.PLAIN


def instruction(matmul: Matmul, config: Tcgen05Config) -> MatrixInstruction:
    first, second = (matmul.b, matmul.a) if config.swap else (matmul.a, matmul.b)
    return _ROWS[tcgen05.modifier(_scaling(matmul), _form(config)), config.n, first.dtype, second.dtype]


def apply(
    sch: s_tir.Schedule, matmul: Matmul, config: Tcgen05Config, target: Target, tensorize: bool = True
) -> None:
    if problem := why_unfit(matmul, config, target):
        raise Error(f"{config} does not fit: {problem}")
    tiles.apply(sch, matmul, config, instruction(matmul, config), tensorize)


def why_unfit(matmul: Matmul, config: Tcgen05Config, target: Target) -> str | None:
    """Why the config cannot be built, or would spill."""
    microscaled, widths = _scaling(matmul), tcgen05.WIDTHS[_form(config)]
    if config.weight_stationary and (config.pair or microscaled):
        return "`weight_stationary` goes with neither `pair` nor MX or NVFP4 scales"
    if config.n not in widths:
        return f"n must be one of {', '.join(map(str, widths))}"
    if (config.warpgroups, config.m_repeats, config.n_repeats) != (1, 1, 1) or config.ping_pong:
        return "warpgroups, m_repeats and n_repeats must be 1, with no ping_pong"
    if config.pair and (config.cluster != 2 or config.across):
        return "a pair is a cluster of 2, one below the other"
    if microscaled and config.split_k > 1:
        return "split-K cannot take MX or NVFP4 scales"
    if problem := tile_config.why_unfit(matmul, config, instruction(matmul, config)):
        return problem
    if (needed := (matmul.parts + (matmul.scale_block == PROMOTION)) * config.n // 2) > _REGISTERS:
        return f"a thread needs {needed} registers for its sums and has {_REGISTERS}: lower n"
    if (needed := _footprint(matmul, config).total(config.stages)) > (
        there := architecture(target).shared_memory
    ):
        return f"it needs {needed} bytes of shared memory and has {there}: use fewer stages or a smaller tile"
    return None


def _footprint(matmul: Matmul, config: Tcgen05Config) -> budget.Footprint:
    row = instruction(matmul, config)
    staged = footprint(matmul, config, row)
    if not row.scales:
        return staged
    scales = [scale_bytes(row, rows) for rows in (tcgen05.M, *[config.n] * matmul.parts)]
    operands = _stage_rows(matmul, config) * _line(matmul, row)
    return replace(staged, operands=operands, each_stage=scales, each_tile=[])


def _line(matmul: Matmul, row: MatrixInstruction) -> int:
    """The bytes of an operand's row in a stage."""
    return _depth(matmul) * tcgen05.K // row.shape.k


def _depth(matmul: Matmul) -> int:
    return k_tile(matmul, _ROWS[tcgen05.PLAIN, tcgen05.M, matmul.a.dtype, matmul.b.dtype])


def _stage_rows(matmul: Matmul, config: Tcgen05Config) -> int:
    return tcgen05.M + config.n * matmul.parts // (1 + config.pair)


def space(matmul: Matmul, target: Target) -> list[Tcgen05Config]:
    """Each tiling with every depth, band and form that is worth a trial."""
    configs = []
    for tiling in tilings(matmul, target):
        depths = {tiling.stages, max(tiling.stages - 1, 2), max(tiling.stages // 2, 2)}
        bands = (1,) if _tile_counts(matmul, tiling)[0] == 1 else (2, 4, 8, 16)
        configs += [
            replace(tiling, stages=stages, band=band, weight_stationary=stationary)
            for stages, band, stationary in product(sorted(depths), bands, (False, True))
        ]
    return [config for config in configs if not why_unfit(matmul, config, target)]


def tilings(matmul: Matmul, target: Target) -> Iterator[Tcgen05Config]:
    """The tile shapes and clusters that fit and are not plainly wasteful, with as many stages as fit."""
    room, sms = architecture(target).shared_memory, multiprocessors(target)
    alone = Tcgen05Config(stages=2)
    shared = [
        replace(alone, cluster=2, pair=True),
        replace(alone, cluster=2),
        replace(alone, cluster=2, across=True),
    ]
    clusters = [replace(alone, split_k=split) for split in (1, 2, 4, 8)] + shared
    swaps = (False, True) if matmul.rows < _SWAP_BELOW else (False,)
    for swap, n, cluster in product(swaps, tcgen05.WIDTHS[tcgen05.PLAIN], clusters):
        config = replace(cluster, n=n, swap=swap)
        down, along = _tile_counts(matmul, replace(config, cluster=1))
        too_wide = n - 16 >= max(matmul.rows if swap else matmul.columns, 1) and not matmul.epilogue.amax
        too_split = config.split_k > 1 and (
            down * along * matmul.batches * config.split_k > sms
            or matmul.depth < 2 * _depth(matmul) * config.split_k
        )
        lonely = config.cluster > 1 and (along if config.across else down) < 2
        if too_wide or too_split or lonely or why_unfit(matmul, config, target):
            continue
        yield replace(config, stages=min(_footprint(matmul, config).most_stages(room), _MOST_STAGES))


def heuristic(matmul: Matmul, target: Target) -> Tcgen05Config:
    def cost(config: Tcgen05Config) -> tuple[int, float]:
        copies = tile_config.repacked(matmul, config, instruction(matmul, config))
        return len(copies), cycles(matmul, config, target)

    return min(tilings(matmul, target), key=cost)


def _tile_counts(matmul: Matmul, config: Tcgen05Config) -> tuple[int, int]:
    """Down and along, in the tiles of whole clusters."""
    rows, columns = (matmul.columns, matmul.rows) if config.swap else (matmul.rows, matmul.columns)
    down, along = (1, config.cluster) if config.across else (config.cluster, 1)
    return ceil_div(max(rows, 1), tcgen05.M * down), ceil_div(max(columns, 1), config.n * along)


def cycles(matmul: Matmul, config: Tcgen05Config, target: Target) -> float:
    """A K tile takes as long as its slowest resource, and an epilogue hides behind the next tile."""
    n, (down, along) = config.n * matmul.parts, _tile_counts(matmul, config)
    blocks = down * along * matmul.batches // matmul.parts * config.cluster * config.split_k
    line = _line(matmul, instruction(matmul, config))
    fetched = tcgen05.M + n - (tcgen05.M if config.across else n) * (1 - 1 / config.cluster)
    limits = (
        tcgen05.M * n * line / _PRODUCTS_A_CYCLE,
        _stage_rows(matmul, config) * line / _SHARED_BYTES_A_CYCLE,
        fetched * line / _L2_BYTES_A_CYCLE,
        n * _CYCLES_A_PROMOTED_COLUMN * (matmul.scale_block == PROMOTION),
    )
    step = (max(limits) + 0.1 * sum(limits)) * (1 + 1 / config.stages**2)  # they overlap, but never wholly
    loop = ceil_div(matmul.depth, _depth(matmul) * config.split_k) * step
    epilogue = n * _CYCLES_A_COLUMN + _EXCHANGE * (config.split_k > 1)
    busy = ceil_div(blocks, multiprocessors(target)) * max(loop, epilogue) + min(loop, epilogue)
    read = matmul.rows * bits(matmul.a.dtype) + matmul.columns * bits(matmul.b.dtype)
    memory = read / 8 * matmul.depth * matmul.batches / _DRAM_BYTES_A_CYCLE
    return float(max(busy, memory) + 0.1 * min(busy, memory))


FAMILY = Family("tcgen05", Tcgen05Config, accepts, space, heuristic, apply, why_unfit, cycles)
