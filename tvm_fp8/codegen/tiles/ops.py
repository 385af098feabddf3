"""The steps of a tile kernel, as the passes name them to each other. The last pass turns them into PTX."""

from dataclasses import dataclass

from ...ir import Buffer, Expr, Stmt
from ...tensor_intrin.ops import MMA_ASYNC
from .step import Barrier, Read, Step, Written


@dataclass
class AsyncMma(Step, op=MMA_ASYNC):
    """What a tensor intrinsic leaves in a schedule. If `swapped`, `b` is the instruction's first operand."""

    instruction: str
    d: Written
    a: Read
    b: Read
    swapped: bool
    # MX scales, of the instruction's rows and columns: their first columns of tensor memory, and their byte.
    row_scales: Expr = None
    column_scales: Expr = None
    scale_byte: Expr = None

    @property
    def operands(self) -> tuple[Read, Read]:
        """Of the instruction's rows, and of its columns."""
        return (self.b, self.a) if self.swapped else (self.a, self.b)


@dataclass
class Mma(Step):
    """Starts one instruction. Its sums are the registers `d`, or else a `column` of tensor memory."""

    d: Written
    rows: Read
    columns: Read
    accumulate: Expr = True
    column: Expr = None
    row_scales: Expr = None
    column_scales: Expr = None
    scale_byte: Expr = None
    instruction: str = ""


def operands_of(root: Stmt) -> set[Buffer]:
    """The buffers that its MMAs read."""
    return {place.source for mma in Mma.within(root) for place in (mma.rows, mma.columns)}


@dataclass
class MmaBegin(Step):
    """Orders the threads' accesses of registers before the MMAs that follow."""


@dataclass
class MmaCommit(Step):
    """Makes a group of the MMAs since the last commit."""


@dataclass
class MmaWait(Step):
    """Waits until at most this many of the latest groups are left."""

    in_flight: int


@dataclass
class Pin(Step):
    """The compiler may move no use of the register across this point."""

    register: Read


@dataclass
class LoadTile(Step):
    """A tensor copy of a box, which counts its bytes on the barrier. `rows` are the tensor's strided axis.

    With `blocks` > 1, each block of the cluster fetches its share of the rows, for all of them. If `clipped`,
    the rows beyond the tensor are left as they are: TMA fills a row with zeros more slowly than it reads one.
    A block whose share is then empty sends the tensor's last row, since only its bytes hold its peers back.
    """

    to: Written
    source: Read
    rows: int
    columns: int
    blocks: int = 1
    clipped: bool = False
    barrier: Barrier = None


@dataclass
class PrefetchTile(Step):
    """Starts the same box towards L2: for the first `k_tiles` of a block's first tile, or if none, here."""

    source: Read
    rows: int
    columns: int
    blocks: int
    clipped: bool
    k_tiles: int


@dataclass
class CopyWord(Step):
    """Asynchronous. It writes zero where the source is not `valid`."""

    to: Written
    source: Read
    valid: Expr
    size: int = 4  # bytes: it may also be a whole chunk


@dataclass
class Pack(Step):
    """Rounds two neighbours into one word."""

    word: Written
    dtype: str
    first: Expr
    second: Expr


@dataclass
class StorePanel(Step):
    """Each warp stores its rows of a strip of a fragment's columns, through its `slot` of shared memory."""

    words: Read
    to: Written
    columns: int
    transposed: bool  # the fragment's rows run along the output's contiguous axis
    valid_rows: Expr = None  # where data decides that
    slot: Written = None
    in_flight: Expr = None  # the earlier stores that need not have left their slots


@dataclass
class DrainStores(Step):
    """Waits until every panel has left its slot."""


@dataclass
class Send(Step):
    """Four registers, to the shared memory of another block of the cluster, or with no `rank` of this one."""

    to: Written
    rank: Expr
    barrier: Barrier
    registers: Read


@dataclass
class Meet(Step):
    """A barrier of all the threads that compute."""


@dataclass
class FenceProxy(Step):
    """Stands between the threads' accesses of shared memory and asynchronous ones."""


@dataclass
class BarrierInit(Step):
    barrier: Barrier
    arrivals: Expr


@dataclass
class Wait(Step):
    barrier: Barrier
    parity: Expr


@dataclass
class Expect(Step):
    """One arrival, which announces bytes."""

    barrier: Barrier
    size: Expr


@dataclass
class Arrive(Step):
    """Each thread, once its ordinary stores are visible."""

    barrier: Barrier


@dataclass
class ArriveCopied(Step):
    """Each thread, once the words that it copies have landed."""

    barrier: Barrier


@dataclass
class ArriveAtIssuer(Step):
    """One thread, in the first block of its pair."""

    barrier: Barrier


@dataclass
class Release(Step):
    """One arrival a warp, in that many blocks of the cluster."""

    barrier: Barrier
    blocks: int = 1


@dataclass
class Commit(Step):
    """By a thread that issues MMAs: one arrival in that many blocks, once the MMAs so far have ended."""

    barrier: Barrier
    blocks: int


@dataclass
class WaitForGrid(Step):
    """Until the previous kernel's stores are visible."""


@dataclass
class StartNextGrid(Step):
    """Lets the next kernel's blocks start wherever there is room."""
