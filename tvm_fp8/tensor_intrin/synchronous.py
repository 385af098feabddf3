"""TensorIntrins for instructions that have finished when the next statement starts.

Only the MMA becomes a call. Filling, loading and storing stay loops over the whole tile, annotated with
`LANES`, and the "fp8" pipeline deals their elements out to the lanes that hold them.
"""

import re
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ..errors import Error
from . import warp, wgmma
from .instruction import MatrixInstruction
from .ops import MMA_SYNC

# Loop annotations.
LANES = "fp8.lanes"  # on a two-deep nest over fragments: the name of the instruction whose layout they have
BLOCK_COPY = "fp8.block_copy"  # on a two-deep nest that all threads share, from global to shared memory
THREADS = "fp8.threads"  # on any loop whose iterations are independent: all threads share them out
RING = "fp8.ring"  # on a loop that starts with such copies: the number of stages that they go through

SHARED_SCOPES = ("shared", "shared.dyn")
STORE_SCOPES = ("global", *SHARED_SCOPES)

_ROWS = {row.name: row for row in (*warp.WARP_ROWS, *wgmma.ROWS)}
_NAME = re.compile(r"(?P<family>\w+?)_(?P<shape>m\d+n\d+k\d+)_(?P<types>[^\W_]+_[^\W_]+)_?(?P<modifier>.*)")


def synchronous_instruction(name: str) -> MatrixInstruction:
    """The row of that name, or an error that says which part of the name is wrong."""
    if isinstance(name, str) and name in _ROWS:
        return _ROWS[name]
    asked = _NAME.fullmatch(name) if isinstance(name, str) else None
    if asked is None:
        raise Error(f"{name!r} is no instruction: names look like mma_m16n8k32_e4m3_e5m2")
    known = [match for other in _ROWS if (match := _NAME.fullmatch(other))]
    for part in ("family", "types", "shape", "modifier"):
        choices = dict.fromkeys(match[part] or "none" for match in known)
        known = [match for match in known if match[part] == asked[part]]
        if not known:
            break
    raise Error(
        f"there is no synchronous instruction {name}: its {part} must be one of {', '.join(choices)}, "
        f"not {asked[part] or 'none'}"
    )


def variant(part: str, scope: str) -> str:
    return f"{part}_{scope.replace('.', '_')}"


def make(row: MatrixInstruction, wanted: str) -> tuple[tirx.PrimFunc, tirx.PrimFunc] | None:
    """The description and the implementation of one member of a row's group."""
    if row.name not in _ROWS:
        return None
    m, n, k = row.shape
    if wanted == "fill":
        return _fill(row)
    if wanted == "" and row.a.layout:
        return _compute(row, "local")
    for scope in STORE_SCOPES:
        if wanted == variant("store", scope):
            return _copy(row, (m, n), row.d.dtype, "local", scope)
    for scope in SHARED_SCOPES:
        if wanted == variant("drained", scope) and not row.a.layout:
            return _compute(row, scope)
        for part, rows, operand in (("load_a", m, row.a), ("load_b", n, row.b)):
            if wanted == variant(part, scope) and operand.layout:
                return _copy(row, (rows, k), operand.dtype, scope, "local")
    return None


def _tile(shape: tuple[int, int], dtype: str, scope: str) -> Any:
    return T.Buffer(shape, dtype, scope=scope, offset_factor=1)


def _fill(row: MatrixInstruction) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    (m, n, _), zero = row.shape, tirx.const(0, row.d.dtype)

    def function(implementation: bool) -> tirx.PrimFunc:
        @T.prim_func(s_tir=True)
        def fill(  # type: ignore[no-untyped-def]
            D: _tile((m, n), row.d.dtype, "local"),  # type: ignore[valid-type]
        ):
            with T.sblock("root"):
                T.reads()
                T.writes(D[0:m, 0:n])
                if implementation:
                    for i in T.serial(m, annotations={LANES: row.name}):
                        for j in range(n):
                            D[i, j] = zero
                else:
                    for i, j in T.grid(m, n):
                        with T.sblock("fill"):
                            vi, vj = T.axis.remap("SS", [i, j])
                            D[vi, vj] = zero

        return fill

    return function(False), function(True)


def _copy(
    row: MatrixInstruction, shape: tuple[int, int], dtype: str, source: str, sink: str
) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    m, n = shape

    def function(implementation: bool) -> tirx.PrimFunc:
        @T.prim_func(s_tir=True)
        def copy(  # type: ignore[no-untyped-def]
            X: _tile(shape, dtype, source),  # type: ignore[valid-type]
            Y: _tile(shape, dtype, sink),  # type: ignore[valid-type]
        ):
            with T.sblock("root"):
                T.reads(X[0:m, 0:n])
                T.writes(Y[0:m, 0:n])
                if implementation:
                    for i in T.serial(m, annotations={LANES: row.name}):
                        for j in range(n):
                            Y[i, j] = X[i, j]
                else:
                    for i, j in T.grid(m, n):
                        with T.sblock("copy"):
                            vi, vj = T.axis.remap("SS", [i, j])
                            Y[vi, vj] = X[vi, vj]

        return copy

    return function(False), function(True)


def _compute(row: MatrixInstruction, scope: str) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    """With scales, it covers the product of one block: the pipeline folds in the rest."""
    (m, n, _), k, total = row.shape, row.block, row.d.dtype

    def function(implementation: bool) -> tirx.PrimFunc:
        @T.prim_func(s_tir=True)
        def compute(  # type: ignore[no-untyped-def]
            A: _tile((m, k), row.a.dtype, scope),  # type: ignore[valid-type]
            B: _tile((n, k), row.b.dtype, scope),  # type: ignore[valid-type]
            D: _tile((m, n), total, "local"),  # type: ignore[valid-type]
        ):
            with T.sblock("root"):
                T.reads(D[0:m, 0:n], A[0:m, 0:k], B[0:n, 0:k])
                T.writes(D[0:m, 0:n])
                if implementation:
                    T.evaluate(
                        MMA_SYNC(
                            row.name, T.address_of(D[0, 0]), T.address_of(A[0, 0]), T.address_of(B[0, 0])
                        )
                    )
                else:
                    for i, j, r in T.grid(m, n, k):
                        with T.sblock("compute"):
                            vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                            D[vi, vj] = D[vi, vj] + T.Cast(total, A[vi, vr]) * T.Cast(total, B[vj, vr])

        return compute

    return function(False), function(True)
