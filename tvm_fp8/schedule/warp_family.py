"""Which warp-level instruction and which tiles suit a matmul."""

from collections.abc import Iterator
from itertools import groupby, product
from math import prod

import tvm
from tvm import s_tir
from tvm.target import Target

from ..codegen.sm100.microscaling import multiplied, uncast
from ..codegen.warp import vendor
from ..errors import Error
from ..hardware.targets import architecture, multiprocessors
from ..ir import Load, bits, ceil_div, dtype_of, only_clips, static, unpacked_size, uses, zero_filled
from ..match.matmul import PROMOTION, Matmul
from ..tensor_intrin.instruction import MatrixInstruction, Operand
from ..tensor_intrin.warp import SATURATING, WARP_ROWS
from . import warp
from .family import Family
from .warp import WarpConfig

_SIDES = (16, 32, 64, 128, 256)
_DEPTHS = (32, 64, 128, 256)
_WARPS = ((1, 1), (1, 2), (2, 1), (1, 4), (2, 2), (4, 1), (1, 8), (2, 4), (4, 2))
_MOST_SUMS = 128  # registers of a thread that may hold accumulators, of the 255 that it can have
_MOST_HELD = 48  # registers that may carry a stage, where copies are not asynchronous
_MOST_LIVE = (
    176  # registers for all three: sums, a stage, and one step's operands. Waves of 64 have twice that
)
_MOST_PRODUCTS = 128  # matrix instructions in the unrolled loop: more only make compilation slow
_REGISTER = 4  # bytes

# The cost model, in cycles of one multiprocessor. It has to rank configs, not to predict times.
_PRODUCTS_A_CYCLE = 2048  # of 8-bit operands
_SHARED_BYTES_A_CYCLE = 128
_L2_BYTES_A_CYCLE = 40
_DRAM_BYTES_A_CYCLE = 13
_LATENCY = 1800  # of a stage's copy
_STAGE_OVERHEAD = 120  # of its barrier, and of the first loads after it
_REGISTER_FILE = 64 * 1024
_OTHER_REGISTERS = 80
_RESERVED_BYTES = 1024  # of shared memory, by each block
_SCHEDULERS = 4  # fewer warps than these leave tensor cores idle
_STEPS_A_CYCLE = 0.35  # instructions of one warp, which mostly wait for each other
_STEPS_A_WORD = {"": 0.25, "float16": 4, "bfloat16": 10}  # to load a word, by what it is widened to
_STEPS_TO_COPY_A_WORD = 0.75
_IMPERFECT_OVERLAP = 0.15


def instructions(matmul: Matmul, target: Target) -> list[MatrixInstruction]:
    """The rows that can do the job. A config's `instruction` counts in this list."""
    arch, wanted = (
        architecture(target),
        (matmul.a.dtype, matmul.b.dtype, dtype_of(matmul.product.store.value)),
    )
    rows = [r for r in WARP_ROWS if arch.has(r.needs) and (r.a.dtype, r.b.dtype, r.d.dtype) == wanted]
    return [row for row in rows if not row.scales or _takes_scales(matmul, row)]


def _takes_scales(matmul: Matmul, row: MatrixInstruction) -> bool:
    """Whether each block's sums are multiplied by just one scale of each operand, of the row's type."""
    if matmul.scale_block != row.block or not (matmul.a.in_place and matmul.b.in_place):
        return False
    total, factors, analyzer = matmul.total, multiplied(matmul.scaled_term), tvm.sym.Analyzer()
    for axis in total.block.iter_vars:
        analyzer.bind(axis.var, axis.dom)
    sides = [
        tuple(uses(load, axis) for axis in list(total.store.indices)[-2:])
        for load, guards in ((uncast(x), guards) for x, guards in map(zero_filled, factors))
        if isinstance(load, Load) and dtype_of(load) == row.scales[0].dtype
        if all(only_clips(x, load.source, load.indices, analyzer) for x in guards)
        if not uses(guards, *total.reduction_axes)
    ]
    return (
        str(total.output.dtype) == row.d.dtype
        and (static(matmul.k) or 1) % (_REGISTER * row.block) == 0  # a row's scales are whole words
        and len(factors) == 3
        and sorted(sides) == [(False, True), (True, False)]
    )


def accepts(matmul: Matmul, target: Target) -> bool:
    return any(_configs(matmul, target))


def space(matmul: Matmul, target: Target) -> list[WarpConfig]:
    return list(_configs(matmul, target))


