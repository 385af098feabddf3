"""Copies between layouts a tile at a time, so that both sides move whole lines of memory."""

from collections.abc import Callable
from math import prod
from typing import Any

from tvm import tirx

from ..ir import Buffer, Expr, Stmt, all_of, cast, ceil_div, dtype_of, itemsize, like, seq, when

_VECTOR = 16  # bytes
_THREADS = 256
_SIDE, _SIDE_OF_BYTES = 64, 128  # of a tile, whose rows fill whole cache lines
_IN_FLIGHT = 8  # loads of single elements, in a thread


def tiled_copy(source: Buffer, destination: Buffer, on_gpu: bool, transposing: bool) -> Stmt:
    """Both have strides. The destination's last two axes may be longer, and get zeros.

    A GPU writes along the last axis. It reads along that too, or along the one before if `transposing`.
    """
    axes, dtype = len(source.shape), source.dtype
    side = _SIDE_OF_BYTES if on_gpu and itemsize(dtype) == 1 else _SIDE
    counts = [*destination.shape[:-2], *(ceil_div(extent, side) for extent in destination.shape[-2:])]

    # In a buffer, since TVM would substitute a variable's divisions into each of its uses.
    corner = tirx.decl_buffer((axes,), "int64", "corner", scope="local", layout=None)
    read, write = (
        _Tile(buffer, tuple(corner[at] for at in range(axes)), side, transposed)
        for buffer, transposed in ((source, transposing), (destination, False))
    )

    def locate(tile: Expr) -> Stmt:
        place = [tirx.truncmod(tirx.truncdiv(tile, prod(counts[at + 1 :])), counts[at]) for at in range(axes)]
        starts = *place[:-2], place[-2] * side, place[-1] * side
        return seq(
            tirx.AllocBuffer(corner), *(tirx.BufferStore(corner, x, [at]) for at, x in enumerate(starts))
        )

    def block(tile: Expr) -> Stmt:
        return _threads("threadIdx.x", _THREADS, lambda x: seq(locate(tile), _staged(read, write, x)))

    if on_gpu:
        return _threads("blockIdx.x", prod(counts), block)
    return _loop(prod(counts), lambda tile: seq(locate(tile), _directly(read, write)), tirx.ForKind.PARALLEL)


class _Tile:
    """A square of a buffer, as lines that run along memory: its rows, or its columns if `transposed`."""

    def __init__(self, buffer: Buffer, corner: tuple[Expr, ...], side: int, transposed: bool) -> None:
        self.buffer, self.corner, self.side, self.transposed = buffer, corner, side, transposed
        self.lanes = _VECTOR // itemsize(buffer.dtype)
        ends = zip(buffer.shape[-2:], corner[-2:], strict=True)
        self.extents = [cast("int32", tirx.min(extent - start, side)) for extent, start in ends]
        self.along = len(corner) - 1 - transposed
        self.flat = tirx.decl_buffer((prod(buffer.shape),), buffer.dtype, f"{buffer.name}_flat", layout=None)

    def indices(self, line: Expr, at: Expr) -> list[Expr]:
        *lead, top, left = self.corner
        down, across = (cast("int64", x) for x in ((at, line) if self.transposed else (line, at)))
        return [*lead, top + down, left + across]

    def holds(self, line: Expr, at: Expr) -> Expr:
        return all_of(x < n for x, n in zip(self.indices(line, at)[-2:], self.buffer.shape[-2:], strict=True))

    def load(self, line: Expr, at: Expr) -> Expr:
        zero = tirx.const(0, self.buffer.dtype)
        return tirx.if_then_else(self.holds(line, at), self.buffer[tuple(self.indices(line, at))], zero)

    def store(self, line: Expr, at: Expr, value: Expr) -> Stmt:
        return when(self.holds(line, at), tirx.BufferStore(self.buffer, value, self.indices(line, at)))

    def has_vectors(self) -> Expr:
        """Whether it lies inside the buffer, in lines of aligned vectors."""
        address = tirx.reinterpret("uint64", self.buffer.data)
        steps = [
            x == 1 if at == self.along else x % self.lanes == 0 for at, x in enumerate(self.buffer.strides)
        ]
        return all_of([self.holds(self.side - 1, self.side - 1), address % _VECTOR == 0, *steps])

    def vector(self, line: Expr, at: Expr) -> Expr:
        """Its index in `flat`, written so that TVM sees the alignment."""
        pairs = enumerate(zip(self.indices(line, at), self.buffer.strides, strict=True))
        number = sum(
            x // self.lanes if axis == self.along else x * (step // self.lanes) for axis, (x, step) in pairs
        )
        return tirx.Ramp(number * self.lanes, cast("int64", 1), self.lanes)


