"""The wgmma family: which tile configs fit on Hopper, and which to take."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from tvm import s_tir
from tvm.target import Target

from ..codegen.layouts.shared import CORE_ROWS
from ..codegen.tiles import budget
from ..codegen.tiles.kernel import MOST_CLUSTER, WARPGROUP_THREADS
from ..errors import Error
from ..hardware.targets import Feature, architecture, multiprocessors
from ..ir import ceil_div, dtype_of, itemsize, static
from ..match.decode import SPAN
from ..match.matmul import PROMOTION, Matmul
from ..tensor_intrin import wgmma
from ..tensor_intrin.instruction import MatrixInstruction
from . import hopper_cost, tile_config, tiles
from .family import Family, stacked
from .tile_config import TileConfig, footprint, k_tile, promotes, repacked

_MOST_STAGES = 20
_FRAGMENT_GRIDS: tuple[dict[str, Any], ...] = (
    *({"warpgroups": count} for count in (1, 2, 3)),
    {"m_repeats": 2},
    {"n_repeats": 2},
    *({"warpgroups": 1, "m_repeats": count, "ping_pong": True} for count in (1, 2, 3)),
)
_MATRIX_FETCHES: tuple[dict[str, Any], ...] = ({"preload": True, "borrow": True}, {"preload": True}, {})
_BANDS = (8, 16, 32, 4)
_FINALISTS = 16  # the tilings that the heuristic tries with every band
_SPLITS = range(2, MOST_CLUSTER + 1)
_FEWEST_HALVED, _FEWEST_SHARED = 4, 3  # stages
_RESIDENTS = (2, 3, 4)
_MOST_SPLIT_BLOCKS = 2  # for each multiprocessor
_MOST_SWAPPED_ROWS = 4096  # beyond, any tile divides M well enough
_FEW_ROWS = 256  # up to here, reading B is what takes the time
_PREFETCH = 4
_MOST_GATED_ROWS = 32  # as measured: with more, a second kernel costs less
_MOST_SCATTERED = 64  # columns of a swapped tile that is stored value by value
_NARROWEST_TRANSPOSED = 32


def accepts(matmul: Matmul, target: Target) -> bool:
    return (
        architecture(target).has(Feature.WGMMA)
        and (row := hopper_cost.find_row(matmul)) is not None
        and dtype_of(matmul.product.store.value) == row.d.dtype
        and (matmul.scale_block in (None, PROMOTION) or _has_small_blocks(matmul, row))
        and not (matmul.decoded and _hinders_decode(matmul))
    )


def _hinders_decode(matmul: Matmul) -> bool:
    """A decoded B gives the tile's rows, which a gate can only share with a quantizer."""
    return matmul.decoded is matmul.a if matmul.epilogue.amax else bool(matmul.epilogue.gate)


def is_slowed_by_gate(matmul: Matmul, target: Target) -> bool:
    """Beside a decode, a gate halves the rows that share it, and each thread scales a quarter of them."""
    is_gated = matmul.decoded and matmul.epilogue.amax
    return bool(is_gated and matmul.rows > _MOST_GATED_ROWS and accepts(matmul, target))


def _has_small_blocks(matmul: Matmul, row: MatrixInstruction) -> bool:
    """A stage of a decoded operand may hold several blocks of scales."""
    block, depth = matmul.scale_block or 1, static(matmul.k) or 1
    return bool(matmul.decode) and not (block % row.shape.k or SPAN % block or depth % SPAN)


def instruction(matmul: Matmul, config: TileConfig) -> MatrixInstruction:
    row = hopper_cost.find_row(matmul, config.n, config.swap)
    assert row is not None
    return row


def apply(
    sch: s_tir.Schedule, matmul: Matmul, config: TileConfig, target: Target, tensorize: bool = True
) -> None:
    if problem := why_unfit(matmul, config, target):
        raise Error(f"{config} does not fit: {problem}")
    tiles.apply(sch, matmul, config, instruction(matmul, config), tensorize)


