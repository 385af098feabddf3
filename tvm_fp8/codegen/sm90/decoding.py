"""Computes the operand that wgmma takes from registers, a word at a time."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    all_of,
    bits,
    cast,
    dtype_of,
    find,
    like,
    rewrite,
    seq,
    statements,
    static,
    substitute,
    zero_filled,
)
from ...legalize.values import convert
from ...tensor_intrin.asynchronous import SHARED
from ...tensor_intrin.instruction import Operand
from ...tensor_intrin.table import INSTRUCTIONS
from ..cuda import lanes
from ..layouts.shared import CHUNK
from ..tiles import marks, ops
from ..tiles.fragments import clamped
from ..tiles.kernel import COLUMN_GROUP, Kernel, Nest, registers, rewrite_loops, with_body
from ..tiles.verify import require

_SETS = 2  # of registers for each fragment: one is written while MMAs read the other


def decode_operands(kernel: Kernel) -> Kernel:
    """Each thread reads what it needs of shared memory once, in whole chunks where it can.

    for fragment in 64:                 words_held = f(words)
      weight = f(words)            ->   weight = f(words_held)
    mma_async(sum, a, weight)           mma_async(sum, a, weight)
    """
    firsts = [(mma.operands[0].source, mma.instruction) for mma in ops.AsyncMma.within(kernel.body)]
    for buffer, name in dict(firsts).items():
        if buffer.scope() != SHARED:
            decoder = _Decoder(kernel, buffer, INSTRUCTIONS[name].a)
            kernel = kernel.changed(rewrite_loops(kernel.body, marks.STAGES, decoder.k_loop), decoder.added)
    return kernel


class _Decoder:
    def __init__(self, kernel: Kernel, buffer: Buffer, operand: Operand) -> None:
        assert operand.layout
        self.kernel, self.buffer, self.layout, self.dtype = (
            kernel,
            buffer,
            operand.layout,
            operand.register_dtype,
        )
        self.analyzer, self.added = kernel.analyzer(), list[Buffer]()
        self.origin = dict.fromkeys((kernel.warpgroup, *(x.loop_var for x in find(kernel.body, tirx.For))), 0)
        self.writes: Counter[Any] = Counter()
        self.pieces: dict[Any, Buffer] = {}
        # With a variable for each digit of the thread, TVM can prove that a shift is constant.
        self.thread, self.digits, below = 0, {}, 1
        for digit in self.layout.thread_digits:
            var = tirx.Var("digit", "int32")
            self.analyzer.bind(var, tvm.ir.Range(0, digit.extent))
            self.thread, self.digits[var] = self.thread + var * below, kernel.thread // below % digit.extent
            below *= digit.extent

    def k_loop(self, loop: Any) -> Stmt:
        steps = [*map(self.step, statements(loop.body))]
        return with_body(loop, substitute(seq(*self.with_loads(steps)), self.digits))

    def step(self, step: Stmt) -> Stmt | list[Stmt]:
        """A decode becomes a list of stores."""
        if ops.AsyncMma.matches(step) and (mma := ops.AsyncMma.of(step)).operands[0].source.same_as(
            self.buffer
        ):
            words = self.piece(mma.operands[0].indices, writes=False)[0]
            return (replace(mma, b=words) if mma.swapped else replace(mma, a=words)).stmt()
        nest = Nest.parse(step, marks.FRAGMENT)
        if nest is None or not nest.buffer.same_as(self.buffer):
            return step
        nest = replace(nest, value=rewrite(nest.value, tirx.LT, partial(self.by_tile, nest)))
        stores, run, arch = [], lanes.WORD // bits(self.dtype), self.kernel.architecture
        for left in range(0, nest.extents[1], self.layout.shape[1]):
            piece = self.piece(substitute(list(nest.indices), {nest.variables[1]: left}), writes=True)
            values = [_widened(self.dtype, self.value(nest, left, at)) for at in range(self.layout.values)]
            words = [
                lanes.packed(values[at : at + run], arch, self.analyzer) for at in range(0, len(values), run)
            ]
            stores += [tirx.BufferStore(piece, word, [at]) for at, word in enumerate(words)]
        return stores

    def piece(self, indices: Any, writes: bool) -> Buffer:
        """The registers that hold a fragment now."""
        place = tuple(int(self.analyzer.simplify(substitute(x, self.origin))) for x in indices)
        self.writes[place] += writes
        if (key := (place, self.writes[place] % _SETS)) not in self.pieces:
            count = self.layout.values * bits(self.dtype) // lanes.WORD
            self.pieces[key] = self.allocate(self.buffer.name.removesuffix("_local"), count, "uint32")
        return self.pieces[key]

    def value(self, nest: Nest, left: int, at: int) -> Expr:
        def on_load(load: Any) -> Expr:
            buffer = load.source
            indices = [x if find(x, Load) else self.analyzer.simplify(x, 4) for x in load.indices]
            if buffer.scope() == "local":
                indices = self.of_first_thread(nest, buffer, indices)
            elif buffer.scope() != SHARED:
                indices = [clamped(x, n, self.analyzer) for x, n in zip(indices, buffer.shape, strict=True)]
            return buffer[tuple(indices)]

        row, column = self.layout.coordinate(self.thread, at)
        place = map(self.analyzer.simplify, (row, left + column))
        return rewrite(substitute(nest.value, dict(zip(nest.variables, place, strict=True))), Load, on_load)

    def by_tile(self, nest: Nest, test: Any) -> Expr:
        """A test of padding that is whole K tiles has one answer for all of a tile's values."""
        if "int" not in dtype_of(test.a) or find(test, Load):
            return test
        start = self.analyzer.simplify(substitute(test.a - test.b, dict.fromkeys(nest.variables, 0)))
        known = self.analyzer.modular_set(start)
        first = start - like(start, known.base)
        within = self.analyzer.const_int_bound(self.analyzer.simplify(test.a - test.b - first))
        return (
            self.analyzer.simplify(first) < 0
            if 0 <= within.min_value <= within.max_value < known.coeff
            else test
        )

    def of_first_thread(self, nest: Nest, buffer: Buffer, indices: list[Expr]) -> list[Expr]:
        """Where that thread has the value of a fragment that each thread reads here."""
        first = [self.analyzer.simplify(substitute(x, dict.fromkeys(self.digits, 0))) for x in indices]
        row, column = self.kernel.layout.coordinate(self.thread, 0)
        moves = [self.analyzer.simplify(x - y, 4) for x, y in zip(indices, first, strict=True)]
        as_sums = len(indices) > 1 and all(
            map(self.analyzer.can_prove_equal, moves[::-1], (column, row, *[0] * len(moves)))
        )
        as_vector = all(map(self.analyzer.can_prove_equal, moves[::-1], (row, *[0] * len(moves))))
        own = static(first[-1]) is not None and (as_vector or (as_sums and int(first[-1]) % COLUMN_GROUP < 2))
        rule = f"a thread has only its own values of {buffer.name}, and cannot make its operand of others"
        require(own, nest.loops[:1], f"{rule}: order K as docs/attention.md shows")
        return first

    def with_loads(self, steps: list[Any]) -> list[Stmt]:
        """Puts the loads of each chunk before its first use, side by side, where the compiler joins them."""
        decodes = [step for step in steps if isinstance(step, list)]
        chunks: dict[Any, dict[Any, Any]] = defaultdict(dict)
        for load in find(decodes, Load, _is_staged):
            chunks[self.chunk(load)].setdefault(_key(load), load)
        held: dict[Any, Expr] = {}
        done: list[Stmt] = []

        def on_load(load: Any) -> Expr:
            if not _is_staged(load):
                return load
            if _key(load) not in held:
                wanted = chunks[self.chunk(load)]
                buffer = self.allocate(load.source.name + "_held", len(wanted), dtype_of(load))
                held.update({key: buffer[at] for at, key in enumerate(wanted)})
                done.extend(tirx.BufferStore(buffer, x, [at]) for at, x in enumerate(wanted.values()))
            return held[_key(load)]

        for step in steps:
            done += [*rewrite(step, Load, on_load)] if isinstance(step, list) else [step]
        return done

    def chunk(self, load: Any) -> Any:
        *outer, last = load.indices
        along = self.analyzer.simplify(last // like(last, CHUNK * 8 // bits(dtype_of(load))), 4)
        return _key(load.source[(*outer, along)])

    def allocate(self, name: str, count: int, dtype: str) -> Buffer:
        self.added.append(registers(name, count, dtype))
        return self.added[-1]


def _widened(dtype: str, value: Expr) -> Expr:
    """Padding stays outermost, where it costs one mask."""
    inner, guards = zero_filled(value)
    return (
        tirx.Select(all_of(guards), convert(dtype, inner), cast(dtype, 0))
        if guards
        else convert(dtype, value)
    )


def _is_staged(load: Any) -> bool:
    return load.source.scope() == SHARED and not find(load.indices, Load)


def _key(load: Any) -> Any:
    return tvm_ffi.StructuralKey(load)
