"""The first steps of a mixture of experts: choices are sorted by expert, and their rows gathered."""

# mypy: disable-error-code="no-untyped-def, valid-type, index"

from tvm import tirx
from tvm.script import tirx as T

from ..ir import Buffer, Expr, ceil_div
from .attention.values import sizes, spread

_SIDE = 32  # a block's threads form a square, whose columns are summed first
_THREADS = _SIDE * _SIDE
_IN_FLIGHT = 8  # loads of a thread


def routing_func(groups: int, chosen: int) -> tirx.PrimFunc:
    """`main(experts, offsets, tokens, places)`, for a GPU: a counting sort, with a block for each expert.

    Choice i becomes row `places[i]`, whose token is `tokens[places[i]]`. Each must be one of the `groups`.
    """
    (count,) = sizes("count")
    turns = ceil_div(count, _THREADS * _IN_FLIGHT)

    def at(turn: Expr, j: Expr, thread: Expr) -> Expr:
        return (turn * _IN_FLIGHT + j) * _THREADS + thread

    def choice(experts: Buffer, i: Expr) -> Expr:
        return tirx.if_then_else(i < count, experts[i].astype("int32"), groups)

    # fmt: off
    @T.prim_func(s_tir=True)
    def main(experts: T.Buffer((count,), "int64"), offsets: T.Buffer((groups + 1,), "int32"),
             tokens: T.Buffer((count,), "int64"), places: T.Buffer((count,), "int64")):
        T.func_attr({"tirx.is_scheduled": True, "tirx.noalias": True})
        for group in T.thread_binding(groups, thread="blockIdx.x"):
            for thread in T.thread_binding(_THREADS, thread="threadIdx.x"):
                counts = T.alloc_buffer((2, _SIDE, _SIDE), "int32", scope="shared")
                totals = T.alloc_buffer((2, _SIDE), "int32", scope="shared")
                held = T.alloc_buffer((_IN_FLIGHT,), "int32", scope="local")
                row, column = T.meta_var((thread // _SIDE, thread % _SIDE))
                own: T.int32 = 0
                earlier: T.int32 = 0  # choices of earlier experts
                for turn in range(turns):
                    for j in T.unroll(_IN_FLIGHT):
                        held[j] = choice(experts, at(turn, j, thread))
                    for j in T.unroll(_IN_FLIGHT):
                        earlier += T.Cast("int32", held[j] < group)
                        own += T.Cast("int32", held[j] == group)
                counts[0, row, column] = earlier
                counts[1, row, column] = own
                T.tvm_storage_sync("shared")
                if row < 2:
                    total: T.int32 = 0
                    for j in T.unroll(_SIDE):
                        total += counts[row, j, column]
                    totals[row, column] = total
                T.tvm_storage_sync("shared")
                place: T.int32 = 0  # of this thread's next choice of the expert
                for j in T.unroll(_SIDE):
                    place += totals[0, j] + T.Select(j < column, totals[1, j], 0)
                    place += T.Select(j < row, counts[1, j, column], 0)
                if thread == 0:
                    offsets[group] = place
                    if group == groups - 1:
                        offsets[groups] = T.Cast("int32", count)
                for turn in range(turns):
                    for j in T.unroll(_IN_FLIGHT):
                        held[j] = choice(experts, at(turn, j, thread))
                    for j in T.unroll(_IN_FLIGHT):
                        if held[j] == group:
                            places[at(turn, j, thread)] = T.Cast("int64", place)
                            tokens[T.Cast("int64", place)] = at(turn, j, thread) // chosen
                            place += 1
    # fmt: on

    return main


def gather_func(dtype: str, width: int, lanes: int, on_gpu: bool) -> tirx.PrimFunc:
    """`main(source, rows, out)`: `out[:, i] = source[:, rows[i]]`. Any further rows repeat the last."""
    planes, given, count, slots = sizes("planes", "given", "count", "slots")
    vectors = width // lanes

    # fmt: off
    @T.prim_func(s_tir=True)
    def main(source: T.Buffer((planes, given, width), dtype), rows: T.Buffer((count,), "int64"),
             out: T.Buffer((planes, slots, width), dtype)):
        for x in range(planes * slots * vectors):
            plane: T.let = x // vectors // slots
            i: T.let = x // vectors - plane * slots
            row: T.let = rows[T.min(i, count - 1)]
            for c in T.vectorized(lanes):
                out[plane, i, x % vectors * lanes + c] = source[plane, row, x % vectors * lanes + c]
    # fmt: on

    return spread(main, on_gpu)
