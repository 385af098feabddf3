"""The steps of a tile kernel, as the passes name them to each other. The last pass turns them into PTX."""

from typing import Any

from tvm.script import tirx as T

from ..._ir import Buffer, Expr
from ...tensor_intrin.ops import define

# (&shared, &global, rows, columns, blocks, &barrier): a tensor copy that counts its bytes on the barrier.
# With `blocks` > 1, each block of the cluster fetches its share of the rows, for all of them.
LOAD_TILE = define("load_tile")
PREFETCH_TILE = define("prefetch_tile")  # (K tiles, &global, rows, columns, blocks): into L2 only
COPY_WORD = define("copy_word")  # (&shared, &global, valid): asynchronous; zero where not valid

# (instruction, &registers, &rows operand, &columns operand, accumulate)
MMA = define("mma")
MMA_BEGIN = define("mma_begin")
MMA_COMMIT = define("mma_commit")
MMA_WAIT = define("mma_wait")  # (commits that may stay in flight)
PIN = define("pin")  # (&register): the compiler may move no use of it across this point

PACK = define("pack")  # (&word, dtype, first, second): rounds two neighbours into one word
# (&words, &global, columns, valid rows, &slot, stores that may stay in flight): each warp stores its rows
# of a fragment's panel, through its slot of shared memory.
STORE_PANEL = define("store_panel")
DRAIN_STORES = define("drain_stores")
SEND = define("send")  # (&shared, rank, &barrier, &registers): four registers, to another block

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
