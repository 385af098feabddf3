"""A model of how long a wgmma kernel takes, for ranking configs."""

from .._ir import ceil_div
from ..tensor_intrin import wgmma
from .matmul import Matmul
from .tiles import K_TILE, TileConfig


def tile_counts(matmul: Matmul, config: TileConfig) -> tuple[int, int]:
    """Down and along, in the tiles of whole clusters."""
    rows, columns = (matmul.columns, matmul.rows) if config.swap else (matmul.rows, matmul.columns)
    down, along = (1, config.cluster) if config.across else (config.cluster, 1)
    return ceil_div(max(rows, 1), config.rows(wgmma.M) * down), ceil_div(max(columns, 1), config.n * along)


def microseconds(matmul: Matmul, config: TileConfig, multiprocessors: int) -> float:
    rows, n = config.rows(wgmma.M), config.n * matmul.parts
    down, along = tile_counts(matmul, config)
    blocks = down * along * matmul.batches // matmul.parts * config.cluster * config.split_k
    rounds, active = ceil_div(blocks, multiprocessors), min(blocks, multiprocessors)
    steps = ceil_div(matmul.depth, K_TILE * config.split_k)
    one = 4 * max(config.n / 2, 16 + config.n / 4)
    tensor = one * rows / 64 * matmul.parts
    chain = config.waves * matmul.parts * (one + 200 + config.n) if matmul.promotes else 150
    shared_rows = rows if config.across else n
    fetched = (rows + n - shared_rows * (1 - 1 / config.cluster)) * K_TILE
    step = max(tensor, chain, (rows + n) * K_TILE / 56, active * fetched / 3200) + fetched / 400
    exchange = 800 + rows * n / 12 if config.split_k > 1 else 0
    cycles = rounds * (steps * step * (1 + 0.8 / config.stages**2) + 300 + rows * n / 48 + exchange)
    memory = (matmul.rows + matmul.columns) * matmul.depth * matmul.batches / 1650
    return float(max(cycles, memory + exchange) + 0.1 * min(cycles, memory)) / 1700
