"""TensorIntrins for instructions that read shared memory while the threads go on.

They only start the product. The "fp8" pipeline derives the swizzles, fences and waits around them.
"""

from tvm import tirx
from tvm.script import tirx as T

from .instruction import MatrixInstruction, Memory
from .ops import MMA_ASYNC

SHARED = "shared.dyn"
SWAPPED = "swapped"  # the variant whose second operand is the instruction's first
_SCOPES = {Memory.SHARED: SHARED, Memory.REGISTERS: "local"}


def intrin_name(row: MatrixInstruction, swapped: bool) -> str:
    return f"{row.name}_{SWAPPED}" if swapped else row.name


def make(row: MatrixInstruction, variant: str) -> tuple[tirx.PrimFunc, tirx.PrimFunc] | None:
    if row.b.memory != Memory.SHARED or variant not in ("", SWAPPED):
        return None
    # With scales it covers one block, and lowering joins the blocks of one instruction.
    swapped, (m, n, _), k = variant == SWAPPED, row.shape, row.block
    rows, columns, a, b = (n, m, row.b, row.a) if swapped else (m, n, row.a, row.b)

    def function(implemented: bool) -> tirx.PrimFunc:
        @T.prim_func(s_tir=True)
        def mma(  # type: ignore[no-untyped-def]
            A: T.Buffer((rows, k), a.dtype, scope=_SCOPES[a.memory], offset_factor=1),  # type: ignore[valid-type]
            B: T.Buffer((columns, k), b.dtype, scope=_SCOPES[b.memory], offset_factor=1),  # type: ignore[valid-type]
            D: T.Buffer((rows, columns), row.d.dtype, scope="local", offset_factor=1),  # type: ignore[valid-type]
        ):
            with T.sblock("root"):
                T.reads(D[0:rows, 0:columns], A[0:rows, 0:k], B[0:columns, 0:k])
                T.writes(D[0:rows, 0:columns])
                if implemented:
                    T.evaluate(MMA_ASYNC(row.name, *[T.address_of(x[0, 0]) for x in (D, A, B)], int(swapped)))
                else:
                    for i, j, r in T.grid(rows, columns, k):
                        with T.sblock("product"):
                            vi, vj, vk = T.axis.remap("SSR", [i, j, r])
                            D[vi, vj] += T.Cast(row.d.dtype, A[vi, vk]) * T.Cast(row.d.dtype, B[vj, vk])

        return mma

    return function(False), function(True)
