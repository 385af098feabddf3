"""Schedules the kernels that work through a matrix a block at a time: `quantize` and `dequantize`.

Their stages have the loops (batch, block down, block across), and those over elements one more. A block is
read once, and stays in registers (on the CPU, in cache) from the search for its amax to its last store.
"""

from dataclasses import replace
from typing import Any

from tvm import s_tir, tirx

from ..codegen import cpu
from ..codegen.division import SHARED_DIVISOR
from ..ir import Var, ceil_div, static
from ..ir.blocks import plain_stages, with_nests
from ..match.indices import as_int64
from . import row_kernel, stages
from .fusion import fuse
from .reductions import EACH, MOST_THREADS, THREADS, schedule_reductions
from .row_kernel import WARP, RowConfig
from .stages import Block
from .steps import steps_of

# The stages that run over elements.
ELEMENTS = "elements"  # fetches them, with zeros where the block overhangs the matrix
AMAX = "amax"
RESULT = "result"

_CPU_LANES = 16
_CPU_TASK = 16  # blocks, one below the other: a column-major input gives each a part of one cache line


def heuristic(size: int, vector: int, column_major: bool) -> RowConfig:
    """A config for a block of at least this many elements."""
    # Enough loads in flight to hide memory's latency. A warp's load should still fill whole sectors.
    each = EACH if column_major or size > EACH else EACH // 2
    threads = min(1 << (ceil_div(size, each) - 1).bit_length(), MOST_THREADS)
    blocks = THREADS // threads if threads <= WARP else 1
    return RowConfig(vector, threads, ceil_div(size, threads * vector), blocks)


def schedule_gpu(func: tirx.PrimFunc, config: RowConfig) -> tirx.PrimFunc:
    """A block is a row of the kernel that every reduction gets. Threads take blocks one below the other."""
    plain = plain_stages(func)
    steps = [step for stage in plain for step in steps_of(stage)]
    *blocks, size = (as_int64(extent) for extent in plain[0].output.shape)
    fusion = fuse(steps, [extent for extent in blocks if static(extent) != 1], size, Var.same_as)
    assert fusion, "the stages of a block read only that block"
    down = int(static(blocks[0]) != 1)
    kernel = row_kernel.kernel(fusion, replace(config, axis=down), set(func.params))
    return with_nests(func, [kernel], []).with_attr({"tirx.is_scheduled": True, SHARED_DIVISOR: True})


def schedule_cpu(func: tirx.PrimFunc, vectorize: bool) -> tirx.PrimFunc:
    """The amax's loop is left to LLVM, which vectorises reductions."""
    sch = s_tir.Schedule(func)
    named = _stages(sch)
    tasks, _ = _gather(sch, _CPU_TASK)
    sch.parallel(tasks)
    for name in (ELEMENTS, RESULT):
        if vectorize and name in named:
            sch.annotate(sch.split(sch.get_loops(named[name])[-1], [None, _CPU_LANES])[1], cpu.VECTOR, 1)
    if AMAX in named:
        sch.decompose_reduction(named[AMAX], sch.get_loops(named[AMAX])[-1])
    return _finished(sch)


def schedule_rows(func: tirx.PrimFunc, on_gpu: bool) -> tirx.PrimFunc:
    """For a function that finds the amax of each row of a matrix, and maps it."""
    return (schedule_reductions(func) if on_gpu else func).with_attr("tirx.is_scheduled", True)


def _stages(sch: s_tir.Schedule) -> dict[str, Block]:
    return {sch.get(block).name_hint: block for block in sch.get_child_blocks(stages.root(sch))}


def _gather(sch: s_tir.Schedule, blocks: int) -> tuple[Any, Any]:
    """Puts all stages under the same two loops: one over tasks, and one over the blocks of a task."""
    every, inner_loops = list(_stages(sch).values()), []
    for block in every:
        _, down, across = sch.get_loops(block)[:3]
        inner_loops.append(sch.split(down, [None, blocks])[1])
        sch.reorder(across, inner_loops[-1])
    sch.merge(*inner_loops)
    batch, down, across, inner = sch.get_loops(every[0])[:4]
    # Fusing a batch of one would cost every thread a 64-bit division by the number of rows.
    tasks = (down, across) if static(sch.get(batch).extent) == 1 else (batch, down, across)
    return sch.fuse(*tasks), inner


def _finished(sch: s_tir.Schedule) -> tirx.PrimFunc:
    return stages.function(sch).with_attr("tirx.is_scheduled", True)
