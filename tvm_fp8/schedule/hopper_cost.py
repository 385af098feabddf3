"""A model of how long a wgmma kernel takes, for ranking configs. Times are in cycles.

M and the fields of the config may be arrays, so that thousands of pairs are ranked at once.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codegen.layouts.shared import LINE
from ..codegen.tiles import budget
from ..ir import ceil_div, itemsize
from ..match.matmul import PROMOTION, Matmul
from ..tensor_intrin import wgmma
from ..tensor_intrin.instruction import MatrixInstruction
from .tile_config import TileConfig, blocks_a_tile, k_tile, promotes

_CYCLES_A_MICROSECOND = 1700
_MACS_A_CYCLE = 4096
_HALF_OF_SHARED_MEMORY = 110_000
_SHORT = 7  # microseconds: as measured, only a shorter kernel gains by leaving room for a second block
_DECODING_REGISTERS = 32  # two sets of operands, and the words that they come from


@dataclass(frozen=True)
class Weights:
    """Fitted to an H100 by tools/fit_heuristic.py."""

    launch: float = 2390
    # One warpgroup's turn round the K loop, beyond its MMAs.
    rolled: float = 207  # more, unless unrolled
    drain: float = 58.5  # each wait for a partial sum
    promote: float = 0.344  # each column of it
    scale_run: float = 39.4  # each run of columns that shares a block scale
    per_scaled_by_column: float = 0.0148  # each sum of a swapped tile, whose columns have scales of their own
    # Decoding one fragment's K tile, in a warp scheduler's cycles.
    decode: float = 303
    decode_by_byte: float = 0.23  # of a row, as it is stored
    decode_scales: float = 140  # more, where they go into the operand
    decode_padding: float = 78.6  # more, where split-K pads K
    decode_to_bytes: float = 0.6  # all that, where the operand is FP8, beside 16 bits
    decode_promotion: float = 1.3  # each column of a partial sum
    decode_exposed: float = 0.437  # the share of it that the warpgroup's own MMAs do not hide
    decode_latency: float = 146
    decode_power: float = 0.167  # the share that costs time even under another's MMAs
    decode_mma: float = 0.852  # the time of such an MMA, beside one that reads shared memory
    decode_drain: float = 0.00727  # likewise for the waits of its promotion
    # The time of a K tile, beside that of two warpgroups with no cluster.
    one_warpgroup: float = 0.923
    three_warpgroups: float = 1.02
    ping_pong: float = 0.879
    resident: float = 1.02
    swapped: float = 1
    pairs_down: float = 1.07
    pairs_across: float = 1.06
    fours_down: float = 1.06
    fours_across: float = 1.09
    # Operand traffic.
    shared_bytes: float = 121  # a cycle, from shared memory to the tensor cores
    shallow: float = 0.0371  # the slowdown with fewer than four stages
    per_copy: float = 194  # of a stage
    l2_bytes: float = 12800
    per_crowded_byte: float = 0.014  # that a block fetches, where other clusters want the same lines
    crowding: float = 0.1  # the power of their number by which that grows
    dram_bytes: float = 1630
    latency: float = 1260  # from releasing a stage to having it full again
    dram_latency: float = 416  # more, for rows that no other block has asked for
    coupling: float = 177  # more, where a cluster's blocks wait for each other
    starvation: float = 0.395  # the loss of memory's bandwidth where multiprocessors idle
    repeated_miss: float = 0.407  # the loss of bandwidth where several clusters ask memory for the same rows
    per_multicast_launch: float = 291
    per_shared_row: float = 0.763  # that a pair of blocks multicasts
    # What costs power, and so clocks, even where it is not the limit.
    per_byte_read: float = 0.000719
    per_byte_fetched: float = 6.5e-06
    per_byte_read_again: float = 3.11e-05
    kept_in_l2: float = 1.43e07  # bytes: each half of the cache holds its own copy of what all blocks read
    idle_credit: float = 0.151  # the share of idle multiprocessors' time that comes back
    # The epilogue.
    tile: float = 96.2
    per_panel: float = 125
    per_output: float = 0.0454
    per_last_output: float = 0.00047  # more, where no tile follows to hide the stores
    per_stalled_output: float = 0.0436  # where it cannot wait in registers
    per_scattered_output: float = 0.253  # where it is stored value by value
    per_transposed_output: float = 0.0246  # where it is transposed by TMA
    per_heavy_output: float = 0.0121  # where it takes an activation
    per_loaded_output: float = 0.289  # where each thread loads a residual
    per_preloaded_output: float = 0.125  # where that takes the memory that stores would wait in
    per_borrowed_output: float = 0.0506  # where it takes the next tile's stages instead
    per_starving_output: float = 0.0598  # more, over the number of stages that this leaves
    output_bytes: float = 1960  # a cycle, to memory
    hand_over: float = 564  # what an epilogue still costs in ping-pong
    hand_over_matrix: float = 1640  # more, for each matrix that it reads
    exchange: float = 123
    overlay: float = 389  # more, where the parts must wait for the operands' memory
    per_exchanged: float = 0.305  # each value that a block sends
    per_received: float = 0.0984
    relaunch: float = 4210  # each further round of blocks that split K
    head_start: float = 90.7  # of the next kernel, where two blocks fit on a multiprocessor
    sharpness: float = 4.49  # how nearly the slowest resource alone decides
    memory_sharpness: float = 4.15


WEIGHTS = Weights()


def find_row(matmul: Matmul, n: int = wgmma.WIDTHS[0], swap: bool = False) -> MatrixInstruction | None:
    """A decoded operand is always the instruction's first."""
    swap = matmul.decoded is matmul.b if matmul.decoded else swap
    first, second = (matmul.b, matmul.a) if swap else (matmul.a, matmul.b)
    return wgmma.find(first.dtype, second.dtype, n, from_registers=bool(matmul.decoded))


