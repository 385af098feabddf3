"""How a matmul is tiled for wgmma or tcgen05, and what follows from that before it is scheduled."""

from dataclasses import dataclass, field

from tvm import tirx

from ..codegen.layouts.shared import LINE
from ..codegen.tiles.budget import Footprint
from ..codegen.tiles.copies import piece_rows
from ..codegen.tiles.kernel import COLUMN_GROUP, MOST_CLUSTER, WARP
from ..codegen.tiles.panels import WARP_ROWS
from ..ir import Expr, Load, ceil_div, dtype_of, static, unpacked_size, zero_filled
from ..match.decode import SPAN
from ..match.epilogue import QUANTIZER_BLOCK
from ..match.matmul import PROMOTION, Matmul, Operand
from ..tensor_intrin.instruction import MatrixInstruction, Memory
from .aliases import with_aliases

_SHIFT = 16  # bytes that a group's scales may have to start early
_MOST_SCALES_A_TILE = 256  # coarse scales are fetched once a tile, for up to this many blocks of K


@with_aliases
@dataclass(frozen=True)
class TileConfig:
    """How one matmul is tiled. "Rows" are the instruction's: those of A, or of B if swapped."""

    n: int = 128  # the instruction's width
    warpgroups: int = 2  # each computes its own rows of the tile
    waves: int = 1  # or `m_repeats`: the fragments that a warpgroup holds, one below the other
    stages: int = 4  # K tiles in flight
    cluster: int = 1  # neighbouring tiles that share the loads of one operand
    across: bool = False  # they lie side by side, not one below the other
    swap: bool = False  # B gives the rows, so that a small M wastes little
    split_k: int = 1  # blocks that share one tile, each summing a part of K
    band: int = 8  # tiles are walked in bands of this many tile rows, which keeps operands in L2
    unroll: int = 1  # of the loop over K tiles
    prefetch: int = 0  # K tiles of B that start towards L2 while the previous kernel still runs
    wide: int = 1  # or `n_repeats`: the fragments that a warpgroup holds side by side
    ping_pong: bool = field(default=False, kw_only=True)  # a second warpgroup takes every other tile
    preload: bool = field(default=False, kw_only=True)  # the matrices that the epilogue reads come by TMA
    transpose_stores: bool = field(default=False, kw_only=True)  # a swapped tile leaves by TMA too
    resident: int = field(default=1, kw_only=True)  # blocks that share a multiprocessor, and fill its waits
    borrow: bool = field(default=False, kw_only=True)  # a preloaded matrix lands in the operands' stages

    @property
    def m_repeats(self) -> int:
        return self.waves

    @property
    def n_repeats(self) -> int:
        return self.wide

    def rows(self, instruction_rows: int) -> int:
        return self.warpgroups * self.m_repeats * instruction_rows

    @property
    def columns(self) -> int:
        return self.n_repeats * self.n


