"""Which warp-level instruction and which tiles suit a matmul."""

from collections.abc import Iterator, Sequence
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
from ..match.decode import SPAN
from ..match.epilogue import QUANTIZER_BLOCK
from ..match.matmul import PROMOTION, Matmul, Operand
from ..tensor_intrin.instruction import MatrixInstruction
from ..tensor_intrin.instruction import Operand as Fragment
from ..tensor_intrin.warp import SATURATING, WARP_ROWS
from . import warp, warp_quantizer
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
_MOST_DECODING = 136  # registers for the sums and the words that a decode reads in one stage
_MOST_PRODUCTS = 128  # matrix instructions in the unrolled loop: more only make compilation slow
_REGISTER = 4  # bytes

# The cost model, in cycles of one multiprocessor. It has to rank configs, not to predict times.
_PRODUCTS_A_CYCLE = 2048  # of 8-bit operands
_SHARED_BYTES_A_CYCLE = 128
_L2_BYTES_A_CYCLE = 40
_DRAM_BYTES_A_CYCLE = 13
_LATENCY = 1800  # of a stage's copy
_LAUNCH = 6000  # of a further kernel
_UNFUSED = 1.1  # where the model can hardly tell them apart, one kernel with no workspace is better
_STAGE_OVERHEAD = 120  # of its barrier, and of the first loads after it
_REGISTER_FILE = 64 * 1024
_OTHER_REGISTERS = 80
_RESERVED_BYTES = 1024  # of shared memory, by each block
_SCHEDULERS = 4  # fewer warps than these leave tensor cores idle
_STEPS_A_CYCLE = 0.35  # instructions of one warp, which mostly wait for each other
_STEPS_A_WORD = {"": 0.25, "float16": 4, "bfloat16": 10}  # to load a word, by what it is widened to
_STEPS_TO_COMPUTE_A_WORD = 8  # of a register, from fewer bits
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
    if matmul.scale_block != row.block or not all(map(warp.lies_in_rows, (matmul.a, matmul.b))):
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
        choices = product(heights, widths, _depths(matmul, row), _WARPS, _stages(target))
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
    row = rows[config.instruction]
    scheduler = warp.Scheduler(sch, matmul, config, row, vendor(architecture(target)))
    scheduler.run(_is_whole(matmul, config, row, target))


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


def _decodes(matmul: Matmul) -> bool:
    """Not if an operand is only widened, which a row of the table does."""
    return bool(matmul.a.decode or matmul.b.decode)


def _depths(matmul: Matmul, row: MatrixInstruction) -> Sequence[int]:
    if _decodes(matmul) and SPAN % (matmul.scale_block or SPAN) == 0:
        return [depth for depth in _DEPTHS if depth % SPAN == 0]  # a packed weight comes in whole spans
    return (matmul.scale_block,) if matmul.scale_block and not row.scales else _DEPTHS


def _stage_bytes(matmul: Matmul, config: WarpConfig, row: MatrixInstruction) -> int:
    size = (config.rows * _size(matmul.a, row) + config.columns * _size(matmul.b, row)) * config.depth
    if matmul.scale_block and (row.scales or _decodes(matmul)):  # the scales travel with the operands
        scales = [x for x in matmul.vectors if x.each_block and x.axis is not None]
        each = sum((config.rows, config.columns)[x.axis or 0] for x in scales) * (
            1 if row.scales else _REGISTER
        )
        size += each * config.depth // matmul.scale_block
    return int(size)


def _size(operand: Operand, row: MatrixInstruction) -> float:
    """The bytes of a value in shared memory."""
    if operand.decode:  # it is copied in whole words
        return sum(ceil_div(size, _REGISTER) * _REGISTER for size in operand.decode.streams) / SPAN
    return bits(operand.dtype) / 8 if warp.is_computed(operand, row) else unpacked_size(operand.dtype)


def _steps(operand: Operand, fragment: Fragment, row: MatrixInstruction) -> float:
    """For each byte of shared memory, the instructions that bring a word of them to registers."""
    if not warp.is_computed(operand, row) or fragment.packed:
        return _STEPS_A_WORD[fragment.widened_to]
    return _STEPS_TO_COMPUTE_A_WORD * unpacked_size(fragment.register_dtype) / _size(operand, row)


def _sums(matmul: Matmul, config: WarpConfig, row: MatrixInstruction, target: Target) -> int:
    """A thread's accumulators."""
    threads = config.warps * architecture(target).warp_size
    return config.rows * config.columns // threads * (1 + warp.promotes(matmul, row))


def _is_whole(matmul: Matmul, config: WarpConfig, row: MatrixInstruction, target: Target) -> bool:
    """Whether there is a gate or a quantizer, and room for it. Otherwise they become kernels of their own."""
    epilogue, arch = matmul.epilogue, architecture(target)
    memory = config.stages * _stage_bytes(matmul, config, row) + warp_quantizer.shared_bytes(
        epilogue, config.rows
    )
    waiting = (matmul.parts - 1) * config.rows * config.columns // (config.warps * arch.warp_size)
    return (
        bool(epilogue.gate or epilogue.amax)
        and (config.columns == QUANTIZER_BLOCK or not epilogue.amax)
        and memory <= arch.shared_memory
        and _sums(matmul, config, row, target) + waiting <= _MOST_SUMS
    )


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
    if matmul.scale_block and (config.depth % matmul.scale_block or matmul.scale_block % row.block):
        return (
            f"a stage must be whole blocks of scales, {matmul.scale_block} deep, and each whole instructions"
        )
    if warp.promotes(matmul, row) and not matmul.scale_block and config.depth > PROMOTION:
        return f"precise sums are promoted once a stage, which may be {PROMOTION} deep at most"
    if config.stages * _stage_bytes(matmul, config, row) > arch.shared_memory:
        return f"its stages exceed the {arch.shared_memory} bytes of shared memory that {arch.name} has"
    if config.warps * arch.warp_size > vendor(arch).most_threads:
        return f"a block can have {vendor(arch).most_threads} threads"
    held = _stage_bytes(matmul, config, row) // (config.warps * arch.warp_size * _REGISTER)
    too_much_held = held > _MOST_HELD and not vendor(arch).copies_asynchronously
    if _sums(matmul, config, row, target) > _MOST_SUMS or too_much_held:
        return "it needs too many registers: use more warps or a smaller tile"
    return None


