"""MX and NVFP4 scales: a byte for each 32 or 16 values of K, which the tensor cores apply themselves.

A schedule says `sums += partial * scale_a[i] * scale_b[j]` after each block, as it does for any block scales.
This pass folds those steps into one instruction, and bring its scales to tensor memory.
"""

from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import tirx

from ...ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    all_of,
    ceil_div,
    dtype_of,
    is_zero,
    seq,
    statements,
    static,
    substitute,
    uses,
    zero_filled,
)
from ...tensor_intrin import tcgen05
from ...tensor_intrin.instruction import MatrixInstruction
from ..layouts.shared import LINE
from ..tiles import marks, ops
from ..tiles.kernel import (
    FETCH,
    WARP,
    Kernel,
    Nest,
    in_role,
    redirect,
    rewrite_loops,
    shared,
    unrolled,
    with_body,
)
from ..tiles.verify import refuse
from .ops import CopyScales

BLOCKS_A_WORD = 4  # a row's scales are fetched in words, and a word fills a column of tensor memory
_COLUMNS = tcgen05.M // WARP  # the word of row 32c + l goes to lane l and column c of tensor memory


def scale_bytes(row: MatrixInstruction, rows: int) -> int:
    """Of one operand's scales in one stage."""
    return _columns(rows) * WARP * LINE // row.block


def _columns(rows: int) -> int:
    """Of tensor memory, for one word of each of so many rows."""
    return int(ceil_div(rows, tcgen05.M) * _COLUMNS)


def fold_scales(kernel: Kernel) -> Kernel:
    """A spare warp fetches the scales, and the issuing thread copies them to tensor memory.

    partial = 0                                    fetch:; copy_word(scale_words, scale_a)
    mma_async(partial, a, b)                  ->   copy_scales(scale_words)
    sum = f(sum, partial, scale_a, scale_b)        mma_async(sum, a, b)
    """
    return _Folder(kernel).run() if kernel.instruction.scales else kernel


@dataclass(frozen=True)
class _Words:
    """One operand's scales for a K tile."""

    first: Any  # the load of a row's first scale
    valid: Expr
    rows: int