def heuristic(matmul: Matmul, target: Target) -> WarpConfig:
    """The cheapest config of the best instruction."""
    at, configs = next(groupby(_configs(matmul, target), lambda config: config.instruction))
    row = instructions(matmul, target)[at]
    return min(configs, key=lambda config: _cost(matmul, config, row, target))


def _configs(matmul: Matmul, target: Target) -> Iterator[WarpConfig]:
    """Saturation changes results, so it is never offered: it has to be asked for."""
    for at, row in sorted(enumerate(instructions(matmul, target)), key=lambda pair: not pair[1].scales):
        heights = [side for side in _SIDES if side < 2 * max(matmul.rows, row.shape.m)]
        widths = [side for side in _SIDES if side < 2 * max(matmul.columns, row.shape.n, _SIDES[0])]
        depths = (matmul.scale_block,) if matmul.scale_block and not row.scales else _DEPTHS
        choices = product(heights, widths, depths, _WARPS, _stages(target))
        for rows, columns, depth, warps, stages in choices if row.modifier != SATURATING else ():
            config = WarpConfig(rows, columns, depth, *warps, stages, at)
            worthwhile = _products(config, row) <= _MOST_PRODUCTS and not _spills(matmul, config, row, target)
            if worthwhile and _misfit(matmul, config, row, target) is None:
                yield config


def apply(sch: s_tir.Schedule, matmul: Matmul, config: WarpConfig, target: Target) -> None:
    rows = instructions(matmul, target)
    if not 0 <= config.instruction < len(rows):
        raise Error(
            f"{architecture(target).name} has {len(rows)} warp-level instructions for {matmul.a.dtype} times "
            f"{matmul.b.dtype}, so there is no number {config.instruction}: take a config from `space`"
        )
    if reason := _misfit(matmul, config, rows[config.instruction], target):
        raise Error(f"{config} does not fit: {reason}")
    warp.apply(sch, matmul, config, rows[config.instruction], vendor(architecture(target)))


def why_unfit(matmul: Matmul, config: WarpConfig, target: Target) -> str | None:
    """Why a tuning record cannot have this config."""
    rows = instructions(matmul, target)
    if not 0 <= config.instruction < len(rows) or rows[config.instruction].modifier == SATURATING:
        return f"instruction {config.instruction} is none that computes this matmul"
    return _misfit(matmul, config, rows[config.instruction], target)


def estimate(matmul: Matmul, config: WarpConfig, target: Target) -> float:
    return _cost(matmul, config, instructions(matmul, target)[config.instruction], target)


def _stages(target: Target) -> tuple[int, ...]:
    """A copy through registers can run only one stage ahead."""
    return (2, 3, 4, 6) if vendor(architecture(target)).copies_asynchronously else (2,)


def _stage_bytes(config: WarpConfig, row: MatrixInstruction) -> int:
    scales = (config.rows + config.columns) / row.block if row.scales else 0
    return int((config.rows * _size(row, row.a) + config.columns * _size(row, row.b) + scales) * config.depth)


def _size(row: MatrixInstruction, operand: Operand) -> float:
    """The bytes of a value in shared memory."""
    return bits(operand.dtype) / 8 if warp.stays_packed(row, operand) else unpacked_size(operand.dtype)


def _sums(matmul: Matmul, config: WarpConfig, row: MatrixInstruction, target: Target) -> int:
    """A thread's accumulators."""
    threads = config.warps * architecture(target).warp_size
    return config.rows * config.columns // threads * (1 + warp.promotes(matmul, row))


def _misfit(matmul: Matmul, config: WarpConfig, row: MatrixInstruction, target: Target) -> str | None:
    arch, (m, n, k) = architecture(target), row.shape
    if min(config.rows, config.columns, config.depth, config.warps_down, config.warps_across) < 1:
        return "its extents must be positive"
    if (
        config.rows % (config.warps_down * m)
        or config.columns % (config.warps_across * n)
        or config.depth % k
    ):
        return f"each warp needs whole tiles of {row.name}"
    if config.stages < 2:
        return "it needs at least two stages"
    if row.scales and (config.depth % (_REGISTER * row.block) or matmul.depth % config.depth):
        return f"a stage must be a multiple of {_REGISTER * row.block} deep that divides K"
    if matmul.scale_block and not row.scales and config.depth != matmul.scale_block:
        return f"a stage must be one block of scales, {matmul.scale_block} deep"
    if warp.promotes(matmul, row) and config.depth > (matmul.scale_block or PROMOTION):
        return f"precise sums are promoted once a stage, which may be {PROMOTION} deep at most"
    if config.stages * _stage_bytes(config, row) > arch.shared_memory:
        return f"its stages exceed the {arch.shared_memory} bytes of shared memory that {arch.name} has"
    if config.warps * arch.warp_size > vendor(arch).most_threads:
        return f"a block can have {vendor(arch).most_threads} threads"
    held = _stage_bytes(config, row) // (config.warps * arch.warp_size * _REGISTER)
    too_much_held = held > _MOST_HELD and not vendor(arch).copies_asynchronously
    if _sums(matmul, config, row, target) > _MOST_SUMS or too_much_held:
        return "it needs too many registers: use more warps or a smaller tile"
    return None