def why_unfit(matmul: Matmul, config: TileConfig, row: MatrixInstruction) -> str | None:
    """Why no family could take this config."""
    counts = (
        config.n_repeats,
        config.warpgroups,
        config.m_repeats,
        config.cluster,
        config.split_k,
        config.band,
        config.unroll,
        config.resident,
    )
    if min(counts) < 1 or config.stages < 2 or config.prefetch < 0:
        return "there must be at least 2 stages, and 1 of everything else"
    if config.cluster * config.split_k > MOST_CLUSTER or min(config.cluster, config.split_k) > 1:
        return f"a cluster has up to {MOST_CLUSTER} blocks, and serves either `cluster` or `split_k`"
    pads = static(matmul.k) and _only_multiplies(matmul.scaled_term) and blocks_a_tile(matmul, row) == 1
    if has_ragged_parts(matmul, config) and not pads:
        return "with these block scales, split_k must divide the number of blocks of K"
    if decodes(row) and (
        config.swap != (matmul.decoded is matmul.b) or config.n_repeats > 1 or config.ping_pong
    ):
        return "a decoded operand gives the rows (`swap`, if it is B), with no `n_repeats` and no `ping_pong`"
    if config.preload and (config.split_k > 1 or matmul.epilogue.gate or matmul.epilogue.updates):
        return "`preload` goes with neither split-K, a gate nor an update in place"
    if config.borrow and not 0 < borrowed_stages(matmul, config, row) < config.stages:
        return (
            "`borrow` needs `preload`, wgmma, no `ping_pong`, and one row-major matrix "
            "that just fills some stages of an operand, but not all"
        )
    if config.resident > 1 and (config.preload or config.ping_pong or row.d.memory != Memory.REGISTERS):
        return "`resident` needs wgmma, with no `preload` and no `ping_pong`"
    if config.n_repeats > 1 and (config.split_k > 1 or config.swap or matmul.epilogue.amax):
        return "`n_repeats` goes with neither swap, split-K nor a fused quantizer"
    if config.ping_pong and (config.warpgroups > 1 or config.split_k > 1 or promotes(matmul, row)):
        return "`ping_pong` needs warpgroups=1, no split-K, no block scales, and for FP8 fast accumulation"
    if matmul.epilogue.amax and decodes(row):
        fits = config.rows(row.shape.m) == QUANTIZER_BLOCK and not config.transpose_stores
        return (
            None
            if fits
            else f"a quantizer after a decode needs {QUANTIZER_BLOCK} rows, and no `transpose_stores`"
        )
    if matmul.epilogue.gate and config.split_k > 1:
        return "a gate cannot follow split-K"
    if matmul.epilogue.amax and (config.n != QUANTIZER_BLOCK or config.swap or config.split_k > 1):
        return f"a fused quantizer needs n = {QUANTIZER_BLOCK}, with no swap and no split-K"
    return None


def has_ragged_parts(matmul: Matmul, config: TileConfig) -> bool:
    """Whether split-K gives the last blocks of the cluster fewer blocks of scales."""
    return bool(
        config.split_k > 1
        and matmul.scale_block
        and (static(matmul.k) or 1) % (max(matmul.scale_block, PROMOTION) * config.split_k)
    )


def _only_multiplies(term: Expr) -> bool:
    """Whether the scaled term is zero where its scales are."""
    term, _ = zero_filled(term)
    if isinstance(term, tirx.Mul):
        return _only_multiplies(term.a) and _only_multiplies(term.b)
    return (
        _only_multiplies(term.value)
        if isinstance(term, tirx.Cast)
        else isinstance(term, Load) and "e8m0" not in dtype_of(term)
    )


def promotes(matmul: Matmul, row: MatrixInstruction) -> bool:
    """Whether the instruction's sums are added to a second accumulator as the K loop goes."""
    return matmul.scale_block is not None or (matmul.promotes and row.truncates)


