"""The steps that only tensor memory needs."""

from dataclasses import dataclass

from ...ir import Expr
from ..tiles.step import Barrier, Read, Step, Written


@dataclass
class Allocate(Step):
    """Takes columns of tensor memory, and leaves their address in a word of shared memory."""

    address: Written
    columns: int


@dataclass
class CopyScales(Step):
    """To tensor memory, in order with the MMAs."""

    words: Read
    first: int
    columns: int


@dataclass
class ReadSums(Step):
    """Starts to load a fragment from tensor memory."""

    registers: Written
    column: Expr


@dataclass
class WaitForSums(Step):
    """Until those loads have ended."""


@dataclass
class ReleaseSums(Step):
    """One arrival a warp, in the block that issues."""

    barrier: Barrier


@dataclass
class BeforeSync(Step):
    """Orders earlier work on tensor memory before a barrier."""


@dataclass
class AfterSync(Step):
    """Orders later work on tensor memory after a barrier."""
