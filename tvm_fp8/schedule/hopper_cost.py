"""A model of how long a wgmma kernel takes, for ranking configs. Times are in cycles."""

from dataclasses import dataclass
from math import gcd

from .._ir import ceil_div
from ..codegen.tiles import budget
from ..tensor_intrin import wgmma
from .matmul import Matmul
from .tiles import K_TILE, TileConfig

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


def tile_counts(matmul: Matmul, config: TileConfig) -> tuple[int, int]:
    """Down and along, in the tiles of whole clusters."""
    rows, columns = (matmul.columns, matmul.rows) if config.swap else (matmul.rows, matmul.columns)
    down, along = (1, config.cluster) if config.across else (config.cluster, 1)
    return ceil_div(max(rows, 1), config.rows(wgmma.M) * down), ceil_div(
        max(columns, 1), config.columns * along
    )


def microseconds(matmul: Matmul, config: TileConfig, multiprocessors: int, w: Weights = WEIGHTS) -> float:
    size = config.cluster * config.split_k
    room = budget.resident_clusters(multiprocessors, size) * size
    blocks = tiles(matmul, config) * size
    rounds = ceil_div(blocks, room) if not matmul.grouped else max(1, blocks / room + 0.5)
    rounds -= w.idle_credit * (rounds - max(1, blocks / room))
    steps = ceil_div(matmul.depth, K_TILE * config.split_k)
    finish = _epilogue(matmul, config, w)
    loop = steps * _step(matmul, config, min(blocks, room), w)
    between = max(w.hand_over, (finish - loop) / 2) if config.ping_pong else finish
    compute = rounds * (loop + between) - between
    memory = _memory(matmul, config, w)
    compute += w.per_byte_read_again * _read_again(matmul, config, room // size)
    total = (
        w.launch + w.per_cluster_launch * (size - 1) + _slowest(w.memory_sharpness, compute, memory) + finish
    )
    small = 2 * config.stages * (config.rows(wgmma.M) + config.columns * matmul.parts) * K_TILE < 220_000
    return float(total * (1 + w.crowded * small) / _CYCLES_A_MICROSECOND)


def tiles(matmul: Matmul, config: TileConfig) -> float:
    """Groups are of any size, so on average each leaves half a tile empty."""
    down, along = tile_counts(matmul, config)
    if not matmul.grouped:
        return down * along * (matmul.batches // matmul.parts)
    height = config.columns if config.swap else config.rows(wgmma.M)
    height *= config.cluster if config.across == config.swap else 1
    return max(1, matmul.rows / height + 0.5) * (down if config.swap else along) * matmul.batches


def _memory(matmul: Matmul, config: TileConfig, w: Weights) -> float:
    """Reading both operands once."""
    down, along = tile_counts(matmul, config)
    readers = (down, along) if config.swap else (along, down)
    sizes = matmul.rows, matmul.columns * matmul.parts
    rows = sum(size * (1 + w.repeated_miss * (1 - 1 / n)) for size, n in zip(sizes, readers, strict=True))
    return rows * matmul.depth * (matmul.batches // matmul.parts) / w.dram_bytes


def _read_again(matmul: Matmul, config: TileConfig, clusters: int) -> float:
    """The bytes that come from memory more than once, because L2 cannot keep them between their uses."""
    down, along = tile_counts(matmul, config)
    rows, columns = (matmul.columns, matmul.rows) if config.swap else (matmul.rows, matmul.columns)
    band = min(config.band, down)

    def missed(count: float) -> float:
        return 1 / (1 + (_KEPT_IN_L2 / max(count * matmul.depth, 1)) ** 4)

    again = columns * matmul.parts * (ceil_div(down, band) - 1) * missed(columns * matmul.parts)
    again += rows * max(band * along / clusters - 1, 0) * missed(rows * band / down)
    return again * matmul.depth * (matmul.batches // matmul.parts)


def _step(matmul: Matmul, config: TileConfig, active: float, w: Weights) -> float:
    """One K tile."""
    rows, columns = config.rows(wgmma.M), config.columns * matmul.parts
    fragments = config.waves * config.wide * matmul.parts
    read = (wgmma.M + config.n) * K_TILE
    mma = max(wgmma.M * config.n * K_TILE / _MACS_A_CYCLE, read / _SHARED_BYTES_A_CYCLE)
    turn = w.turn
    if matmul.promotes:
        runs = config.n // (4 if config.swap else gcd(config.n, K_TILE)) if matmul.scale_block else 0
        turn += w.rolled / config.unroll + fragments * (
            mma + w.drain + w.promote * config.n + w.scale_run * runs
        )
    shared = rows if config.across else columns
    fetched = (rows + columns - shared * (1 - 1 / config.cluster)) * K_TILE
    limit = _slowest(
        w.sharpness,
        mma * fragments * config.warpgroups,
        turn,
        (rows + columns) * K_TILE / w.block_bytes + w.per_shared_row * shared * (config.cluster == 2),
        active * fetched / w.l2_bytes,
        (w.latency + w.coupling * (config.cluster > 1)) / (config.stages - 1),
    )
    limit *= 1 + w.shallow * (config.stages < 4) + w.lone * (fragments * config.warpgroups == 1)
    power = w.per_byte_read * read * fragments * config.warpgroups + w.per_byte_fetched * fetched
    return limit + power + w.per_promoted * rows * columns * matmul.promotes


def _epilogue(matmul: Matmul, config: TileConfig, w: Weights) -> float:
    outputs = config.rows(wgmma.M) * config.columns
    stalls = matmul.promotes or config.waves * config.columns > wgmma.WIDTHS[-1]
    each = w.per_output + w.per_stalled_output * (stalls and not config.ping_pong)
    each += w.per_scattered_output * config.swap
    each += w.per_heavy_output * matmul.has_heavy_tail * (1 + config.ping_pong)
    exchange = w.exchange + w.per_exchanged * outputs if config.split_k > 1 else 0
    return w.tile + each * outputs / config.split_k + exchange


def _slowest(sharpness: float, *times: float) -> float:
    """A smooth maximum: resources that are nearly as slow also cost."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