def _spills(matmul: Matmul, config: WarpConfig, row: MatrixInstruction, target: Target) -> bool:
    """Only where a stage, or a decode's part of one, waits in registers."""
    arch, sums = architecture(target), _sums(matmul, config, row, target)
    sides = {matmul.a: config.rows // config.warps_down, matmul.b: config.columns // config.warps_across}
    reads = {x: side * config.depth * _size(x, row) for x, side in sides.items()}  # a warp's bytes in a stage
    register = arch.warp_size * _REGISTER
    if vendor(arch).copies_asynchronously:
        return any(x.decode and sums + size / register > _MOST_DECODING for x, size in reads.items())
    step = sum(sides.values()) * row.shape.k * bits(row.a.dtype) / 8
    # LLVM hides a decode behind the loads of the whole stage.
    live = _stage_bytes(matmul, config, row) // config.warps + (
        sum(reads.values()) if _decodes(matmul) else step
    )
    return sums + live // register > _MOST_LIVE * arch.warp_size // 32


def _products(config: WarpConfig, row: MatrixInstruction) -> int:
    """The matrix instructions of a warp in one stage."""
    return config.rows * config.columns * config.depth // (config.warps * prod(row.shape))


def _cost(matmul: Matmul, config: WarpConfig, row: MatrixInstruction, target: Target) -> float:
    """The time of the busiest multiprocessor. A last round of few blocks hides little latency."""
    arch, units = architecture(target), multiprocessors(target)
    down, whole = ceil_div(max(matmul.rows, 1), config.rows), _is_whole(matmul, config, row, target)
    parts = matmul.parts if whole else 1  # that one block sums
    blocks = max(matmul.batches // parts * down * ceil_div(matmul.columns, config.columns), 1)
    registers = (_sums(matmul, config, row, target) + _OTHER_REGISTERS) * config.warps * arch.warp_size
    registers += (parts - 1) * config.rows * config.columns
    memory = config.stages * _stage_bytes(matmul, config, row) + _RESERVED_BYTES
    memory += warp_quantizer.shared_bytes(matmul.epilogue, config.rows) if whole else 0
    resident = max(min((arch.shared_memory + _RESERVED_BYTES) // memory, _REGISTER_FILE // registers), 1)
    share = ceil_div(blocks, units)
    # The part of B that comes from DRAM, whose bandwidth idle multiprocessors leave to the others.
    fresh = blocks / (units * share) / down
    rounds, rest = divmod(share, resident)
    cost = parts * sum(
        count * together * _block_cost(matmul, config, row, arch.warp_size, together, fresh)
        for count, together in ((rounds, resident), (1, rest))
        if count and together
    )
    if whole or not (matmul.epilogue.gate or matmul.epilogue.amax):
        return cost
    traffic = 2 * _REGISTER * matmul.batches * matmul.rows * matmul.columns  # the sums go to memory and back
    return _UNFUSED * (cost + _LAUNCH + traffic / (units * _DRAM_BYTES_A_CYCLE))


def _block_cost(
    matmul: Matmul, config: WarpConfig, row: MatrixInstruction, lanes: int, resident: int, fresh: float
) -> float:
    """One of `resident` blocks that run together: each stage waits for its slowest resource."""
    stage, warps = _stage_bytes(matmul, config, row), resident * config.warps
    # Each warp loads, and perhaps widens or decodes, all that it multiplies.
    reads = (
        (
            _steps(matmul.a, row.a, row),
            config.rows * config.depth * config.warps_across * _size(matmul.a, row),
        ),
        (
            _steps(matmul.b, row.b, row),
            config.columns * config.depth * config.warps_down * _size(matmul.b, row),
        ),
    )
    per_word = sum(size * each for each, size in reads) + stage * _STEPS_TO_COPY_A_WORD
    steps = per_word / (lanes * _REGISTER) + _products(config, row) * config.warps
    products = config.rows * config.columns * config.depth * unpacked_size(row.a.register_dtype)
    limits = (
        products / _PRODUCTS_A_CYCLE / min(warps / _SCHEDULERS, 1),
        steps / min(warps * _STEPS_A_CYCLE, _SCHEDULERS),
        (stage + sum(size for _, size in reads)) / _SHARED_BYTES_A_CYCLE,
        stage / _L2_BYTES_A_CYCLE,
        fresh * config.columns * _size(matmul.b, row) * config.depth / _DRAM_BYTES_A_CYCLE,
        _LATENCY / (resident * (config.stages - 1)),
    )
    each = max(limits) + _IMPERFECT_OVERLAP * sum(limits) + _STAGE_OVERHEAD / resident
    if resident == 1:  # no other block works while this one waits at a barrier or stores its tile
        each *= 1 + _IMPERFECT_OVERLAP
    return ceil_div(matmul.depth, config.depth) * each + _LATENCY / resident


FAMILY = Family("warp", WarpConfig, accepts, space, heuristic, apply, why_unfit, estimate)
