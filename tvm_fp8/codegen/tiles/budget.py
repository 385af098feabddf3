"""What a kernel may use of a multiprocessor's registers and shared memory."""

from dataclasses import dataclass
from math import prod
from typing import Any

from tvm import tirx

from ...ir import Buffer, ceil_div, find, itemsize
from ...tensor_intrin.asynchronous import SHARED
from ...tensor_intrin.instruction import MatrixInstruction
from ..layouts import shared as swizzle
from . import marks, ops
from .kernel import COMPUTE, HOMES, PRELOAD, WARP, WARPGROUP_THREADS, Kernel, accesses, role_of
from .panels import SLOT_BYTES

REGISTER_FILE = 65536
MOST_REGISTERS = 255
RESERVED_SHARED_MEMORY = 1024  # the system takes this for each resident block
OVERHEAD_REGISTERS = 32  # addresses, cursors and temporaries
PRODUCER_THREADS = 2 * WARP
_ALIGNMENT = 128
_EPILOGUE_REGISTERS = 16
_BARRIER_BYTES = 1024
_MOST_INBOX = (
    16 * 1024
)  # a larger one takes the place of the operands, which costs a round trip in the cluster

# blocks in a cluster -> how many of an H100's multiprocessors such clusters can fill at once, as timed
_FILLED = {1: 132, 2: 132, 3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}

# warpgroups that compute -> registers of (one of their threads, a producer's thread), after setmaxnreg
REBALANCED = {2: (232, 40), 3: (160, 32)}
_TIGHT = 240, 24  # of two warpgroups whose K loop needs all that the producers can spare


@dataclass(frozen=True)
class Launch:
    threads: int
    blocks_per_multiprocessor: int
    rebalanced: tuple[int, int] | None  # if setmaxnreg is needed


