"""The steps of a tile kernel, as the passes name them to each other. The last pass turns them into PTX."""

from typing import Any

from tvm.script import tirx as T

from ...ir import Buffer, Expr
from ...tensor_intrin.ops import define

# (&shared, &global, rows, columns, blocks, &barrier): a tensor copy that counts its bytes on the barrier.
# With `blocks` > 1, each block of the cluster fetches its share of the rows, for all of them.
LOAD_TILE = define("load_tile")
PREFETCH_TILE = define("prefetch_tile")  # (K tiles, &global, rows, columns, blocks): into L2 only
COPY_WORD = define("copy_word")  # (&shared, &global, valid): asynchronous; zero where not valid

# (instruction, &registers, &rows operand, &columns operand, accumulate)
# With tensor memory, a column of it takes the place of the registers. With MX scales, three more arguments
# come before the last: the first column of each operand's scales, and which byte of a column to use.
MMA = define("mma")
MMA_BEGIN = define("mma_begin")
MMA_COMMIT = define("mma_commit")
MMA_WAIT = define("mma_wait")  # (commits that may stay in flight)
PIN = define("pin")  # (&register): the compiler may move no use of it across this point

ALLOCATE = define("allocate")  # (&shared word for its address, columns): tensor memory
COPY_SCALES = define("copy_scales")  # (&shared, first column, columns): to tensor memory, in order with MMAs
COMMIT = define("commit")  # (&barrier, blocks): one arrival in that many blocks, once the MMAs so far end
READ_SUMS = define("read_sums")  # (&registers, column): starts to load a fragment from tensor memory
WAIT_FOR_SUMS = define("wait_for_sums")
RELEASE_SUMS = define("release_sums")  # (&barrier): one arrival a warp, in the block that issues
BEFORE_SYNC = define("before_sync")  # these two order work on tensor memory across a barrier
AFTER_SYNC = define("after_sync")

PACK = define("pack")  # (&word, dtype, first, second): rounds two neighbours into one word
# (&words, &global, columns, valid rows, &slot, stores that may stay in flight): each warp stores its rows
# of a fragment's panel, through its slot of shared memory.
STORE_PANEL = define("store_panel")
DRAIN_STORES = define("drain_stores")
SEND = define("send")  # (&shared, rank, &barrier, &registers): four registers, to another block

FENCE_PROXY = define("fence_proxy")  # between the threads' accesses of shared memory and asynchronous ones
BARRIER_INIT = define("barrier_init")  # (&barrier, arrivals)
WAIT = define("wait")  # (&barrier, parity)
EXPECT = define("expect")  # (&barrier, bytes): one arrival, which announces bytes
ARRIVE = define("arrive")  # (&barrier): each thread, once its ordinary stores are visible
ARRIVE_COPIED = define("arrive_copied")  # (&barrier): each thread, once its COPY_WORDs have landed
RELEASE = define("release")  # (&barrier, blocks): one arrival a warp, in that many blocks of the cluster

WAIT_FOR_GRID = define("wait_for_grid")  # until the previous kernel's stores are visible
START_NEXT_GRID = define("start_next_grid")

UNSET = -1  # an argument that a later pass fills in, or that does not apply


def address(buffer: Buffer, *indices: Expr) -> Expr:
    return T.address_of(buffer[indices])


def target_of(pointer: Any) -> Any:
    """The load that `address` wrapped."""
    return pointer.args[0]