def why_unfit(matmul: Matmul, config: TileConfig, target: Target) -> str | None:
    """Why the config cannot be built, or would spill."""
    if hopper_cost.find_row(matmul, config.n) is None:
        return f"n must be a multiple of 8, from 8 to 256, that wgmma has for {matmul.a.dtype}"
    row = instruction(matmul, config)
    if problem := tile_config.why_unfit(matmul, config, row):
        return problem
    if config.warpgroups > max(budget.REBALANCED):
        return f"a block has registers for at most {max(budget.REBALANCED)} warpgroups"
    warpgroups = config.warpgroups + config.ping_pong
    shared_out = budget.registers_for(config.resident, warpgroups) if config.resident > 1 else np.inf
    if (needed := registers(matmul, config)) > (
        there := min(budget.thread_registers(warpgroups), shared_out)
    ):
        return f"a thread needs {needed} registers and has {there}: lower n, m_repeats or resident"
    # ptxas sizes each instruction by what a thread has at launch, before setmaxnreg gives it more.
    at_launch = budget.REGISTER_FILE // ((warpgroups + 1) * WARPGROUP_THREADS)
    if config.n // 2 + budget.OVERHEAD_REGISTERS > at_launch:
        return f"{warpgroups} warpgroups have too few registers for n = {config.n}"
    if (needed := footprint(matmul, config, row).total(config.stages)) > (
        there := budget.room_for(config.resident, architecture(target).shared_memory)
    ):
        return f"it needs {needed} bytes of shared memory and has {there}: use fewer stages or a smaller tile"
    return None


def registers(matmul: Matmul, config: TileConfig) -> int:
    fragments = config.m_repeats * config.n_repeats * matmul.parts + promotes(
        matmul, hopper_cost.any_row(matmul)
    )
    overhead = hopper_cost.decoding_registers(matmul) + budget.OVERHEAD_REGISTERS - _spared(matmul, config)
    return fragments * config.n // 2 + overhead


def _spared(matmul: Matmul, config: TileConfig) -> int:
    """The part of a thread's overhead that a plain kernel of two warpgroups does without, as compiled.

    Promoted sums then reach tiles of 256 x 136, and of 128 x 184 beside a decode.
    """
    if _is_fused(matmul) or matmul.grouped or config.warpgroups != 2 or config.resident > 1:
        return 0
    if matmul.decode:  # with 16-bit operands, such tiles leave too few stages
        is_bytes = itemsize(hopper_cost.any_row(matmul).a.dtype) == 1
        return 16 if is_bytes and config.m_repeats * config.n_repeats == 1 else 0
    return 0 if matmul.scale_block else 4


def _is_fused(matmul: Matmul) -> bool:
    return bool(matmul.has_heavy_epilogue or matmul.epilogue.gate or matmul.epilogue.amax)


def space(matmul: Matmul, target: Target) -> list[TileConfig]:
    """Each tiling with every depth, band, unrolling and prefetch that is worth a trial."""
    configs = []
    for tiling, _ in tilings(matmul, target):
        depths = sorted({tiling.stages, max(tiling.stages - 1, _shallowest(matmul, tiling).stages)})
        bands = _bands(matmul, tiling)
        prefetches = (0, _PREFETCH, 2 * _PREFETCH) if matmul.rows <= _FEW_ROWS else (0,)
        for stages, band, unroll, prefetch in product(depths, bands, _unrolls(matmul, tiling), prefetches):
            configs.append(replace(tiling, stages=stages, band=band, unroll=unroll, prefetch=prefetch))
    return configs


def tilings(matmul: Matmul, target: Target) -> Iterator[tuple[TileConfig, Any]]:
    """The tile shapes and clusters that fit and are not plainly wasteful, with as many stages as fit.

    The matmul's rows may be an array. Each tiling comes with the mask of those that it suits.
    """
    room, sms = architecture(target).shared_memory, multiprocessors(target)
    fetches = _MATRIX_FETCHES if matmul.matrices and not matmul.grouped else _MATRIX_FETCHES[-1:]
    for swap, n, grid, fetch in product((False, True), wgmma.WIDTHS, _FRAGMENT_GRIDS, fetches):
        by_tma = (
            swap and n >= _NARROWEST_TRANSPOSED and itemsize(matmul.out_dtype) == 2 and not matmul.grouped
        )
        tile = TileConfig(swap=swap, n=n, transpose_stores=by_tma, **grid, **fetch)
        useful = np.logical_not(_is_wasteful(matmul, tile))
        if not useful.any():
            continue
        if why_unfit(matmul, tile := _shallowest(matmul, tile), target):
            continue
        tile, row = replace(tile, unroll=_unrolls(matmul, tile)[-1]), instruction(matmul, tile)
        for config, suits in _clusters(matmul, tile, sms):
            suits = useful & suits
            if not suits.any() or tile_config.why_unfit(matmul, config, row):
                continue
            staged = footprint(matmul, config, row)
            if (most := min(staged.most_stages(room), _MOST_STAGES)) >= tile.stages:
                yield replace(config, stages=most), suits
            # With half of the memory, the next kernel's blocks can start beside these.
            half = staged.most_stages(budget.room_for(2, room)) if hopper_cost.is_light(matmul, config) else 0
            if (
                max(_FEWEST_HALVED, tile.stages) <= half < most
                and (few := suits & (matmul.rows <= _FEW_ROWS)).any()
            ):
                yield replace(config, stages=half), few
        yield from _sharing(matmul, tile, useful, target)