def any_row(matmul: Matmul) -> MatrixInstruction:
    """For what all widths have in common."""
    row = find_row(matmul)
    assert row is not None
    return row


def decoding_registers(matmul: Matmul) -> int:
    return _DECODING_REGISTERS if matmul.decode else 0


def is_light(matmul: Matmul, config: TileConfig) -> Any:
    """Whether two such blocks have registers enough on one multiprocessor."""
    fragments = config.m_repeats * config.n_repeats * matmul.parts + promotes(matmul, any_row(matmul))
    held = fragments * config.n // 2 + decoding_registers(matmul)
    return held <= budget.sums_for_two(config.warpgroups + config.ping_pong)


def _line(matmul: Matmul) -> int:
    """The bytes of a row of a K tile."""
    return k_tile(matmul, any_row(matmul)) * itemsize(any_row(matmul).b.dtype)


def _narrowed(matmul: Matmul, rows: Any) -> Any:
    """The instruction's rows, counted by their bytes in memory."""
    return rows * matmul.decode.size / _line(matmul) if matmul.decode else rows


def _depth(matmul: Matmul) -> int:
    """K, in bytes."""
    return matmul.depth * itemsize(any_row(matmul).b.dtype)


def oriented(matmul: Matmul, config: TileConfig) -> tuple[Any, Any]:
    """The extents along the instruction's rows and along its columns."""
    m, n = np.maximum(matmul.rows, 1), np.maximum(matmul.columns, 1)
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
    load = np.maximum(1, blocks / room + 0.5) if matmul.grouped else np.ceil(blocks / room)  # the busiest's
    rounds = np.where(config.resident > 1, np.ceil(load / config.resident), load)
    active, idle = np.minimum(blocks, room * load / rounds), 1 - blocks / (load * multiprocessors)
    steps = ceil_div(matmul.depth, k_tile(matmul, any_row(matmul)) * config.split_k)
    loop = steps * _step(matmul, config, active, rounds, load / rounds, w) * (1 - w.idle_credit * idle)
    finish = _epilogue(matmul, config, w)
    hand_over = w.hand_over + w.hand_over_matrix * len(matmul.matrices)
    between = np.where(config.ping_pong, np.maximum(hand_over, (finish - loop) / 2), finish)
    compute = rounds * loop + (rounds - 1) * (between + w.relaunch * (config.split_k > 1) / config.resident)
    compute += w.per_byte_read_again * _read_again(matmul, config, room // size, w)
    starved = 1 + w.starvation * idle**2
    busy = _slowest(w.memory_sharpness, compute, _memory(matmul, config, w) * starved)
    start = w.launch + w.per_multicast_launch * (config.cluster > 1)
    end = finish + w.per_last_output * config.rows(wgmma.M) * config.columns / config.split_k
    staged = _narrowed(matmul, config.rows(wgmma.M)) + config.columns * matmul.parts
    doubled = (config.stages * staged * _line(matmul) < _HALF_OF_SHARED_MEMORY) & is_light(matmul, config)
    # Blocks that start while another kernel holds most multiprocessors double up on the rest, and then lag.
    gain = np.where(start + busy + end < _SHORT * _CYCLES_A_MICROSECOND, w.head_start, -w.head_start)
    return (start + busy + end - gain * doubled * (config.resident == 1)) / _CYCLES_A_MICROSECOND


def tiles(matmul: Matmul, config: TileConfig) -> Any:
    """Groups are of any size, so on average each leaves half a tile empty."""
    down, along = tile_counts(matmul, config)
    if not matmul.grouped:
        return down * along * (matmul.batches // matmul.parts)
    height = np.where(config.swap, config.columns, config.rows(wgmma.M))
    height = height * config.cluster ** (config.across == config.swap)
    return np.maximum(1, matmul.rows / height + 0.5) * np.where(config.swap, down, along) * matmul.batches


def _memory(matmul: Matmul, config: TileConfig, w: Weights) -> Any:
    """Reading both operands once, and writing the result."""
    (rows, columns), (down, along) = oriented(matmul, config), tile_counts(matmul, config)
    parts = np.where(config.swap, matmul.parts, 1)
    sides = (_narrowed(matmul, rows) * parts, along), (columns * matmul.parts // parts, down)
    read = sum(size * (1 + w.repeated_miss * (1 - 1 / readers)) for size, readers in sides)
    written = rows * columns * (2 + sum(matmul.matrices))
    return (read * _depth(matmul) / w.dram_bytes + written / w.output_bytes) * (
        matmul.batches // matmul.parts
    )


def _read_again(matmul: Matmul, config: TileConfig, clusters: Any, w: Weights) -> Any:
    """The bytes that come from memory more than once, because L2 cannot keep them between their uses."""
    (rows, columns), (down, along) = oriented(matmul, config), tile_counts(matmul, config)
    rows, band = _narrowed(matmul, rows), np.minimum(config.band, down)

    def missed(count: Any) -> Any:
        return 1 / (1 + (w.kept_in_l2 / np.maximum(count * _depth(matmul), 1)) ** 4)

    again = columns * matmul.parts * (ceil_div(down, band) - 1) * missed(columns * matmul.parts)
    again += rows * np.maximum(band * along / clusters - 1, 0) * missed(rows * band / down)
    return again * _depth(matmul) * (matmul.batches // matmul.parts)


def _step(matmul: Matmul, config: TileConfig, active: Any, rounds: Any, together: Any, w: Weights) -> Any:
    """One K tile of each of the blocks that run `together` on a multiprocessor."""
    rows, columns, line = config.rows(wgmma.M), config.columns * matmul.parts, _line(matmul)
    fragments = config.m_repeats * config.n_repeats * matmul.parts
    read = (_narrowed(matmul, wgmma.M) + config.n) * line
    mma = np.maximum(wgmma.M * config.n * line / _MACS_A_CYCLE, read / w.shared_bytes)
    mma, issued = mma * (w.decode_mma if matmul.decode else 1), 0
    turn, promoted = fragments * mma, promotes(matmul, any_row(matmul))
    if promoted:
        scaling = (
            w.scale_run * (config.n // np.gcd(config.n, PROMOTION)) * (1 - config.swap)
            if matmul.scale_block
            else 0
        )
        promotion = (w.drain + w.promote * config.n) * blocks_a_tile(matmul, any_row(matmul))
        waits = w.rolled / config.unroll + fragments * (promotion + scaling)
        turn = turn + waits * (w.decode_drain if matmul.decode else 1)
    if matmul.decode:
        own = fragments * _decoding(matmul, config, w)
        turn, issued = turn + w.decode_latency + w.decode_exposed * own, own * config.warpgroups * together
    # TMA fills what lies beyond the operands with zeros, and fetches nothing for it.
    (down, along), (height, width) = tile_counts(matmul, config), oriented(matmul, config)
    side_by_side = config.cluster**config.across
    below = config.cluster // side_by_side
    own_rows, own_columns = height / (down * below), width * matmul.parts / (along * side_by_side)
    fetched = (_narrowed(matmul, own_rows) / side_by_side + own_columns / below) * line
    shared = np.where(config.across, _narrowed(matmul, rows), columns) * (config.cluster == 2)
    alone = 1 / np.where(config.swap, along, down)  # the share of B's rows that this block asks for first
    limit = _slowest(
        w.sharpness,
        mma * fragments * config.warpgroups * together,
        turn,
        issued,
        (w.per_shared_row * shared + w.per_copy) * together,
        active * fetched / w.l2_bytes,
        w.per_crowded_byte * fetched * together * np.minimum(down, along) ** w.crowding,
        (w.latency + w.dram_latency * alone + w.coupling * (config.cluster > 1)) / (config.stages - 1),
    )
    limit *= (1 + w.shallow * (config.stages < 4)) * w.swapped**config.swap * w.resident ** (together - 1)
    limit *= np.array([w.ping_pong, w.one_warpgroup, 1, w.three_warpgroups])[
        config.warpgroups - config.ping_pong * (rounds > 1)
    ]
    clusters = np.array([[1, 1], [w.pairs_down, w.pairs_across], [w.fours_down, w.fours_across]])
    limit *= clusters[np.minimum(config.cluster // 2, 2), config.across * 1]
    power = w.per_byte_read * read * fragments * config.warpgroups + w.per_byte_fetched * fetched
    scaling = (
        rows
        * columns
        * (w.per_scaled_by_column * config.swap * bool(matmul.scale_block and not matmul.decode))
    )
    return limit + (power + scaling) * together + w.decode_power * issued


def _decoding(matmul: Matmul, config: TileConfig, w: Weights) -> Any:
    assert matmul.decode
    row, streams = any_row(matmul), matmul.decode.streams
    padded = ceil_div(matmul.depth, k_tile(matmul, row)) % config.split_k > 0
    each = w.decode + w.decode_by_byte * max(streams) + w.decode_scales * (len(streams) > 1)
    promotion = w.decode_promotion * config.n * blocks_a_tile(matmul, row) * promotes(matmul, row)
    share = w.decode_to_bytes if itemsize(row.a.dtype) == 1 else 1
    return (each + w.decode_padding * padded) * share + promotion


def _epilogue(matmul: Matmul, config: TileConfig, w: Weights) -> Any:
    outputs, groups = config.rows(wgmma.M) * config.columns, config.n // 8
    owners = np.max([np.where((groups % x == 0) & (x <= config.split_k), x, 1) for x in range(1, 9)], axis=0)
    scattered = config.swap * (1 - config.transpose_stores)
    stalls = promotes(matmul, any_row(matmul)) | (config.m_repeats * config.columns > wgmma.WIDTHS[-1])
    each = w.per_output + w.per_stalled_output * stalls * (1 - config.ping_pong)
    each += w.per_scattered_output * scattered + w.per_transposed_output * config.transpose_stores
    if matmul.matrices:
        taken = np.ceil(np.minimum(config.rows(wgmma.M), config.columns) * sum(matmul.matrices) / LINE)
        borrowed = w.per_borrowed_output + w.per_starving_output / np.maximum(config.stages - taken, 1)
        ahead = np.where(config.borrow, borrowed, w.per_preloaded_output)
        each += np.where(config.preload, ahead, w.per_loaded_output) * (1 + config.ping_pong)
    elif matmul.has_heavy_epilogue:
        each += w.per_heavy_output * (1 + config.ping_pong)
    width = groups // owners  # a panel has 8, 4, 2 or 1 of these groups of columns
    panels = (width // 8 + width // 4 % 2 + width // 2 % 2 + width % 2) * config.m_repeats * config.n_repeats
    received = outputs / owners * config.split_k
    exchange = w.exchange + w.per_exchanged * outputs * (1 - 1 / config.split_k) + w.per_received * received
    exchange += w.overlay * budget.is_overlaid(4 * received)
    stores = w.per_panel * panels * (1 - scattered) + each * outputs / owners
    return w.tile + stores + exchange * (config.split_k > 1)


def _slowest(sharpness: float, *times: Any) -> Any:
    """A smooth maximum: resources that are nearly as slow also cost."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)
