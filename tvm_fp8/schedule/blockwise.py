"""Schedules the kernels that work through a matrix a block at a time: `quantize` and `dequantize`.

Their stages have the loops (batch, block down, block across), and those over elements one more. A block is
read once, and stays in registers (on the CPU, in cache) from the search for its amax to its last store.
"""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from ..codegen import cpu
from ..codegen.division import SHARED_DIVISOR
from ..ir import Expr, ceil_div, static
from . import stages
from .stages import Block

# The stages that run over elements.
ELEMENTS = "elements"  # fetches them, with zeros where the block overhangs the matrix
AMAX = "amax"
RESULT = "result"

MOST_THREADS = 1024
_EACH = 32  # elements a thread
MOST_ELEMENTS = _EACH * MOST_THREADS  # of a block: a thread has 64 registers when there are that many
_THREADS = 256  # where we are free to choose
_WARP = 32
_CPU_LANES = 16
_CPU_TASK = 16  # blocks, one below the other: a column-major input gives each a part of one cache line


@dataclass(frozen=True)
class BlockwiseConfig:
    """How a GPU's threads share one block, which has `steps * threads * vector` elements."""

    vector: int  # neighbours that one thread moves at once
    threads: int
    steps: int
    blocks: int  # that one block of threads takes, one below the other
    gathers: bool = False  # a vector's elements are neighbours in the result only

    @property
    def size(self) -> int:
        return self.steps * self.threads * self.vector


def heuristic(size: int, vector: int, column_major: bool) -> BlockwiseConfig:
    """A config for a block of at least this many elements."""
    # Enough loads in flight to hide memory's latency. A warp's load should still fill whole sectors.
    each = _EACH if column_major or size > _EACH else _EACH // 2
    threads = min(1 << (ceil_div(size, each) - 1).bit_length(), MOST_THREADS)
    blocks = _THREADS // threads if threads <= _WARP else 1
    return BlockwiseConfig(vector, threads, ceil_div(size, threads * vector), blocks, column_major)


def schedule_gpu(func: tirx.PrimFunc, config: BlockwiseConfig) -> tirx.PrimFunc:
    sch = s_tir.Schedule(func)
    named = _stages(sch)
    over_elements = {name: named[name] for name in (ELEMENTS, AMAX, RESULT) if name in named}

    def by_thread(batch: Expr, down: Expr, across: Expr, element: Expr) -> list[Expr]:
        run = element // config.vector
        lane = (
            [element % config.vector] if config.vector > 1 else []
        )  # TVM takes an axis of one for no reduction
        return [batch, down, across, run % config.threads, run // config.threads, *lane]

    for block in over_elements.values():
        sch.transform_block_layout(block, by_thread)
    sch.transform_layout(named[ELEMENTS], ("write", 0), by_thread)
    tasks, blocks = _gather(sch, config.blocks)
    sch.bind(tasks, "blockIdx.x")
    sch.bind(blocks, "threadIdx.y")
    for name, block in over_elements.items():
        thread, step, *lanes = sch.get_loops(block)[-2 - (config.vector > 1) :]
        sch.bind(thread, "threadIdx.x")
        sch.unroll(step)
        moves_vectors = name == RESULT or (name == ELEMENTS and not config.gathers)
        for lane in lanes:
            (sch.vectorize if moves_vectors else sch.unroll)(lane)
    for block in named.values():
        if sch.get_consumers(block):
            sch.set_scope(block, 0, "local")
    return _finished(sch).with_attr(SHARED_DIVISOR, True)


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
    sch = s_tir.Schedule(func)
    if on_gpu:
        amax, last = sch.get_child_blocks(stages.root(sch))
        (row,) = sch.get_loops(last)
        sch.compute_at(amax, row)
        sch.bind(row, "blockIdx.x")
        step, thread = sch.split(sch.get_loops(amax)[-1], [None, _THREADS])
        sch.reorder(thread, step)
        sch.bind(thread, "threadIdx.x")
        sch.set_scope(amax, 0, "local")
    return _finished(sch)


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
