"""mma.sync with kind::f8f6f4, whose registers give every value a byte, as a tile in shared memory does."""

from tvm import tirx
from tvm.script import tirx as T

from ... import ir
from ...hardware.formats import E2M1
from ...ir import Expr, Stmt
from ...legalize.values import to_bits
from ...tensor_intrin.instruction import MatrixInstruction, Operand
from .kernel import WORD, Place, Run

_SHIFTS = {E2M1.dtype: 2}  # FP4 lies in the middle of its byte, and FP6 at the bottom

# TVM bug: `T.ptx` lacks this instruction.
_HELPER = """__forceinline__ __device__ void {name}(
    float* d, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {{
  asm volatile("mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.{a}.{b}.f32 "
               "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}
"""


def load(operand: Operand, tile: Place, runs: list[Run], lane: Expr) -> Stmt:
    """By ordinary loads: a tile of FP6 or FP4 whose address is taken, as by ldmatrix, would be packed."""
    assert operand.layout
    (row, column), shift = (
        operand.layout.coordinate(lane, 0),
        tirx.const(_SHIFTS.get(operand.dtype, 0), "uint32"),
    )

    def word(run: Run) -> Expr:
        codes = to_bits(tile.moved(run.row + row, run.column + column).load(WORD))
        return tirx.reinterpret("uint32", codes) << shift

    return ir.seq(*[run.registers[0].store(word(run)) for run in runs])


def multiply(row: MatrixInstruction, d: list[Place], a: list[Place], b: list[Place]) -> Stmt:
    name = f"fp8_{row.name}"
    source = _HELPER.format(name=name, a=row.a.short_name, b=row.b.short_name)
    return ir.seq(T.cuda.func_call(name, d[0].address(), *[x.load() for x in a + b], source_code=source))
