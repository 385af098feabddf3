"""A model of how long a wgmma kernel takes, for ranking configs. Times are in cycles.

M and the fields of the config may be arrays, so that thousands of pairs are ranked at once.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codegen.tiles import budget
from ..ir import ceil_div, itemsize
from ..match.matmul import PROMOTION, Matmul
from ..tensor_intrin import wgmma
from ..tensor_intrin.instruction import MatrixInstruction
from .tile_config import TileConfig, k_tile, promotes

_CYCLES_A_MICROSECOND = 1700
_MACS_A_CYCLE = 4096
_SHARED_BYTES_A_CYCLE = 128
_KEPT_IN_L2 = 20e6  # bytes: each half of the cache holds its own copy of what all blocks read


@dataclass(frozen=True)
class Weights:
    """Fitted to an H100 by tools/fit_heuristic.py."""

    launch: float = 2970
    # One warpgroup's turn round the K loop, beyond its MMAs.
    turn: float = 1.62
    rolled: float = 139  # more, unless unrolled
    drain: float = 5.75  # each wait for a partial sum
    promote: float = 1.14  # each column of it
    scale_run: float = 12.4  # each run of columns that shares a block scale
    lone: float = 0.0383  # the slowdown where one fragment has the tensor cores to itself
    # Operand traffic.
    shallow: float = 0.0364  # the slowdown with fewer than four stages
    block_bytes: float = 132  # a cycle, into one multiprocessor
    l2_bytes: float = 11100
    dram_bytes: float = 1690
    latency: float = 1220  # from releasing a stage to having it full again
    coupling: float = 11.3  # more, where a cluster's blocks wait for each other
    repeated_miss: float = 0.274  # the loss of bandwidth where several clusters ask memory for the same rows
    per_cluster_launch: float = 74.9  # each block of a cluster
    per_shared_row: float = 0.997  # that a pair of blocks multicasts
    # What costs power, and so clocks, even where it is not the limit.
    per_byte_read: float = 0.00157
    per_byte_fetched: float = 0.000979
    per_byte_read_again: float = 8.86e-05
    per_promoted: float = 4.23e-05
    idle_credit: float = 0.195  # the share of idle multiprocessors' time that comes back
    # The epilogue.
    tile: float = 14.2
    per_output: float = 0.0814
    per_stalled_output: float = 0.011  # where it cannot wait in registers
    per_scattered_output: float = 0.205  # where it is stored transposed
    per_heavy_output: float = 0.12  # where it takes an activation or a residual; set, not fitted
    hand_over: float = 1040  # what an epilogue still costs in ping-pong
    exchange: float = 2.48
    per_exchanged: float = 0.265
    crowded: float = 0.00408  # the slowdown where blocks may double up on a multiprocessor
    sharpness: float = 5.1  # how nearly the slowest resource alone decides
    memory_sharpness: float = 3.24


WEIGHTS = Weights()


def any_row(matmul: Matmul) -> MatrixInstruction:
    """For what all widths have in common."""
    row = wgmma.find(matmul.a.dtype, matmul.b.dtype)
    assert row is not None
    return row


def is_light(matmul: Matmul, config: TileConfig) -> Any:
    """Whether two such blocks have registers enough on one multiprocessor."""
    fragments = config.m_repeats * config.n_repeats * matmul.parts + promotes(matmul, any_row(matmul))
    return fragments * config.n // 2 <= budget.sums_for_two(config.warpgroups + config.ping_pong)


def _line(matmul: Matmul) -> int:
    """The bytes of a row of a K tile."""
    return k_tile(matmul, any_row(matmul)) * itemsize(matmul.a.dtype)


def _depth(matmul: Matmul) -> int:
    """K, in bytes."""
    return matmul.depth * itemsize(matmul.a.dtype)


def oriented(matmul: Matmul, config: TileConfig) -> tuple[Any, Any]:
    """The extents along the instruction's rows and along its columns."""
    m, n = np.maximum(matmul.rows, 1), max(matmul.columns, 1)
    return np.where(config.swap, n, m), np.where(config.swap, m, n)


def tile_counts(matmul: Matmul, config: TileConfig) -> tuple[Any, Any]:
    """Down and along, in the tiles of whole clusters."""
    (rows, columns), along = oriented(matmul, config), config.cluster**config.across
    height = config.rows(wgmma.M) * config.cluster // along
    return ceil_div(rows, height), ceil_div(columns, config.columns * along)


