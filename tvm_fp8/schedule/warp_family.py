"""Which warp-level instruction and which tiles suit a matmul."""

from itertools import product

from tvm import s_tir
from tvm.target import Target

from .._ir import ceil_div, dtype_of, itemsize
from ..codegen.warp import vendor
from ..errors import Error
from ..targets import architecture, multiprocessors
from ..tensor_intrin.instruction import MatrixInstruction
from ..tensor_intrin.warp import SATURATING, WARP_ROWS
from . import warp
from .family import Family
from .matmul import PROMOTION, Matmul
from .warp import WarpConfig

_SIDES = (16, 32, 64, 128, 256)
_DEPTHS = (32, 64, 128, 256)
_WARPS = ((1, 1), (1, 2), (2, 1), (1, 4), (2, 2), (4, 1), (1, 8), (2, 4), (4, 2))
_MOST_SUMS = 128  # registers of a thread that may hold accumulators, of the 255 that it can have
_MOST_HELD = 48  # registers that may carry a stage, where copies are not asynchronous
_REGISTER = 4  # bytes

# The cost model, in cycles of one multiprocessor. It has to rank configs, not to predict times.
_PRODUCTS_A_CYCLE = 4096  # of 8-bit operands
_SHARED_BYTES_A_CYCLE = 128
_L2_BYTES_A_CYCLE = 28
_DRAM_BYTES_A_CYCLE = 13
_LATENCY = 1200  # of a stage's copy
_STAGE_OVERHEAD = 120  # of its barrier, and of the first loads after it
_REGISTER_FILE = 64 * 1024
_OTHER_REGISTERS = 80
_SCHEDULERS = 4  # fewer warps than these leave tensor cores idle


def instructions(matmul: Matmul, target: Target) -> list[MatrixInstruction]:
    """The rows that can do the job, best first. A config's `instruction` counts in this list."""
    arch, wanted = (
        architecture(target),
        (matmul.a.dtype, matmul.b.dtype, dtype_of(matmul.product.store.value)),
    )
    return [r for r in WARP_ROWS if arch.has(r.needs) and (r.a.dtype, r.b.dtype, r.d.dtype) == wanted]


def accepts(matmul: Matmul, target: Target) -> bool:
    return bool(space(matmul, target))


def space(matmul: Matmul, target: Target) -> list[WarpConfig]:
    """Saturation changes results, so it is never offered: it has to be asked for."""
    configs = (
        WarpConfig(rows, columns, depth, *warps, stages, at)
        for at, row in enumerate(instructions(matmul, target))
        if row.modifier != SATURATING
        for rows, columns, depth, warps, stages in product(_SIDES, _SIDES, _DEPTHS, _WARPS, _stages(target))
        if rows < 2 * max(matmul.rows, row.shape.m) and columns < 2 * max(matmul.columns, row.shape.n, 16)
    )
    rows = instructions(matmul, target)
    return [c for c in configs if _misfit(matmul, c, rows[c.instruction], target) is None]


def heuristic(matmul: Matmul, target: Target) -> WarpConfig:
    configs, rows = space(matmul, target), instructions(matmul, target)
    best = min(config.instruction for config in configs)
    return min(
        (c for c in configs if c.instruction == best), key=lambda c: _cost(matmul, c, rows[best], target)
    )


def apply(sch: s_tir.Schedule, matmul: Matmul, config: WarpConfig, target: Target) -> None:
    rows = instructions(matmul, target)
    if not 0 <= config.instruction < len(rows):
        raise Error(
            f"{architecture(target).name} has {len(rows)} warp-level instructions for {matmul.a.dtype} times "
            f"{matmul.b.dtype}, so there is no number {config.instruction}: take a config from `space`"
        )
    if reason := _misfit(matmul, config, rows[config.instruction], target):
        raise Error(f"{config} does not fit: {reason}")
    warp.apply(sch, matmul, config, rows[config.instruction], vendor(architecture(target)).shared_scope)


def _stages(target: Target) -> tuple[int, ...]:
    """A copy through registers can run only one stage ahead."""
    return (2, 3, 4, 6) if vendor(architecture(target)).copies_asynchronously else (2,)


def _stage_bytes(config: WarpConfig, row: MatrixInstruction) -> int:
    return (config.rows * itemsize(row.a.dtype) + config.columns * itemsize(row.b.dtype)) * config.depth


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
    if matmul.scale_block and config.depth != matmul.scale_block:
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


def _cost(matmul: Matmul, config: WarpConfig, row: MatrixInstruction, target: Target) -> float:
    """The time of the busiest multiprocessor: each stage waits for its slowest resource."""
    arch, units, stage = architecture(target), multiprocessors(target), _stage_bytes(config, row)
    down, across = (
        ceil_div(max(matmul.rows, 1), config.rows),
        ceil_div(max(matmul.columns, 1), config.columns),
    )
    blocks = matmul.batches * down * across
    registers = (_sums(matmul, config, row, target) + _OTHER_REGISTERS) * config.warps * arch.warp_size
    share = ceil_div(max(blocks, 1), units)
    resident = max(min(share, arch.shared_memory // (config.stages * stage), _REGISTER_FILE // registers), 1)

    busy = min(resident * config.warps / _SCHEDULERS, 1)
    products = config.rows * config.columns * config.depth * itemsize(row.a.register_dtype)
    reread = config.depth * (
        config.rows * itemsize(row.a.dtype) * config.warps_across
        + config.columns * itemsize(row.b.dtype) * config.warps_down
    )
    fresh = config.columns * itemsize(row.b.dtype) * config.depth / down * min(blocks / units, 1)
    compute = products / _PRODUCTS_A_CYCLE / busy, (stage + reread) / _SHARED_BYTES_A_CYCLE
    memory = stage / _L2_BYTES_A_CYCLE, fresh / _DRAM_BYTES_A_CYCLE
    limits = *compute, *memory, _LATENCY / (resident * (config.stages - 1))
    # Resources overlap, but never wholly.
    each = max(limits) + 0.15 * sum(limits) + _STAGE_OVERHEAD / resident
    return share * (ceil_div(max(matmul.depth, 1), config.depth) * each + _LATENCY / resident)


FAMILY = Family("warp", WarpConfig, accepts, space, heuristic, apply)
