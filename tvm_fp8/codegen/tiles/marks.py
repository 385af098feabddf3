"""The loop annotations by which a schedule describes a tile kernel. docs/scheduling.md has the rules."""

from typing import Any

from tvm import tirx

TILE = "fp8.tile"  # its iterations are independent output tiles
BAND = "fp8.band"  # on the last tile loop but one: walk the tiles in bands of this many of its iterations
SNAKE = "fp8.snake"  # on a tile loop: clusters take every other round of tiles in reverse order
CLUSTER = "fp8.cluster"  # its iterations are the blocks of a cluster
STAGES = "fp8.stages"  # the loop over K tiles, pipelined through this many stages of shared memory
UNROLL = "fp8.unroll"  # on that loop: how far to unroll it
PING_PONG = "fp8.ping_pong"  # on that loop: a second warpgroup takes every other tile
RESIDENT = "fp8.resident"  # on that loop: the blocks that share a multiprocessor
SKEW = "fp8.skew"  # on that loop: a turn's second product starts behind the next turn's first
WARPGROUP = "fp8.warpgroup"  # its iterations are the warpgroups that compute
FRAGMENT = "fp8.fragment"  # on the row loop and the column loop of one accumulator fragment
COLUMNS = "fp8.columns"  # on a fragment's only loop: it is over columns, which all warpgroups share
MMA = "fp8.mma"  # on the first of the three loops of a product, in place of `tensorize`
TRANSPOSE = "fp8.transpose"  # on that row loop: a transposed 16-bit store goes through shared memory too
COPY = "fp8.copy"  # on each loop of a copy from global to shared memory
CLIP = "fp8.clip"  # on an operand's copy: rows beyond the tensor reach no result, so they may hold anything
PREFETCH = "fp8.prefetch"  # on an operand's copy: K tiles to start towards L2 before the previous kernel ends
BORROW = "fp8.borrow"  # on the copy of a matrix that the epilogue reads: it lands in the operands' stages

ALL = (TILE, BAND, CLUSTER, STAGES, UNROLL, WARPGROUP, FRAGMENT, COPY)

# Marks that the passes leave for each other.
PORTABLE = "fp8.portable"  # a function's attribute: it named no instruction, so mma.sync may serve
THREAD = "fp8.thread"  # its iterations are the threads that share a fragment
FACTS = "fp8.facts"  # on that loop: what `Kernel` knows beyond its loops
STORAGE = "fp8.storage"  # on a shared buffer's allocation: its layout, and its place in the arena
GRID = "fp8.grid"  # its iterations are the clusters of the grid
ROLE = "fp8.role"  # a statement attribute: which warps run it


def has(stmt: Any, mark: str) -> bool:
    return isinstance(stmt, tirx.For) and mark in stmt.annotations


def value(loop: Any, mark: str, default: int = 1) -> int:
    return int(loop.annotations.get(mark, default))
