"""Places every shared buffer in one arena.

TVM's own planner reuses memory that asynchronous copies still write, and drops the alignment of swizzles.
"""

from dataclasses import replace

from tvm import tirx

from ...errors import Error
from ...ir import itemsize, seq
from ...tensor_intrin.asynchronous import SHARED
from . import budget, marks
from .kernel import Kernel, redirect


def plan_arena(kernel: Kernel) -> Kernel:
    offsets, size = budget.layout(kernel)
    if size > kernel.architecture.shared_memory:
        loop = kernel.loops(marks.STAGES)[0]
        parts = ", ".join(f"{buffer.name} {budget.size(buffer)}" for buffer in offsets)
        raise Error(
            f"loop {loop.loop_var.name}: {marks.value(loop, marks.STAGES)} stages need {size} bytes of "
            f"shared memory ({parts}), and {kernel.architecture.name} has "
            f"{kernel.architecture.shared_memory}: use fewer stages or a smaller tile"
        )
    arena = tirx.decl_buffer(
        (size,), "uint8", "arena", scope=SHARED, data_alignment=budget.SWIZZLE_ALIGNMENT, layout=None
    )
    views = {
        x: tirx.decl_buffer(
            x.shape, x.dtype, x.name, elem_offset=at // itemsize(x.dtype), scope=SHARED, layout=None
        )
        for x, at in offsets.items()
    }
    body = redirect(
        kernel.body, lambda buffer, indices: (views[buffer], indices) if buffer in views else None
    )
    declarations = [tirx.DeclBuffer(view, data=arena.data) for view in views.values()]
    return replace(
        kernel, body=seq(*declarations, body), buffers=(arena, *(x for x in kernel.buffers if x not in views))
    )