def _directly(read: _Tile, write: _Tile) -> Stmt:
    rows, columns = write.extents
    return _loop(rows, lambda i: _loop(columns, lambda j: write.store(i, j, read.load(i, j))))


def _staged(read: _Tile, write: _Tile, thread: Expr) -> Stmt:
    """A thread's share of a tile, through shared memory. Each side moves vectors if it can, else elements."""
    side, lanes, dtype = read.side, read.lanes, read.buffer.dtype
    staged = tirx.decl_buffer((side * side,), dtype, "staged", scope="shared", layout=None)
    held = tirx.decl_buffer((max(lanes, _IN_FLIGHT),), dtype, "held", scope="local", layout=None)

    def cell(line: Expr, at: Expr) -> Expr:
        """A line's vectors are rotated, so that a walk across the lines goes across the banks."""
        return line * side + (at // lanes + line // lanes + line) % (side // lanes) * lanes + at % lanes

    def staged_for(i: Expr, j: Expr) -> Expr:
        return staged[cell(j, i) if read.transposed else cell(i, j)]

    def fetch(line: Expr, at: Expr) -> Stmt:
        return tirx.BufferStore(
            staged, read.flat[read.vector(line, at)], [tirx.Ramp(cell(line, at), 1, lanes)]
        )

    def put(i: Expr, j: Expr) -> Stmt:
        if not read.transposed:
            return tirx.BufferStore(write.flat, staged[tirx.Ramp(cell(i, j), 1, lanes)], [write.vector(i, j)])
        gather = [tirx.BufferStore(held, staged_for(i, j + lane), [lane]) for lane in range(lanes)]
        return seq(*gather, tirx.BufferStore(write.flat, held[tirx.Ramp(0, 1, lanes)], [write.vector(i, j)]))

    def vectors(move: Callable[[Expr, Expr], Stmt]) -> Stmt:
        across = side // lanes
        lines, line, at = _THREADS // across, thread // across, thread % across * lanes
        return _unrolled(side // lines, lambda turn: move(turn * lines + line, at))

    def elements(count: Expr, get: Callable[..., Expr], store: Callable[..., Stmt]) -> Stmt:
        """Of so many lines. Several loads start before the first store, which waits for its own."""
        lines, at = _THREADS // side, thread % side

        def batch(number: Expr) -> Stmt:
            first = number * _IN_FLIGHT * lines + thread // side
            return seq(
                _unrolled(_IN_FLIGHT, lambda x: tirx.BufferStore(held, get(first + x * lines, at), [x])),
                _unrolled(_IN_FLIGHT, lambda x: store(first + x * lines, at, held[x])),
            )

        return _loop(ceil_div(count, _IN_FLIGHT * lines), batch, annotations={"disable_unroll": True})

    def stage(line: Expr, at: Expr, value: Expr) -> Stmt:
        return tirx.BufferStore(staged, value, [cell(line, at)])

    return seq(
        *map(tirx.AllocBuffer, (staged, held)),
        *(tirx.DeclBuffer(tile.flat, data=tile.buffer.data) for tile in (read, write)),
        tirx.IfThenElse(
            read.has_vectors(), vectors(fetch), elements(write.extents[read.transposed], read.load, stage)
        ),
        tirx.IfThenElse(
            write.has_vectors(), vectors(put), elements(write.extents[0], staged_for, write.store)
        ),
    )


def _unrolled(extent: int, body: Callable[[Expr], Stmt]) -> Stmt:
    """By the device's compiler, which is far quicker at it than TVM."""
    return _loop(extent, body, annotations={"pragma_unroll": extent})


def _loop(extent: Expr, body: Callable[[Expr], Stmt], kind: int = tirx.ForKind.SERIAL, **extras: Any) -> Stmt:
    var = tirx.Var("i", "int32" if isinstance(extent, int) else dtype_of(extent))
    return tirx.For(var, like(var, 0), like(var, extent), kind, body(var), **extras)


def _threads(tag: str, extent: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
    axis = tirx.IterVar(None, tirx.Var("thread", "int32"), tirx.IterVar.ThreadIndex, tag)
    return _loop(extent, body, tirx.ForKind.THREAD_BINDING, thread_binding=axis)