def microseconds(matmul: Matmul, config: TileConfig, multiprocessors: int, w: Weights = WEIGHTS) -> Any:
    size = config.cluster * config.split_k
    room = np.array([budget.resident_clusters(multiprocessors, x) * x for x in range(1, 9)])[size - 1]
    blocks = tiles(matmul, config) * size
    rounds = np.maximum(1, blocks / room + 0.5) if matmul.grouped else np.ceil(blocks / room)
    rounds = rounds - w.idle_credit * (rounds - np.maximum(1, blocks / room))
    steps = ceil_div(matmul.depth, k_tile(matmul, any_row(matmul)) * config.split_k)
    finish = _epilogue(matmul, config, w)
    loop = steps * _step(matmul, config, np.minimum(blocks, room), w)
    between = np.where(config.ping_pong, np.maximum(w.hand_over, (finish - loop) / 2), finish)
    compute = rounds * (loop + between) - between
    compute += w.per_byte_read_again * _read_again(matmul, config, room // size)
    busy = _slowest(w.memory_sharpness, compute, _memory(matmul, config, w))
    total = w.launch + w.per_cluster_launch * (size - 1) + busy + finish
    small = (
        2 * config.stages * (config.rows(wgmma.M) + config.columns * matmul.parts) * _line(matmul) < 220_000
    )
    return total * (1 + w.crowded * small) / _CYCLES_A_MICROSECOND


def tiles(matmul: Matmul, config: TileConfig) -> Any:
    """Groups are of any size, so on average each leaves half a tile empty."""
    down, along = tile_counts(matmul, config)
    if not matmul.grouped:
        return down * along * (matmul.batches // matmul.parts)
    height = np.where(config.swap, config.columns, config.rows(wgmma.M))
    height = height * config.cluster ** (config.across == config.swap)
    return np.maximum(1, matmul.rows / height + 0.5) * np.where(config.swap, down, along) * matmul.batches


def _memory(matmul: Matmul, config: TileConfig, w: Weights) -> Any:
    """Reading both operands once."""
    (rows, columns), (down, along) = oriented(matmul, config), tile_counts(matmul, config)
    parts = np.where(config.swap, matmul.parts, 1)
    sides = (rows * parts, along), (columns * matmul.parts // parts, down)
    read = sum(size * (1 + w.repeated_miss * (1 - 1 / readers)) for size, readers in sides)
    return read * _depth(matmul) * (matmul.batches // matmul.parts) / w.dram_bytes


def _read_again(matmul: Matmul, config: TileConfig, clusters: Any) -> Any:
    """The bytes that come from memory more than once, because L2 cannot keep them between their uses."""
    (rows, columns), (down, along) = oriented(matmul, config), tile_counts(matmul, config)
    band = np.minimum(config.band, down)

    def missed(count: Any) -> Any:
        return 1 / (1 + (_KEPT_IN_L2 / np.maximum(count * _depth(matmul), 1)) ** 4)

    again = columns * matmul.parts * (ceil_div(down, band) - 1) * missed(columns * matmul.parts)
    again += rows * np.maximum(band * along / clusters - 1, 0) * missed(rows * band / down)
    return again * _depth(matmul) * (matmul.batches // matmul.parts)


def _step(matmul: Matmul, config: TileConfig, active: Any, w: Weights) -> Any:
    """One K tile."""
    rows, columns = config.rows(wgmma.M), config.columns * matmul.parts
    fragments = config.m_repeats * config.n_repeats * matmul.parts
    read = (wgmma.M + config.n) * _line(matmul)
    mma = np.maximum(wgmma.M * config.n * _line(matmul) / _MACS_A_CYCLE, read / _SHARED_BYTES_A_CYCLE)
    turn = w.turn
    if promotes(matmul, any_row(matmul)):
        runs = config.n // np.where(config.swap, 4, np.gcd(config.n, PROMOTION)) if matmul.scale_block else 0
        each = mma + w.drain + w.promote * config.n + w.scale_run * runs
        turn = turn + w.rolled / config.unroll + fragments * each
    shared = np.where(config.across, rows, columns)
    fetched = (rows + columns - shared * (1 - 1 / config.cluster)) * _line(matmul)
    limit = _slowest(
        w.sharpness,
        mma * fragments * config.warpgroups,
        turn,
        (rows + columns) * _line(matmul) / w.block_bytes + w.per_shared_row * shared * (config.cluster == 2),
        active * fetched / w.l2_bytes,
        (w.latency + w.coupling * (config.cluster > 1)) / (config.stages - 1),
    )
    limit *= 1 + w.shallow * (config.stages < 4) + w.lone * (fragments * config.warpgroups == 1)
    power = w.per_byte_read * read * fragments * config.warpgroups + w.per_byte_fetched * fetched
    return limit + power + w.per_promoted * rows * columns * promotes(matmul, any_row(matmul))


def _epilogue(matmul: Matmul, config: TileConfig, w: Weights) -> Any:
    outputs = config.rows(wgmma.M) * config.columns
    stalls = promotes(matmul, any_row(matmul)) | (config.m_repeats * config.columns > wgmma.WIDTHS[-1])
    each = w.per_output + w.per_stalled_output * stalls * (1 - config.ping_pong)
    each += w.per_scattered_output * config.swap * (1 - config.transpose_stores)
    each += w.per_heavy_output * matmul.has_heavy_epilogue * (1 + config.ping_pong)
    exchange = (w.exchange + w.per_exchanged * outputs) * (config.split_k > 1)
    return w.tile + each * outputs / config.split_k + exchange


def _slowest(sharpness: float, *times: Any) -> Any:
    """A smooth maximum: resources that are nearly as slow also cost."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)
