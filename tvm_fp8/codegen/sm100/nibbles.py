"""Makes FP4 agree with an operand of another format on the order of K.

TVM keeps the first of two FP4 values in the high half of their byte, and the tensor cores take the low half
first. Two FP4 operands are misread alike, which leaves their product as it is. Otherwise a small kernel
exchanges the neighbours of one operand first: of A if it can, since B is the weight.
"""

from functools import reduce
from operator import mul
from typing import Any

import tvm
from tvm import tirx

from ...hardware.formats import E2M1
from ...ir import Buffer, Expr, Stmt, bits, cast, ceil_div, find, seq, static, when, zero_filled
from ...tensor_intrin.asynchronous import SHARED
from ..tiles import marks
from ..tiles.kernel import redirect, rewrite_loops
from ..tiles.ops import AsyncMma

_THREADS = 256
_WORD = 32
_EVEN_VALUES = {4: 0x0F0F0F0F, 8: 0x00FF00FF}  # by the bits of a value


def order_nibbles(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The small kernel comes first, and the copy reads its result.

    for tile:         a_exchanged_words = f(a_words)
      a = f(a)   ->   for tile:
                        a = f(a_exchanged)
    """
    return func.with_body(seq(rewrite_loops(func.body, marks.TILE, _order)))


def _order(tiles: Stmt) -> Stmt:
    pairs = [[mma.a.source, mma.b.source] for mma in AsyncMma.within(tiles)]
    pairs = [pair for pair in pairs if all(x.scope() == SHARED for x in pair)]  # threads read FP4 in order
    mixed = [pair for pair in pairs if sum(str(x.dtype) == E2M1.dtype for x in pair) == 1]
    chosen = {next(x for x in pair if bits(x.dtype) in _EVEN_VALUES) for pair in mixed}
    copies = find(tiles, tirx.BufferStore, lambda store: store.buffer in chosen)
    sources = [zero_filled(copy.value)[0] for copy in copies]
    exchanged = {
        x.source: tirx.decl_buffer(x.source.shape, x.source.dtype, x.source.name + "_exchanged", layout=None)
        for x in sources
    }

    def on_copy(loop: Any) -> Stmt:
        if not find(loop, tirx.BufferStore, lambda store: store.buffer in chosen):
            return loop
        return redirect(loop, lambda x, indices: (exchanged[x], indices) if x in exchanged else None)

    before = [part for x, y in exchanged.items() for part in (tirx.AllocBuffer(y), _exchange(x, y))]
    return seq(*before, rewrite_loops(tiles, marks.COPY, on_copy))


def _exchange(source: Buffer, sink: Buffer) -> Stmt:
    """A thread takes a word. Tensor copies need rows of whole words anyway."""
    size = bits(source.dtype)
    count = tvm.sym.Analyzer().simplify(
        reduce(mul, [cast("int64", x) for x in source.shape]) // (_WORD // size)
    )
    old, new = (tirx.decl_buffer((count,), "uint32", x.name + "_words", layout=None) for x in (source, sink))
    block, thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
    at, even, shift = cast("int64", block) * _THREADS + thread, _u32(_EVEN_VALUES[size]), _u32(size)
    body = seq(
        tirx.DeclBuffer(old, data=source.data),
        tirx.DeclBuffer(new, data=sink.data),
        when(at < count, tirx.BufferStore(new, (old[at] & even) << shift | old[at] >> shift & even, [at])),
    )
    blocks = cast("int32", ceil_div(count, _THREADS))
    for var, tag, extent in ((thread, "threadIdx.x", _THREADS), (block, "blockIdx.x", blocks)):
        axis = tirx.IterVar(tvm.ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(axis, "thread_extent", extent, body)
    return when(None if static(count) else count > 0, body)


def _u32(value: int) -> Expr:
    return tirx.const(value, "uint32")
