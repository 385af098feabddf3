"""sm_120's kinds of mma.sync. All but kind::mxf4 give every value a byte, as a tile in shared memory does."""

from tvm import tirx
from tvm.script import tirx as T

from ... import ir
from ...hardware.formats import E2M1
from ...ir import Expr, Stmt
from ...legalize.values import to_bits
from ...tensor_intrin.instruction import MatrixInstruction, Operand
from .kernel import WORD, Place, Run

SHIFTS = {E2M1.dtype: 2}  # FP4 lies in the middle of its byte, and FP6 at the bottom

# TVM bug: `T.ptx` lacks these instructions.
_HELPER = """__forceinline__ __device__ void {name}(float* d, {parameters}) {{
  asm volatile("mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.f32.{a}.{b}.f32{scale} "
               "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}}{selectors};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : {inputs});
}}
"""
_SELECTORS = ", {%10}, {0, 0}, {%11}, {0, 0}"  # each scale comes from the first bytes of a quad's first lanes


def load(operand: Operand, tile: Place, runs: list[Run], lane: Expr) -> Stmt:
    """By ordinary loads: a tile of FP6 or FP4 whose address is taken, as by ldmatrix, would be packed."""
    assert operand.layout
    (row, column), shift = (
        operand.layout.coordinate(lane, 0),
        tirx.const(SHIFTS.get(operand.dtype, 0), "uint32"),
    )

    def word(run: Run) -> Expr:
        codes = to_bits(tile.moved(run.row + row, run.column + column).load(WORD))
        return tirx.reinterpret("uint32", codes) << shift

    return ir.seq(*[run.registers[0].store(word(run)) for run in runs])


def multiply(row: MatrixInstruction, d: list[Place], inputs: list[Place]) -> Stmt:
    """The inputs are the registers of A, of B, and of their scales."""
    name, kind = f"fp8_{row.name}", "f4" if row.a.packed else "f8f6f4"
    source = _HELPER.format(
        name=name,
        parameters=", ".join(f"unsigned x{at}" for at in range(len(inputs))),
        inputs=", ".join(f'"r"(x{at})' for at in range(len(inputs))),
        k=row.shape.k,
        kind=f"mx{kind}.block_scale.scale_vec::{row.shape.k // row.block}X" if row.scales else kind,
        a=row.a.short_name,
        b=row.b.short_name,
        scale=f".{row.scales[0].short_name}" if row.scales else "",
        selectors=_SELECTORS if row.scales else "",
    )
    return ir.seq(T.cuda.func_call(name, d[0].address(), *[x.load() for x in inputs], source_code=source))
