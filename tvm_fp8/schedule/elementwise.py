"""The schedule of last resort: vectors for elementwise blocks, and a plain one for the rest on a GPU."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.target import Target

from ..ir import Load, Stmt, Var, find, seq, statements, static, substitute, uses
from ..legalize.buffers import element_in
from ..legalize.values import bits_of, dtype_in, elements_in, formats_in, split_dtype
from ..match.effects import distinct_axes, effects_of
from ..match.indices import as_int64
from .reductions import THREADS, schedule_reductions
from .repacking import schedule_repacks
from .row_kernel import ACCESS_BITS

MAX_LANES = 16
MIN_LANES = 4  # so that a thread stores whole bytes of FP6
CPU_TASK = 1 << 15  # elements: fewer are not worth another thread
_LONG_REDUCTION = 1 << 14  # terms: one thread takes a tenth of a millisecond over them
_STOCK_VECTOR_TYPES = {"", "float16", "bfloat16", "float32", "int32", "int64"}


def schedule_remaining(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """Schedules each loop nest that nobody has scheduled."""
    if not _may_schedule(func, target):
        return func
    if target.kind.name != "llvm":
        func = schedule_reductions(func)
    if target.kind.name == "cuda":
        func = schedule_repacks(func)
    if not isinstance(func.body, s_tir.SBlockRealize):
        return func
    sch = Schedule(func)
    if not list(_untouched_blocks(sch)):
        return func
    effects = effects_of(func)
    kept = {stage.output for stage in effects.stages if stage.is_map} - effects.inlinable.keys()
    for block in _untouched_blocks(sch):
        if not any(region.source in kept for region in sch.get(block).writes):
            _inline(sch, block)
    for block in _untouched_blocks(sch):
        if target.kind.name != "llvm":
            _warn_if_serial(sch.get(block))
        schedule_block(sch, block, target)
    # TVM refuses to spread out any block that reads what it writes. One that updates in place is safe.
    sch = Schedule(sch.mod, enable_check=False)
    for block in _untouched_blocks(sch):
        if _updates_in_place(_nest(sch, block)):
            schedule_block(sch, block, target)
        if target.kind.name != "llvm" and _is_untouched(sch, block):
            sch.bind(sch.add_unit_loop((sch.get_loops(block) or [block])[0]), "threadIdx.x")
    (func,) = sch.mod.functions.values()
    return func if target.kind.name == "llvm" else _allocate_on_host(func)


def schedule_block(sch: Schedule, block: Any, target: Target) -> None:
    """Schedules the loops around one block. On a GPU they become a kernel.

    If TVM cannot see that their iterations are independent, they are left for `schedule_remaining`.
    """
    on_gpu = target.kind.name != "llvm"
    if _is_elementwise(sch, block):
        apply = _vectorize_on_gpu if on_gpu else _vectorize_on_cpu
    elif on_gpu:
        apply = _thread_per_output
    else:
        return
    try:
        apply(sch.copy(), block)  # a refusal comes halfway through
    except ScheduleError:
        return
    apply(sch, block)


def _warn_if_serial(block: s_tir.SBlock) -> None:
    """Of a long reduction into few outputs. A matmul has its own warning, as has a nest with no threads."""
    if all(axis.iter_type != tirx.IterVar.DataPar for axis in block.iter_vars):
        return
    axes = [axis for axis in block.iter_vars if static(axis.dom.extent) != 1]
    turns = [(axis.iter_type, static(axis.dom.extent) or _LONG_REDUCTION) for axis in axes]
    terms = math.prod(n for kind, n in turns if kind == tirx.IterVar.CommReduce)
    streams = find(block.body, Load, lambda load: all(uses(load, axis.var) for axis in axes))
    if terms >= _LONG_REDUCTION and math.prod(n for _, n in turns) <= terms * THREADS and streams:
        message = (
            f'block "{block.name_hint}" is a long reduction that gets one thread for each output. Threads '
            "share a maximum, a minimum, and a sum or product in 16 bits or more: use those, or schedule it"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _may_schedule(func: tirx.PrimFunc, target: Target) -> bool:
    if not isinstance(func, tirx.PrimFunc):
        return False
    launches = find(func.body, tirx.AttrStmt, lambda attr: attr.attr_key == "thread_extent")
    needs_one = target.kind.name != "llvm" or formats_in(func)  # LLVM vectorises the ordinary types by itself
    return bool(needs_one) and not launches and not func.attrs.get("tirx.is_scheduled")


def _untouched_blocks(sch: Schedule) -> Iterator[Any]:
    """Each is looked at when its turn comes: scheduling one block schedules those that share its loops."""
    (func,) = sch.mod.functions.values()
    blocks = sch.get_child_blocks(sch.get_sblock(func.body.block.name_hint))
    return (block for block in blocks if _is_untouched(sch, block))


def _nest(sch: Schedule, block: Any) -> Stmt:
    return sch.get((sch.get_loops(block) or [block])[0])


def _is_untouched(sch: Schedule, block: Any) -> bool:
    """Whether the block's loop nest is as a definition writes it."""
    nest = _nest(sch, block)
    plain = all(loop.kind == tirx.ForKind.SERIAL and not loop.annotations for loop in find(nest, tirx.For))
    bindings = [value for realize in find(nest, s_tir.SBlockRealize) for value in realize.iter_values]
    return plain and all(len(set(find(value, Var))) <= 1 for value in bindings)