def _shallowest(matmul: Matmul, tile: TileConfig) -> TileConfig:
    row = hopper_cost.find_row(matmul, tile.n, tile.swap)
    borrowed = tile_config.borrowed_stages(matmul, tile, row) if tile.borrow and row else 0
    return replace(tile, stages=max(2, borrowed + 1))


def _sharing(
    matmul: Matmul, tile: TileConfig, useful: Any, target: Target
) -> Iterator[tuple[TileConfig, Any]]:
    """Small blocks, several to a multiprocessor. They spread more evenly, and each runs while others wait."""
    down, along = hopper_cost.tile_counts(matmul, tile)
    room, sms = architecture(target).shared_memory, multiprocessors(target)
    for resident in _RESIDENTS if np.any(useful := useful & (matmul.rows <= _FEW_ROWS)) else ():
        if why_unfit(matmul, replace(tile, resident=resident), target):
            return
        for parts in (1, *(x for x in _SPLITS if _can_split(matmul, x))):
            config, blocks = (
                replace(tile, resident=resident, split_k=parts),
                down * along * matmul.batches * parts,
            )
            row, most = (
                instruction(matmul, config),
                _MOST_SPLIT_BLOCKS * resident * sms if parts > 1 else np.inf,
            )
            suits = (
                useful
                & (blocks > (resident - 1) * budget.resident_clusters(sms, parts) * parts)
                & (blocks <= most)
            )
            if not suits.any() or tile_config.why_unfit(matmul, config, row):
                continue
            stages = footprint(matmul, config, row).most_stages(budget.room_for(resident, room))
            if stages >= _FEWEST_SHARED:
                yield replace(config, stages=min(stages, _MOST_STAGES)), suits


def _can_split(matmul: Matmul, parts: int) -> bool:
    return bool(matmul.depth >= 2 * parts * k_tile(matmul, hopper_cost.any_row(matmul)))


def _clusters(matmul: Matmul, tile: TileConfig, multiprocessors: int) -> Iterator[tuple[TileConfig, Any]]:
    """The tile alone, beside others, or split along K; and for which rows there are tiles enough."""
    down, along = hopper_cost.tile_counts(matmul, tile)
    count = down * along * matmul.batches
    second = np.logical_or(not tile.ping_pong, count > multiprocessors * matmul.parts)  # ping-pong needs one
    yield tile, second
    for size, across in product((2, 4), (False, True)):
        if (tile.rows(wgmma.M) if across else tile.columns) % (size * CORE_ROWS) == 0:  # each fetches a share
            yield replace(tile, cluster=size, across=across), second & (size <= (along if across else down))
    for parts in _SPLITS:
        if _can_split(matmul, parts) and np.any(
            suits := count * parts <= _MOST_SPLIT_BLOCKS * multiprocessors
        ):
            yield replace(tile, split_k=parts), suits