def _spills(matmul: Matmul, config: WarpConfig, row: MatrixInstruction, target: Target) -> bool:
    """Only where stages pass through registers."""
    arch = architecture(target)
    if vendor(arch).copies_asynchronously:
        return False
    sides = config.rows // config.warps_down + config.columns // config.warps_across
    live = _stage_bytes(config, row) // config.warps + sides * row.shape.k * _size(row, row.a)
    return (
        _sums(matmul, config, row, target) + live // (arch.warp_size * _REGISTER)
        > _MOST_LIVE * arch.warp_size // 32
    )


def _products(config: WarpConfig, row: MatrixInstruction) -> int:
    """The matrix instructions of a warp in one stage."""
    return config.rows * config.columns * config.depth // (config.warps * prod(row.shape))


def _cost(matmul: Matmul, config: WarpConfig, row: MatrixInstruction, target: Target) -> float:
    """The time of the busiest multiprocessor. A last round of few blocks hides little latency."""
    arch, units = architecture(target), multiprocessors(target)
    down = ceil_div(max(matmul.rows, 1), config.rows)
    blocks = max(matmul.batches * down * ceil_div(matmul.columns, config.columns), 1)
    registers = (_sums(matmul, config, row, target) + _OTHER_REGISTERS) * config.warps * arch.warp_size
    memory = config.stages * _stage_bytes(config, row) + _RESERVED_BYTES
    resident = max(min((arch.shared_memory + _RESERVED_BYTES) // memory, _REGISTER_FILE // registers), 1)
    share = ceil_div(blocks, units)
    # The part of B that comes from DRAM, whose bandwidth idle multiprocessors leave to the others.
    fresh = blocks / (units * share) / down
    rounds, rest = divmod(share, resident)
    return sum(
        count * together * _block_cost(matmul, config, row, arch.warp_size, together, fresh)
        for count, together in ((rounds, resident), (1, rest))
        if count and together
    )


def _block_cost(
    matmul: Matmul, config: WarpConfig, row: MatrixInstruction, lanes: int, resident: int, fresh: float
) -> float:
    """One of `resident` blocks that run together: each stage waits for its slowest resource."""
    stage, warps = _stage_bytes(config, row), resident * config.warps
    # Each warp loads, and perhaps widens, all that it multiplies.
    reads = (
        (row.a, config.rows * config.depth * config.warps_across * _size(row, row.a)),
        (row.b, config.columns * config.depth * config.warps_down * _size(row, row.b)),
    )
    per_word = sum(size * _STEPS_A_WORD[x.widened_to] for x, size in reads) + stage * _STEPS_TO_COPY_A_WORD
    steps = per_word / (lanes * _REGISTER) + _products(config, row) * config.warps
    products = config.rows * config.columns * config.depth * unpacked_size(row.a.register_dtype)
    limits = (
        products / _PRODUCTS_A_CYCLE / min(warps / _SCHEDULERS, 1),
        steps / min(warps * _STEPS_A_CYCLE, _SCHEDULERS),
        (stage + sum(size for _, size in reads)) / _SHARED_BYTES_A_CYCLE,
        stage / _L2_BYTES_A_CYCLE,
        fresh * config.columns * _size(row, row.b) * config.depth / _DRAM_BYTES_A_CYCLE,
        _LATENCY / (resident * (config.stages - 1)),
    )
    each = max(limits) + _IMPERFECT_OVERLAP * sum(limits) + _STAGE_OVERHEAD / resident
    if resident == 1:  # no other block works while this one waits at a barrier or stores its tile
        each *= 1 + _IMPERFECT_OVERLAP
    return ceil_div(matmul.depth, config.depth) * each + _LATENCY / resident


FAMILY = Family("warp", WarpConfig, accepts, space, heuristic, apply, why_unfit, estimate)
