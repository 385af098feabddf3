"""Places every shared buffer in one arena.

TVM's own planner reuses memory that asynchronous copies still write, and drops the alignment of swizzles.
"""

from ...errors import Error
from . import budget, marks
from .kernel import Kernel


def plan_arena(kernel: Kernel) -> Kernel:
    """Refuses a kernel that does not fit.

    b: [4, 128, 128], swizzle 128        b: [4, 128, 128], swizzle 128, at 0
    a: [4, 128, 128], swizzle 128   ->   a: [4, 128, 128], swizzle 128, at 65536
    """
    offsets, size = budget.layout(kernel)
    if size > kernel.architecture.shared_memory:
        loop = kernel.k_loop
        parts = ", ".join(f"{buffer.name} {budget.size(buffer)}" for buffer in offsets)
        raise Error(
            f"loop {loop.loop_var.name}: {marks.value(loop, marks.STAGES)} stages need {size} bytes of "
            f"shared memory ({parts}), and {kernel.architecture.name} has "
            f"{kernel.architecture.shared_memory}: use fewer stages or a smaller tile"
        )
    for buffer, offset in offsets.items():
        kernel = kernel.stored(buffer, offset=offset)
    return kernel
