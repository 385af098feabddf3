"""A quantizer in a warp-level kernel. A tile is one block wide, and waits in shared memory for its amaxes."""

from typing import Any

from tvm import s_tir

from ..ir import static
from ..match.epilogue import QUANTIZER_BLOCK, Epilogue
from .stages import Block

_BANKS = 32
_VECTOR = 4  # values that a thread quantizes together


def shared_bytes(epilogue: Epilogue, rows: int) -> int:
    """Of the tile with its padding, and of what follows from each row. No value has more than four bytes."""
    return 4 * rows * (QUANTIZER_BLOCK + _VECTOR + 1 + len(epilogue.followers)) if epilogue.amax else 0


def attach(sch: s_tir.Schedule, source: Block, blocks: list[Block], tile: Any, scope: str) -> list[Any]:
    """`blocks` are the amax and its followers. Returns the loops that the threads share out."""
    amax, *followers = blocks
    found = sch.cache_write(amax, 0, "local")
    for block in (amax, found, *followers):
        sch.reverse_compute_at(block, tile, preserve_unit_loops=True)
    sch.set_scope(source, 0, scope)
    sch.storage_align(source, 0, 0, _BANKS, _VECTOR)  # neighbouring threads read neighbouring rows
    shared = [sch.get_loops(amax)[-3]]
    sch.reverse_compute_at(found, shared[0], preserve_unit_loops=True)
    sch.set_scope(found, 0, scope)
    for block in followers:
        if any(sch.get(x).same_as(sch.get(y)) for x in sch.get_consumers(block) for y in followers):
            sch.set_scope(block, 0, scope)
        rows, columns = sch.get_loops(block)[-2:]
        if static(sch.get(columns).extent) == QUANTIZER_BLOCK:
            columns, vector = sch.split(columns, [None, _VECTOR])
            sch.vectorize(vector)
        shared.append(sch.fuse(rows, columns))
    sch.unroll(sch.get_loops(amax)[-1])
    return shared
