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


@dataclass(frozen=True)
class Weights:
    """Fitted to an H100 by tools/fit_heuristic.py."""

    launch: float = 2900
    # One warpgroup's turn round the K loop, beyond its MMAs.
    turn: float = 2.26
    rolled: float = 138  # more, unless unrolled
    drain: float = 26.8  # each wait for a partial sum
    promote: float = 0.83  # each column of it
    scale_run: float = 4.77  # each run of columns that shares a block scale
    # Operand traffic.
    block_bytes: float = 100  # a cycle, into one multiprocessor
    l2_bytes: float = 15600
    dram_bytes: float = 1690
    latency: float = 1260  # from releasing a stage to having it full again
    coupling: float = 10.9  # more, where a cluster's blocks wait for each other
    repeated_miss: float = 0.272  # the loss of bandwidth where several clusters ask memory for the same rows
    per_cluster_launch: float = 49.1  # each block of a cluster
    per_shared_row: float = 0.6  # that a pair of blocks multicasts
    # What costs power, and so clocks, even where it is not the limit.
    per_byte_read: float = 0.000986
    per_byte_fetched: float = 0.00151
    per_promoted: float = 0.000186
    idle_credit: float = 0.219  # the share of idle multiprocessors' time that comes back
    # The epilogue.
    tile: float = 21.8
    per_output: float = 0.0676
    per_stalled_output: float = 0.0315  # where it cannot wait in registers
    per_scattered_output: float = 0.226  # where it is stored transposed
    exchange: float = 19.9
    per_exchanged: float = 0.287
    crowded: float = 0.0161  # the slowdown where blocks may double up on a multiprocessor
    sharpness: float = 4.12  # how nearly the slowest resource alone decides
    memory_sharpness: float = 3.42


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
    blocks = _tiles(matmul, config) * size
    rounds = ceil_div(blocks, room) if not matmul.grouped else max(1, blocks / room + 0.5)
    rounds -= w.idle_credit * (rounds - max(1, blocks / room))
    steps = ceil_div(matmul.depth, K_TILE * config.split_k)
    finish = _epilogue(matmul, config, w)
    compute = rounds * (steps * _step(matmul, config, min(blocks, room), w) + finish) - finish
    memory = _memory(matmul, config, w)
    total = (
        w.launch + w.per_cluster_launch * (size - 1) + _slowest(w.memory_sharpness, compute, memory) + finish
    )
    small = 2 * config.stages * (config.rows(wgmma.M) + config.columns * matmul.parts) * K_TILE < 220_000
    return float(total * (1 + w.crowded * small) / _CYCLES_A_MICROSECOND)


def _tiles(matmul: Matmul, config: TileConfig) -> float:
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
    power = w.per_byte_read * read * fragments * config.warpgroups + w.per_byte_fetched * fetched
    return limit + power + w.per_promoted * rows * columns * matmul.promotes


def _epilogue(matmul: Matmul, config: TileConfig, w: Weights) -> float:
    outputs = config.rows(wgmma.M) * config.columns
    stalls = matmul.promotes or config.waves * config.columns > wgmma.WIDTHS[-1]
    each = w.per_output + w.per_stalled_output * stalls + w.per_scattered_output * config.swap
    exchange = w.exchange + w.per_exchanged * outputs if config.split_k > 1 else 0
    return w.tile + each * outputs / config.split_k + exchange


def _slowest(sharpness: float, *times: float) -> float:
    """A smooth maximum: resources that are nearly as slow also cost."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