def _is_elementwise(sch: Schedule, block: Any) -> bool:
    """One store, alone in its loops, each of which is one of its spatial axes."""
    node, loops = sch.get(block), _perfect_nest(sch, block)
    if not loops or not isinstance(sch.get(loops[-1]).body, s_tir.SBlockRealize):
        return False
    straight = all(isinstance(stmt, tirx.Bind | tirx.BufferStore) for stmt in statements(node.body))
    return straight and not node.alloc_buffers and all(_is_spatial(sch.get(loop)) for loop in loops)


def _perfect_nest(sch: Schedule, block: Any) -> list[Any]:
    """The block's outer loops, as far as each holds only the next and their bounds are independent."""
    nest: list[Any] = []
    for loop in sch.get_loops(block):
        outer, node = [sch.get(other) for other in nest], sch.get(loop)
        if outer and not outer[-1].body.same_as(node):
            break
        if static(node.min) != 0 or uses(node.extent, *(other.loop_var for other in outer)):
            break
        nest.append(loop)
    return nest


def _is_spatial(loop: tirx.For) -> bool:
    """Whether each block under the loop has a spatial axis of it, and no other."""
    for realize in _outermost_blocks(loop):
        axes = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        if {axis.iter_type for axis, value in axes if uses(value, loop.loop_var)} != {tirx.IterVar.DataPar}:
            return static(loop.extent) == 1
    return True


def _outermost_blocks(loop: tirx.For) -> list[Any]:
    blocks = find(loop, s_tir.SBlockRealize)
    inner = {child for realize in blocks for child in find(realize.block, s_tir.SBlockRealize)}
    return [realize for realize in blocks if realize not in inner]


def _inline(sch: Schedule, block: Any) -> None:
    """Into its only consumer, if both are elementwise. Casts stay, so the result has the same bits."""
    consumers = sch.get_consumers(block)
    if len(consumers) == 1 and all(
        _is_untouched(sch, b) and _is_elementwise(sch, b) for b in (block, *consumers)
    ):
        with contextlib.suppress(ScheduleError):  # an output, say
            sch.compute_inline(block)


