"""What a kernel may use of a multiprocessor's registers and shared memory."""

from dataclasses import dataclass
from math import prod

from ...ir import Buffer, ceil_div, itemsize
from ...tensor_intrin.asynchronous import SHARED
from ..layouts import shared as swizzle
from . import marks
from .kernel import WARP, WARPGROUP_THREADS, Kernel, accesses

REGISTER_FILE = 65536
MOST_REGISTERS = 255
RESERVED_SHARED_MEMORY = 1024  # the system takes this for each resident block
OVERHEAD_REGISTERS = 32  # addresses, cursors and temporaries
PRODUCER_THREADS = 2 * WARP
_ALIGNMENT = 128
_EPILOGUE_REGISTERS = 16

# blocks in a cluster -> how many of an H100's multiprocessors such clusters can fill at once, as timed
_FILLED = {1: 132, 2: 132, 3: 117, 4: 120, 6: 102, 8: 120}

# warpgroups that compute -> registers of (one of their threads, a producer's thread), after setmaxnreg
REBALANCED = {2: (232, 40), 3: (160, 32)}


@dataclass(frozen=True)
class Launch:
    threads: int
    blocks_per_multiprocessor: int
    rebalanced: tuple[int, int] | None  # if setmaxnreg is needed


def resident_clusters(multiprocessors: int, size: int) -> int:
    """A cluster lies within one GPC, so that only pairs fill them all."""
    return max(1, multiprocessors * _FILLED.get(size, _FILLED[4]) // _FILLED[1] // size)


def thread_registers(warpgroups: int) -> int:
    """The most that a computing thread can have."""
    return REBALANCED[warpgroups][0] if warpgroups in REBALANCED else MOST_REGISTERS


def launch(kernel: Kernel, shared_memory: int) -> Launch:
    """Two blocks on a multiprocessor, where they fit, let the next kernel start while this one ends."""
    if kernel.home.exclusive:
        threads = kernel.warpgroups * kernel.threads
        return Launch(threads + WARPGROUP_THREADS, 1, REBALANCED[threads // WARPGROUP_THREADS])
    threads = kernel.warpgroups * WARPGROUP_THREADS + PRODUCER_THREADS
    roomy = live_registers(kernel) + OVERHEAD_REGISTERS + _EPILOGUE_REGISTERS
    allotted = REGISTER_FILE // (ceil_div(2 * threads, WARPGROUP_THREADS) * WARPGROUP_THREADS) // 8 * 8
    if 2 * shared_memory + RESERVED_SHARED_MEMORY <= kernel.architecture.shared_memory and roomy <= allotted:
        return Launch(threads, 2, None)
    if kernel.warpgroups not in REBALANCED:
        return Launch(threads, 1, None)
    return Launch((kernel.warpgroups + 1) * WARPGROUP_THREADS, 1, REBALANCED[kernel.warpgroups])


def live_registers(kernel: Kernel) -> int:
    """Those that the K loop holds."""
    held = {x for loop in kernel.loops(marks.STAGES) for x, _ in accesses(loop) if x.scope() == "local"}
    return sum(int(buffer.shape[0]) for buffer in held)


def spare_registers(kernel: Kernel) -> int:
    return thread_registers(kernel.warpgroups) - OVERHEAD_REGISTERS - live_registers(kernel)


def layout(kernel: Kernel) -> tuple[dict[Buffer, int], int]:
    """The offset of each shared buffer in one arena, and its size.

    Swizzled tiles come first: their sizes are mostly multiples of the alignment that they need.
    """
    buffers = sorted(
        (x for x in kernel.buffers if x.scope() == SHARED), key=lambda x: size(x) % swizzle.ALIGNMENT > 0
    )
    offsets, top = {}, 0
    for buffer in buffers:
        swizzled = kernel.storage_of(buffer).layout
        offsets[buffer] = aligned(top, swizzled.period if swizzled else _ALIGNMENT)
        top = offsets[buffer] + aligned(size(buffer))
    return offsets, top


def aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return int(ceil_div(size, unit) * unit)


def spare_shared_memory(kernel: Kernel) -> int:
    return kernel.architecture.shared_memory - layout(kernel)[1]


def size(buffer: Buffer) -> int:
    return prod(map(int, buffer.shape)) * itemsize(buffer.dtype)