class _Folder:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.analyzer = kernel, kernel.analyzer()
        self.loop, self.instruction = kernel.k_loop, kernel.instruction
        self.blocks = LINE // self.instruction.block  # of a K tile
        self.words_a_row = self.blocks // BLOCKS_A_WORD
        self.row = tirx.Var("row", "int32")
        self.words: list[_Words] = []

    def run(self) -> Kernel:
        steps, mmas = statements(self.loop.body), []
        while (at := next((at for at, x in enumerate(steps) if ops.AsyncMma.matches(x)), None)) is not None:
            self.require(0 < at < len(steps) - 1)
            mmas.append(self.fold(*steps[at - 1 : at + 2]))
            del steps[at - 1 : at + 2]
        self.require(all(marks.has(step, marks.COPY) for step in steps))
        count = self.instruction.shape.k // self.instruction.block
        mmas = [self.join(mmas[at : at + count], count) for at in range(0, len(mmas), count)]
        sizes = [scale_bytes(self.instruction, x.rows) for x in self.words]
        buffers = [shared("scale_words", [size // BLOCKS_A_WORD], "uint32") for size in sizes]
        fetches = [self.fetch(words, buffer) for words, buffer in zip(self.words, buffers, strict=True)]
        copies = [
            CopyScales(buffer[0], self.column(at), int(buffer.shape[0]) // WARP)
            for at, buffer in enumerate(buffers)
        ]
        fence = ops.FenceProxy()  # threads write the words, and the tensor cores read them
        loop = with_body(self.loop, seq(*steps, in_role(FETCH, fence, *fetches), fence, *copies, *mmas))
        return self.kernel.changed(rewrite_loops(self.kernel.body, marks.STAGES, lambda _: loop), buffers)

    def require(self, holds: Any) -> None:
        if not holds:
            refuse(
                (self.loop,),
                f"{self.instruction.name} does all of `partial = 0; partial += a @ b.T; "
                "sums += partial * scale_a[i, block] * scale_b[j, block]`, which must be all that the loop "
                f"computes. The scales are {self.instruction.scales[0].dtype}, read from global memory, in "
                f"rows of a multiple of {self.blocks} blocks. A K tile is {self.blocks} blocks, in order",
            )

    def fold(self, before: Stmt, mma: Any, after: Stmt) -> ops.AsyncMma:
        step = ops.AsyncMma.of(mma)
        partial = step.d.source
        zero, update = (Nest.parse(step, marks.FRAGMENT) for step in (before, after))
        self.require(zero and zero.buffer.same_as(partial) and is_zero(zero.value))
        self.require(update and len(update.loops) == 2 and isinstance(update.value, tirx.Add))
        assert update is not None
        own = update.buffer[update.indices]
        factors = multiplied(update.value.b)
        scales = [x for x in factors if not (isinstance(x, Load) and x.source.same_as(partial))]
        self.require(tvm_ffi.structural_equal(update.value.a, own) and (len(factors), len(scales)) == (3, 2))
        if uses(scales[0], update.variables[1]):
            scales.reverse()
        found = [self.locate(scale, update, side) for side, scale in enumerate(scales)]
        (of_rows, byte), (of_columns, other_byte) = found
        self.require(byte == other_byte)
        corner = substitute(own, dict.fromkeys(update.variables, 0))
        return replace(step, d=corner, row_scales=of_rows, column_scales=of_columns, scale_byte=byte)

    def join(self, blocks: list[ops.AsyncMma], count: int) -> ops.AsyncMma:
        """One instruction takes `count` neighbouring blocks, whose scales lie in one word."""
        first, size = blocks[0], self.instruction.block
        self.require(len(blocks) == count and first.scale_byte % count == 0)
        for at, other in enumerate(blocks):
            a, b = (x.source[(*x.indices[:-1], x.indices[-1] + at * size)] for x in (first.a, first.b))
            wanted = replace(first, a=a, b=b, scale_byte=first.scale_byte + at)
            self.require(tvm_ffi.structural_equal(*map(self.simplified, (wanted, other))))
        return first

    def simplified(self, step: ops.AsyncMma) -> Stmt:
        return redirect(
            step.stmt(), lambda buffer, indices: (buffer, [*map(self.analyzer.simplify, indices)])
        )

    def locate(self, scale: Expr, update: Nest, side: int) -> tuple[int, int]:
        """The scale's first column of tensor memory, and its byte there."""
        load, guards = zero_filled(scale)
        load = uncast(load)
        dtype = self.instruction.scales[side].dtype
        self.require(isinstance(load, Load) and dtype_of(load) == dtype and len(load.indices) > 1)
        buffer, (*outer, block) = load.source, load.indices
        byte = static(self.analyzer.simplify(block % self.blocks))
        whole = self.analyzer.can_prove(buffer.shape[-1] % self.blocks == 0) and not buffer.strides
        along_k = uses(guards, self.loop.loop_var) or uses(scale, update.variables[1 - side])
        self.require(buffer.scope() == "global" and byte is not None and whole and not along_k)
        assert byte is not None
        first = buffer[(*outer, self.analyzer.simplify(block - byte))]
        inside = [index < extent for index, extent in zip(first.indices, buffer.shape, strict=True)]
        first, valid = substitute([first, all_of((*guards, *inside))], {update.variables[side]: self.row})
        known = [tvm_ffi.structural_equal([x.first, x.valid], [first, valid]) for x in self.words]
        if not any(known):
            self.words.append(_Words(first, valid, update.extents[side]))
        word, byte = divmod(byte, BLOCKS_A_WORD)
        return self.column([*known, True].index(True)) + word * _columns(update.extents[side]), byte

    def column(self, at: int) -> int:
        return sum(_columns(words.rows) * self.words_a_row for words in self.words[:at])

    def fetch(self, words: _Words, buffer: Buffer) -> Stmt:
        """In the order that `tcgen05.cp` wants. Scales beyond the edge are zero, as their values are.

        Neighbouring lanes take the words of one row, which share a sector.
        """
        each, lane = self.words_a_row, self.kernel.thread % WARP
        word, (*outer, block) = lane % each, words.first.indices
        source = words.first.source[(*outer, block + word * BLOCKS_A_WORD)]

        def one(turn: Expr) -> Expr:
            column, row = turn // each, turn % each * (WARP // each) + lane // each
            at = column // _COLUMNS * tcgen05.M + row * _COLUMNS + column % _COLUMNS
            to = buffer[word * (_columns(words.rows) * WARP) + at]
            copy = ops.CopyWord(to, source, tirx.all(self.row < words.rows, words.valid))
            return substitute(copy.stmt(), {self.row: column * WARP + row})

        return unrolled("turn", int(buffer.shape[0]) // WARP, one)


def uncast(value: Expr) -> Expr:
    """Without the casts to float32, which change no value that matters here."""
    return uncast(value.value) if isinstance(value, tirx.Cast) and dtype_of(value) == "float32" else value


def multiplied(value: Expr) -> list[Expr]:
    value = uncast(value)
    return multiplied(value.a) + multiplied(value.b) if isinstance(value, tirx.Mul) else [value]
