"""The small kernels that bring an argument into the layout that another kernel wants."""

# mypy: disable-error-code="valid-type"
from tvm import tirx
from tvm.script import tirx as T

from ..ir import Buffer, Expr, ceil_div

_TILE = 64
_THREAD_ROWS = 4  # a block has _TILE * _THREAD_ROWS threads
_SKEW = 4  # each staged row is rotated by this much more, so that a column lies across the banks


def copy_func(dtype: str, on_gpu: bool, transposing: bool) -> tirx.PrimFunc:
    """(source, destination): 3-D, with any strides. Where the destination is larger, it gets zeros.

    A GPU writes along the last axis. It reads along that too, or along the middle one if `transposing`.
    """
    names = ("batch", "m", "n", "source_m", "source_n", "s0", "s1", "s2", "d0", "d1", "d2")
    batch, m, n, source_m, source_n, *strides = (tirx.Var(name, "int64") for name in names)
    down, across = ceil_div(m, _TILE), ceil_div(n, _TILE)
    tiles = batch * down * across

    def padded(source: Buffer, b: Expr, i: Expr, j: Expr) -> Expr:
        return tirx.if_then_else(tirx.all(i < source_m, j < source_n), source[b, i, j], tirx.const(0, dtype))

    @T.prim_func(s_tir=True)
    def copy(
        source: T.Buffer((batch, source_m, source_n), dtype, strides=strides[:3], align=1),
        destination: T.Buffer((batch, m, n), dtype, strides=strides[3:], align=1),
    ) -> None:
        T.func_attr({"tirx.is_scheduled": True, "tirx.noalias": True})
        for tile in T.thread_binding(tiles, thread="blockIdx.x") if on_gpu else T.parallel(tiles):
            b: T.let = T.truncdiv(tile, down * across)
            top: T.let = T.truncmod(T.truncdiv(tile, across), down) * _TILE
            left: T.let = T.truncmod(tile, across) * _TILE
            if on_gpu:
                staged = T.alloc_buffer((_TILE, _TILE), dtype, scope="shared")
                for y in T.thread_binding(_THREAD_ROWS, thread="threadIdx.y"):
                    for x in T.thread_binding(_TILE, thread="threadIdx.x"):
                        for step in T.unroll(_TILE // _THREAD_ROWS):
                            i = T.meta_var(x if transposing else step * _THREAD_ROWS + y)
                            j = T.meta_var(step * _THREAD_ROWS + y if transposing else x)
                            staged[i, (j + i * _SKEW) % _TILE] = padded(source, b, top + i, left + j)
                        for step in T.unroll(_TILE // _THREAD_ROWS):
                            row = T.meta_var(step * _THREAD_ROWS + y)
                            if top + row < m and left + x < n:
                                destination[b, top + row, left + x] = staged[row, (x + row * _SKEW) % _TILE]
            else:
                for i, j in T.grid(T.min(m - top, _TILE), T.min(n - left, _TILE)):
                    destination[b, top + i, left + j] = padded(source, b, top + i, left + j)

    return copy


def number_func(on_gpu: bool) -> tirx.PrimFunc:
    """(value, destination): stores one number. Unlike a copy from the host, a CUDA graph can hold this."""

    @T.prim_func(s_tir=True)
    def number(value: T.float32, destination: T.Buffer((1,), "float32")) -> None:
        T.func_attr({"tirx.is_scheduled": True})
        for i in T.thread_binding(1, thread="threadIdx.x") if on_gpu else T.serial(1):
            destination[i] = value

    return number