def _vectorize_on_gpu(sch: Schedule, block: Any) -> None:
    lanes = _gpu_lanes(sch.get(block))
    grid, threads, vector = sch.split(sch.fuse(*sch.get_loops(block)), [None, THREADS, lanes])
    sch.bind(grid, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    sch.vectorize(vector)


def _gpu_lanes(block: s_tir.SBlock) -> int:
    """As many as make the widest streamed element one full access."""
    accesses = _accesses(block.body)
    if any(split_dtype(dtype_in(buffer.ty))[1] > 1 for buffer, _ in accesses):
        return 1
    streamed = [buffer for buffer, indices in accesses if uses(indices, block.iter_vars[-1].var)]
    lanes = ACCESS_BITS // max((bits_of(element_in(buffer)) for buffer in streamed), default=8)
    if formats_in(block):
        return max(MIN_LANES, min(lanes, MAX_LANES))
    # The rest goes through TVM's own vector code, which is sound only for plain, aligned arithmetic.
    plain = elements_in(block.body) <= _STOCK_VECTOR_TYPES and not find(block.body, tirx.Select)
    return min(lanes, MIN_LANES) if plain and all(_in_order(block, *access) for access in accesses) else 1


def _vectorize_on_cpu(sch: Schedule, block: Any) -> None:
    node, loops = sch.get(block), sch.get_loops(block)
    if any(split_dtype(dtype_in(buffer.ty))[1] > 1 for buffer, _ in _accesses(node.body)):
        return
    extents = [static(sch.get(loop).extent) for loop in loops]
    small = None not in extents and math.prod(filter(None, extents)) <= CPU_TASK
    scatters_bits = any(
        bits_of(element_in(store.buffer)) < 8 and not _in_order(node, store.buffer, store.indices)
        for store in find(node.body, tirx.BufferStore)
    )
    vectors, vector = sch.split(sch.fuse(*loops), [None, MAX_LANES])
    if not small and not scatters_bits:  # threads would share bytes
        sch.parallel(sch.split(vectors, [None, CPU_TASK // MAX_LANES])[0])
    sch.vectorize(vector)


def _accesses(root: Stmt) -> list[tuple[Any, list[Any]]]:
    nodes = find(root, (Load, tirx.BufferStore))
    return [(node.source if isinstance(node, Load) else node.buffer, list(node.indices)) for node in nodes]


def _in_order(block: s_tir.SBlock, buffer: Any, indices: Any) -> bool:
    """Whether the block walks the whole of a compact buffer from its start."""
    axes, ty = [axis for axis in block.iter_vars if static(axis.dom.extent) != 1], buffer.ty
    places = [(x, extent) for x, extent in zip(indices, ty.shape, strict=True) if static(extent) != 1]
    if len(places) != len(axes) or ty.strides or static(ty.elem_offset) != 0:
        return False
    return all(
        index.same_as(axis.var) and tvm_ffi.structural_equal(as_int64(extent), as_int64(axis.dom.extent))
        for (index, extent), axis in zip(places, axes, strict=True)
    )


def _thread_per_output(sch: Schedule, block: Any) -> None:
    """Each thread runs the other loops in their order, so a narrow sum rounds as it does on the CPU."""
    nest = _perfect_nest(sch, block)
    spatial = [loop for loop in nest if _is_spatial(sch.get(loop))]
    if spatial:
        sch.reorder(*spatial, *(loop for loop in nest if loop not in spatial))
        grid, threads = sch.split(sch.fuse(*spatial), [None, THREADS])
        sch.bind(grid, "blockIdx.x")
        sch.bind(threads, "threadIdx.x")


def _updates_in_place(nest: Stmt) -> bool:
    """Whether a nest touches each buffer that it writes at one and the same index throughout."""
    realizes = find(nest, s_tir.SBlockRealize)
    if not realizes or any(r.block.match_buffers or find(r.block.body, tirx.Evaluate) for r in realizes):
        return False
    axes = {
        axis.var: value
        for r in realizes
        for axis, value in zip(r.block.iter_vars, r.iter_values, strict=True)
    }
    written = {store.buffer: substitute(store.indices, axes) for store in find(nest, tirx.BufferStore)}
    read = {load.source for load in find(nest, Load)}
    spatial = {x.loop_var: x.extent for x in find(nest, tirx.For) if _outermost_blocks(x) and _is_spatial(x)}
    for buffer in read & written.keys():  # a scatter-add's turns may meet
        own = {var: extent for var, extent in spatial.items() if uses(written[buffer], var)}
        if len(distinct_axes(written[buffer], own)) < len(own):
            return False
    return all(
        tvm_ffi.structural_equal(substitute(indices, axes), written[buffer])
        for buffer, indices in _accesses(nest)
        if buffer in written
    )


def _allocate_on_host(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM would move a global buffer that only one kernel uses into that kernel, which cannot allocate it."""
    root = func.body.block
    nests = statements(root.body)
    pinned = [
        b for b in root.alloc_buffers if b.scope() == "global" and sum(uses(nest, b) for nest in nests) == 1
    ]
    if not pinned:
        return func
    body = seq(*map(tirx.AllocBuffer, pinned), root.body)
    others = [buffer for buffer in root.alloc_buffers if buffer not in set(pinned)]
    block = s_tir.SBlock(
        [], root.reads, root.writes, root.name_hint, body, None, others, root.match_buffers, root.annotations
    )
    return func.with_body(s_tir.SBlockRealize([], True, block))