def _bands(matmul: Matmul, tile: TileConfig) -> list[int]:
    """One band that covers every row is enough."""
    down, _ = hopper_cost.tile_counts(matmul, tile)
    return [band for band in _BANDS if band == tile.band or down > max(band // 2, 4)]


def _unrolls(matmul: Matmul, tile: TileConfig) -> tuple[int, ...]:
    """Unrolling hides the K loop's own work behind promotion.

    But it makes ptxas serialise the MMAs where some of a tile's sums are provably never stored, and where it
    leaves a group no loop.
    """
    columns = static(matmul.m if tile.swap else matmul.n)
    unstored = columns is not None and columns < tile.columns
    if not promotes(matmul, hopper_cost.any_row(matmul)) or unstored:
        return (1,)
    if matmul.decode:  # only a loop that decodes a whole K tile at once gains, and only a wide one
        at_once = matmul.scale_block == PROMOTION and itemsize(hopper_cost.any_row(matmul).a.dtype) == 1
        return (2,) if at_once and tile.n >= 128 and not matmul.grouped and _can_split(matmul, 4) else (1,)
    return tuple(
        x
        for x in (2, 4)
        if not matmul.grouped or matmul.depth >= 2 * x * k_tile(matmul, hopper_cost.any_row(matmul))
    ) or (1,)


def _is_wasteful(matmul: Matmul, tile: TileConfig) -> Any:
    if tile.m_repeats * tile.columns * matmul.parts // 2 > _most_sums(matmul, tile):
        return True
    rows, columns = hopper_cost.oriented(matmul, tile)
    too_large = (tile.columns - 8 * tile.n_repeats >= columns) | (tile.rows(wgmma.M) - wgmma.M >= rows)
    too_small = tile.n < np.minimum(columns, 96 if tile.n_repeats > 1 or tile.ping_pong else 32)
    if tile.transpose_stores or (tile.swap and matmul.decode):
        # Only the narrowest tile that covers M with as many.
        awkward = ceil_div(columns, tile.n) == ceil_div(columns, max(tile.n - 8, 1))
        awkward = (awkward & (tile.n > 8)) | ((columns > _MOST_SWAPPED_ROWS) & (not matmul.decode))
    elif tile.swap:  # a group that overflows it reads B again
        awkward = (tile.m_repeats * tile.n > _MOST_SCATTERED) | (
            columns > (32 if matmul.grouped else _FEW_ROWS)
        )
    else:  # an odd width makes a narrow panel
        awkward = tile.n % 16 > 0 and 64 < tile.n < matmul.columns
    return too_large | too_small | awkward


def _most_sums(matmul: Matmul, tile: TileConfig) -> int:
    """A thread. With more, the epilogue spills."""
    if not tile.ping_pong:
        return 160
    if _is_fused(matmul) or matmul.grouped or itemsize(matmul.out_dtype) == 1:
        return 128
    return 192 if sum(vector.axis == 1 for vector in matmul.vectors) <= 1 else 160


def estimate(matmul: Matmul, config: TileConfig, target: Target) -> Any:
    return hopper_cost.microseconds(matmul, config, multiprocessors(target))


def heuristic(matmul: Matmul, target: Target) -> TileConfig:
    return for_rows(matmul, [matmul.rows], target)[0]


def for_rows(matmul: Matmul, counts: Sequence[int], target: Target) -> list[TileConfig]:
    """For each M, the tiling that is estimated to be fastest, with its best band."""
    rows = np.array(counts)
    configs, masks = zip(*tilings(matmul.with_rows(rows), target), strict=True)
    copies = np.array([len(repacked(matmul, config, instruction(matmul, config))) for config in configs])
    tiling, count = np.nonzero([np.broadcast_to(mask, rows.shape) for mask in masks])
    times = np.full((len(configs), len(counts)), np.inf)
    times[tiling, count] = estimate(matmul.with_rows(rows[count]), stacked(configs, tiling), target)

    def best(own: Matmul, times: np.ndarray) -> TileConfig:
        suited = np.isfinite(times)
        times = np.where(copies == copies[suited].min(), times, np.inf)
        finalists = [configs[at] for at in times.argsort(kind="stable")[:_FINALISTS] if times[at] < np.inf]
        banded = [replace(tile, band=band) for tile in finalists for band in _bands(own, tile)]
        winner = banded[estimate(own, stacked(banded), target).argmin()]
        return replace(winner, prefetch=_PREFETCH if own.rows <= _FEW_ROWS else 0)

    return [best(matmul.with_rows(count), column) for count, column in zip(counts, times.T, strict=True)]


FAMILY = Family("wgmma", TileConfig, accepts, space, heuristic, apply, why_unfit, estimate, for_rows=for_rows)