def k_tile(matmul: Matmul, row: MatrixInstruction) -> int:
    """The extent of K in a stage: one swizzled line of each row, or a block of scales if that is longer."""
    return SPAN if decodes(row) else max(LINE // unpacked_size(row.a.dtype), matmul.scale_block or 0)


def blocks_a_tile(matmul: Matmul, row: MatrixInstruction) -> int:
    """The blocks of scales in a stage."""
    return k_tile(matmul, row) // (matmul.scale_block or k_tile(matmul, row))


def decodes(row: MatrixInstruction) -> bool:
    """Whether the threads compute the instruction's first operand."""
    return row.a.memory == Memory.REGISTERS


def has_few_scales(matmul: Matmul) -> bool:
    """Whether a tile's coarse block scales can be fetched at once."""
    blocks = ceil_div(matmul.depth, matmul.scale_block or 1)
    return static(matmul.k) is not None and blocks <= _MOST_SCALES_A_TILE


def owners(config: TileConfig) -> int:
    """How many of the split-K blocks finish a slice of the tile."""
    return max(d for d in range(1, config.split_k + 1) if config.n // COLUMN_GROUP % d == 0)


def borrowed_stages(matmul: Matmul, config: TileConfig, row: MatrixInstruction) -> int:
    """How many the epilogue's matrix would take with `borrow`. Zero if it cannot."""
    in_turn = row.d.memory == Memory.REGISTERS and not config.ping_pong  # the MMAs wait for the epilogue
    if not (in_turn and config.preload and matmul.has_one_plain_matrix):
        return 0
    sides = config.rows(row.shape.m), config.columns
    (m, n), line = sides[::-1] if config.swap else sides, k_tile(matmul, row) * unpacked_size(row.b.dtype)
    height = piece_rows(m, n * matmul.matrices[0], (x * line for x in sides[decodes(row) :]))
    return height and m // height


def repacked(matmul: Matmul, config: TileConfig, row: MatrixInstruction) -> list[Operand]:
    """The operands that need a copy in global memory first."""
    down, along = (1, config.cluster) if config.across else (config.cluster, 1)
    sides = [
        (row.a, row.shape.m, down * config.rows(row.shape.m)),
        (row.b, config.n // row.blocks, along * config.columns),
    ]
    found = []
    for operand, extent, (wanted, height, tile) in zip(
        (matmul.a, matmul.b), (matmul.m, matmul.n), sides[::-1] if config.swap else sides, strict=True
    ):
        whole_slabs = (
            wanted.transposable and height * unpacked_size(operand.dtype) % min(wanted.swizzles) == 0
        )
        readable = operand.major == "k" or (operand.major == "mn" and whole_slabs)
        if wanted.memory == Memory.REGISTERS:
            continue
        if not readable or (operand.overhangs and (static(extent) or 1) % tile):
            found.append(operand)
    return found


def footprint(matmul: Matmul, config: TileConfig, row: MatrixInstruction) -> Footprint:
    """What the schedule will stage in shared memory, or a little more."""
    assert row.d.layout
    rows, line = config.rows(row.shape.m), k_tile(matmul, row) * unpacked_size(row.b.dtype)
    extents = (config.columns, rows) if config.swap else (rows, config.columns)
    lengths = {None: 1, 0: extents[0], 1: extents[1] * matmul.parts}
    streams = matmul.decode.streams if matmul.decode and decodes(row) else ()
    each_stage, each_tile, for_epilogue = [rows * size * matmul.parts for size in streams], [], []
    if streams and matmul.epilogue.amax:
        for_epilogue.append(rows // WARP_ROWS * config.n * 4)
    for vector in matmul.vectors:
        length = lengths[vector.axis]
        if not vector.each_block:
            for_epilogue.append(length * vector.itemsize)
        elif vector.coarse and has_few_scales(matmul):
            if config.cluster > 2 and length > PROMOTION and length % PROMOTION:
                length *= config.cluster  # TVM bounds these blocks' scales only by their whole cluster's
            blocks = ceil_div(matmul.depth, k_tile(matmul, row)) * blocks_a_tile(matmul, row)
            each_tile.append((ceil_div(length, PROMOTION) + 2) * blocks * vector.itemsize)
        else:
            blocks = blocks_a_tile(matmul, row) if streams else 1  # tcgen05 counts its own
            each_stage += [length * vector.itemsize + (_SHIFT if matmul.grouped else 0)] * blocks
    # Rows of the operands that lie in registers, or in the other block of a pair.
    elsewhere = (
        rows * matmul.parts if streams else config.columns * matmul.parts // 2 if row.blocks > 1 else 0
    )
    storing = (config.warpgroups + config.ping_pong) * row.d.layout.threads // WARP
    return Footprint(
        row,
        config.ping_pong,
        operands=(lengths[0] + lengths[1] - elsewhere) * line,
        each_stage=each_stage,
        each_tile=each_tile,
        vectors=for_epilogue,
        matrices=[
            rows * config.columns * size for size in matmul.matrices if config.preload and not config.borrow
        ],
        inbox=matmul.parts * rows * config.n // owners(config) * config.split_k * 4
        if config.split_k > 1
        else 0,
        storing_warps=storing if config.swap == matmul.transposed or config.transpose_stores else 0,
    )