@dataclass(frozen=True)
class Footprint:
    """The bytes that a schedule stages. The passes ring and overlay them by the rules that count here."""

    instruction: MatrixInstruction
    ping_pong: bool
    operands: int  # of one stage
    each_stage: list[int]  # what else travels with a K tile
    each_tile: list[int]  # what the K loop reads, and is fetched once
    vectors: list[int]  # that the epilogue reads
    matrices: list[int]  # likewise, by TMA
    inbox: int  # of split-K
    storing_warps: int  # that cannot do without a slot for their panels

    def total(self, stages: int) -> int:
        def ringed(sizes: list[int], in_k_loop: bool) -> int:
            return sum(map(aligned, sizes)) * tile_stages(self.instruction, self.ping_pong, in_k_loop)

        operands = stages * self.operands
        operands = max(operands, self.inbox) if is_overlaid(self.inbox) else operands + self.inbox
        once = ringed(self.each_tile + self.vectors, bool(self.each_tile)) + ringed(self.matrices, False)
        each_stage = sum(map(aligned, self.each_stage))
        return operands + stages * each_stage + once + self.storing_warps * SLOT_BYTES + _BARRIER_BYTES

    def most_stages(self, room: int) -> int:
        """Zero if it never fits."""
        return next((n for n in range(room // self.operands, 1, -1) if self.total(n) <= room), 0)


def tile_stages(instruction: MatrixInstruction, ping_pong: bool, in_k_loop: bool) -> int:
    """The depth of a ring of what is copied once a tile.

    What only the epilogue reads has a whole K loop to arrive, unless that loop runs beside the previous
    epilogue. What the loop itself reads is fetched a tile ahead.
    """
    ahead = in_k_loop or HOMES[instruction.d.memory].issuer != COMPUTE
    return (2 if ahead else 1) * (2 if ping_pong else 1)


def is_overlaid(inbox_bytes: Any) -> Any:
    return inbox_bytes > _MOST_INBOX


def room_for(blocks: int, shared_memory: int) -> int:
    """What each of this many blocks on one multiprocessor can have."""
    return (shared_memory + RESERVED_SHARED_MEMORY) // blocks - RESERVED_SHARED_MEMORY


def registers_for(blocks: Any, warpgroups: Any) -> Any:
    """What a thread can have, where this many blocks share a multiprocessor."""
    threads = warpgroups * WARPGROUP_THREADS + PRODUCER_THREADS
    return REGISTER_FILE // (ceil_div(blocks * threads, WARPGROUP_THREADS) * WARPGROUP_THREADS) // 8 * 8


def sums_for_two(warpgroups: Any) -> Any:
    """The registers that a thread's K loop may hold, where two blocks share a multiprocessor."""
    return registers_for(2, warpgroups) - OVERHEAD_REGISTERS - _EPILOGUE_REGISTERS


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
    preloads = PRELOAD in map(role_of, find(kernel.body, tirx.AttrStmt))
    threads = kernel.warpgroups * WARPGROUP_THREADS + (WARPGROUP_THREADS if preloads else PRODUCER_THREADS)
    if kernel.resident > 1:
        return Launch(threads, kernel.resident, None)
    light = live_registers(kernel) <= sums_for_two(kernel.warpgroups) and not preloads
    if shared_memory <= room_for(2, kernel.architecture.shared_memory) and light:
        return Launch(threads, 2, None)
    if kernel.warpgroups not in REBALANCED or kernel.is_synchronous:  # its target may lack setmaxnreg
        return Launch(threads, 1, None)
    is_tight = kernel.warpgroups == 2 and live_registers(kernel) > _TIGHT[0] - OVERHEAD_REGISTERS + 16
    shares = _TIGHT if is_tight else REBALANCED[kernel.warpgroups]
    return Launch((kernel.warpgroups + 1) * WARPGROUP_THREADS, 1, shares)


def live_registers(kernel: Kernel) -> int:
    """Those that the K loop holds."""
    held = {x for loop in kernel.loops(marks.STAGES) for x, _ in accesses(loop) if x.scope() == "local"}
    return sum(int(buffer.shape[0]) for buffer in held)


def spare_registers(kernel: Kernel) -> int:
    shared_out = registers_for(kernel.resident, kernel.warpgroups) if kernel.resident > 1 else MOST_REGISTERS
    return min(thread_registers(kernel.warpgroups), shared_out) - OVERHEAD_REGISTERS - live_registers(kernel)


def layout(kernel: Kernel) -> tuple[dict[Buffer, int], int]:
    """The offset of each shared buffer in one arena, and its size.

    The operands come first, and what is overlaid lies on them. The most aligned of the rest follow.
    """
    buffers = [x for x in kernel.buffers if x.scope() == SHARED]
    operands, offsets = ops.operands_of(kernel.body), {}

    def place(chosen: list[Buffer], top: int) -> int:
        for buffer in chosen:
            swizzled = kernel.storage_of(buffer).layout
            offsets[buffer] = aligned(top, swizzled.period if swizzled else _ALIGNMENT)
            top = offsets[buffer] + aligned(size(buffer))
        return top

    overlaid = [x for x in buffers if kernel.storage_of(x).overlaid]
    top = max(place([x for x in buffers if x in operands], 0), place(overlaid, 0))
    hosts = {size(x): offsets[x] for x in buffers if x in operands}
    offsets |= {x: hosts[size(x)] for x in buffers if kernel.storage_of(x).borrows}
    # The panels' slots are swizzled too, in a way that depends on the panel.
    rest, top = [x for x in buffers if x not in offsets], aligned(top, swizzle.ALIGNMENT)
    return offsets, place(sorted(rest, key=lambda x: size(x) % swizzle.ALIGNMENT > 0), top)


def aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return int(ceil_div(size, unit) * unit)


def spare_shared_memory(kernel: Kernel) -> int:
    return room_for(kernel.resident, kernel.architecture.shared_memory) - layout(kernel)[1]


def size(buffer: Buffer) -> int:
    return prod(map(int, buffer.shape)) * itemsize(buffer.dtype)
