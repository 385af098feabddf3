"""AMD's instructions: RDNA4's WMMA and CDNA's MFMA, as LLVM intrinsics."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx

from ...hardware.formats import E2M1, E2M3, E3M2, E4M3, E5M2, FORMATS
from ...hardware.targets import Architecture, Feature, architecture
from ...ir import Expr, Stmt, bits, dtype_of, op_name, rewrite, seq
from ...legalize.values import bare, from_bits, to_bits
from ...tensor_intrin.instruction import MatrixInstruction, Operand
from .kernel import Place, Run, load_runs, map_children
from .registers import pack

_KINDS = {4: "fp8", 5: "bf8"}  # AMD's names, by exponent bits. The architecture decides on OCP or FNUZ.
_HALVES = {
    ("wmma", "float16"): ".f16",
    ("wmma", "bfloat16"): ".bf16",
    ("mfma", "float16"): "f16",
    ("mfma", "bfloat16"): "bf16.1k",
}
_FORMAT_CODES = {fmt.dtype: code for code, fmt in enumerate((E4M3, E5M2, E2M3, E3M2, E2M1))}  # with scales
_ONLY_SHARED_MEMORY = 0xC07F  # CDNA's s_waitcnt lgkmcnt(0), with the other two counters at their maxima


def intrinsic_name(row: MatrixInstruction) -> str:
    if row.scales:
        return "llvm.amdgcn.mfma.scale.f32.{}x{}x{}.f8f6f4".format(*row.shape)
    if row.a.dtype in FORMATS:
        types = "".join(f".{_KINDS[FORMATS[operand.dtype].exponent_bits]}" for operand in (row.a, row.b))
    else:
        types = _HALVES[row.family, row.a.dtype]
    return f"llvm.amdgcn.{row.family}.f32.{'x'.join(map(str, row.shape))}{types}"


def _operand_type(row: MatrixInstruction, words: int) -> str:
    """As LLVM declares it: bfloat16 goes as integers, and FP8 as whole words."""
    if row.a.dtype in FORMATS:
        return "int64" if row.family == "mfma" and not row.scales else f"int32x{words}"
    return f"{'float16' if row.a.dtype == 'float16' else 'int16'}x{2 * words}"


def _without_rounding(cast: Any) -> Expr:
    """Rounding to bfloat16 takes several instructions, and what came from a byte needs none."""
    wide = bare(cast.value)
    if dtype_of(cast) != "bfloat16" or dtype_of(wide) != "float32" or not isinstance(wide, tirx.Cast):
        return cast
    exact = bits(dtype_of(wide.value)) <= 8
    return from_bits("bfloat16", (to_bits(wide) >> 16).astype("uint16")) if exact else cast


@dataclass(frozen=True)
class Amd:
    arch: Architecture
    copies_asynchronously: ClassVar[bool] = False
    loads_transposed: ClassVar[bool] = False
    shared_scope: ClassVar[str] = "shared"  # TVM bug: on ROCm it addresses "shared.dyn" as global memory
    most_threads: ClassVar[int] = 256  # what TVM promises LLVM when it builds without a card

    def load(self, operand: Operand, tile: Place, runs: list[Run], lane: Expr) -> Stmt:
        return load_runs(operand, tile, runs, lane)

    def pack(self, operand: Operand, values: list[Expr], analyzer: Any) -> list[Expr]:
        return pack([rewrite(x, tirx.Cast, _without_rounding) for x in values], bits(operand.dtype))

    def multiply(
        self, row: MatrixInstruction, d: list[Place], a: list[Place], b: list[Place], *scales: Place
    ) -> Stmt:
        operands = [tirx.reinterpret(_operand_type(row, len(x)), x[0].load(len(x))) for x in (a, b)]
        zero = tirx.const(0, "int32")
        rest = [zero] * 3 if row.family == "mfma" else []  # cbsz, abid and blgp: no broadcast
        if scales:  # each follows the number of its byte
            rest = [tirx.const(_FORMAT_CODES[x.dtype], "int32") for x in (row.a, row.b)]
            rest += [x for scale in scales for x in (zero, tirx.reinterpret("int32", scale.load()))]
        sums = tirx.call_llvm_pure_intrin(
            f"float32x{len(d)}", intrinsic_name(row), *operands, d[0].load(len(d)), *rest
        )
        return d[0].store(sums, len(d))


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.CompleteAmdBarriers")
def complete_barriers(func: tirx.PrimFunc, _mod: Any, _ctx: Any) -> tirx.PrimFunc:
    """Makes each barrier wait for its wave's accesses to shared memory. Runs after ThreadSync.

        T.tvm_storage_sync("shared")
    ->
        T.call_llvm_intrin(...)
        T.tvm_storage_sync("shared")

    TVM bug: it emits a bare s_barrier, which no longer waits for them.
    """
    target = func.attrs.get("target")
    if target is None or target.kind.name != "rocm":
        return func
    if architecture(target).has(Feature.WMMA_FP8):  # RDNA4 has an instruction for each counter
        wait = tirx.call_llvm_intrin("void", "llvm.amdgcn.s.wait.dscnt", tirx.const(0, "int16"))
    else:  # the counters' fields move between generations, but zero waits for all of them
        counts = _ONLY_SHARED_MEMORY if architecture(target).has(Feature.MFMA) else 0
        wait = tirx.call_llvm_intrin("void", "llvm.amdgcn.s.waitcnt", tirx.const(counts, "int32"))

    def visit(stmt: Stmt) -> Stmt:
        if op_name(stmt).endswith("tvm_storage_sync") and str(stmt.value.args[0].value) == "shared":
            return seq(wait, stmt)
        return map_children(stmt, visit)

    return func.with_body(visit(func.body))
