"""NVIDIA's instructions: ldmatrix, mma.sync, cp.async and the drained wgmma."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx
from tvm.script import tirx as T

from ... import ir
from ...hardware.formats import FORMATS, SUB_BYTE
from ...hardware.targets import Architecture, Feature
from ...ir import Expr, Stmt
from ...legalize.values import bare, convert
from ...tensor_intrin import wgmma
from ...tensor_intrin.instruction import MatrixInstruction, Operand, short_name
from ...tensor_intrin.warp import SATURATING
from ..cuda import lanes
from . import containers
from .kernel import WORD, Place, Run, load_runs, new_buffer
from .registers import pack
from .swizzle import layout_of
from .verify import CORE_ROWS
from .widen import widen

# The fields of wgmma's descriptor. Addresses and strides count in units of 16 bytes.
_UNIT, _ADDRESS_MASK = 16, 0x3FFFF
_LEADING_SHIFT, _STRIDE_SHIFT, _SWIZZLE_SHIFT = 16, 32, 62
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}

# wgmma writes its registers behind the compiler's back; this keeps their uses on their side of it.
_PIN = """__forceinline__ __device__ void fp8_pin_sum(float* sum) {
  asm volatile("" : "+f"(*sum) :: "memory");
}
"""


def _ptx(text: str, *operands: Any) -> Stmt:
    return tirx.Evaluate(T.ptx[text](*operands))


def proxy_fence() -> Stmt:
    return _ptx("fence.proxy.async.shared::cta")


def copy_async(sink: Place, source: Place, size: int, valid: Expr | None) -> Stmt:
    """Where `valid` fails, nothing is read and the sink is filled with zeros."""
    # Only whole 16-byte pieces can bypass L1.
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B"
    read = [] if valid is None else [tirx.Select(valid, tirx.const(size, "uint32"), tirx.const(0, "uint32"))]
    return _ptx(text, sink.address(), source.address(), size, *read)


def commit_copies() -> Stmt:
    return _ptx("cp.async.commit_group")


def wait_for_copies(pending: int) -> Stmt:
    return _ptx("cp.async.wait_group", pending)


@dataclass(frozen=True)
class Nvidia:
    arch: Architecture
    copies_asynchronously: ClassVar[bool] = True
    loads_transposed: ClassVar[bool] = True
    shared_scope: ClassVar[str] = "shared.dyn"
    most_threads: ClassVar[int] = 1024

    def load(self, operand: Operand, tile: Place, runs: list[Run], lane: Expr) -> Stmt:
        if operand.dtype in SUB_BYTE:
            return containers.load(operand, tile, runs, lane)
        if len(runs[0].registers) == 1:
            return _load_matrices(tile, runs, lane)
        if not operand.widened_to:  # its order of k suits the FP8 beside it, and not ldmatrix
            return load_runs(operand, tile, runs, lane)
        words = new_buffer((len(runs),), "uint32", "narrow", "local")
        narrow = [run._replace(registers=[Place(words, (at,))]) for at, run in enumerate(runs)]
        wide = [
            register.store(widen(words[at], half, operand, self.arch))
            for at, run in enumerate(runs)
            for half, register in enumerate(run.registers)
        ]
        return ir.seq(tirx.AllocBuffer(words), _load_matrices(tile, narrow, lane), *wide)

    def pack(self, operand: Operand, values: list[Expr], analyzer: Any) -> list[Expr]:
        if operand.packed:
            return pack(values, ir.bits(operand.dtype))
        if operand.dtype in SUB_BYTE:
            return pack(values, 8, containers.SHIFTS.get(operand.dtype, 0))
        dtype = operand.register_dtype
        run, values = WORD // ir.itemsize(dtype), [_as_written(convert(dtype, x)) for x in values]
        if len(values) < run:
            return pack(values, ir.bits(dtype))
        return [lanes.packed(values[at : at + run], self.arch, analyzer) for at in range(0, len(values), run)]

    def multiply(
        self, row: MatrixInstruction, d: list[Place], a: list[Place], b: list[Place], *scales: Place
    ) -> Stmt:
        if row.needs == Feature.MMA_F8F6F4:
            return containers.multiply(row, d, [*a, *b, *scales])
        sums = [place.load() for place in d]
        shape = "m{}n{}k{}".format(*row.shape)
        types = ".".join(short_name(operand.register_dtype) for operand in (row.d, row.a, row.b))
        if row.a.layout is None:
            return _drained_wgmma(f"{shape}.{types}", row, d, a[0], b[0])
        saturate = ".satfinite" if row.modifier == SATURATING else ""
        text = f"mma.sync.aligned.{shape}.row.col{saturate}.{types}.{row.d.short_name}"
        return _ptx(text, *sums, *[place.load() for place in a + b], *sums)


def _as_written(value: Expr) -> Expr:
    """Without the float32 that legalization puts between two narrower types, and with padding outermost."""

    def rule(cast: Any) -> Expr:
        dtype, inner = ir.dtype_of(cast), bare(cast.value)
        if isinstance(inner, tirx.Select):
            return tirx.Select(
                inner.condition,
                *[_as_written(convert(dtype, x)) for x in (inner.true_value, inner.false_value)],
            )
        between = isinstance(inner, tirx.Cast) and ir.dtype_of(inner) == "float32"
        exact = between and (ir.bits(ir.dtype_of(inner.value)) <= 16 or dtype in FORMATS)
        return convert(dtype, bare(inner.value)) if exact and ir.bits(dtype) <= 16 else cast

    return ir.rewrite(value, tirx.Cast, rule)


def _load_matrices(tile: Place, runs: list[Run], lane: Expr) -> Stmt:
    """A run of all lanes together is a matrix of 8 rows by 16 bytes. Eight lanes point at its rows."""
    loads = []
    while runs:
        count = next(n for n in (4, 2, 1) if n <= len(runs))
        now, runs = runs[:count], runs[count:]
        matrix = lane // CORE_ROWS % count
        row, column = _pick([run.row for run in now], matrix), _pick([run.column for run in now], matrix)
        row, column, trans = (column, row, ".trans") if now[0].transposed else (row, column, "")
        source = tile.moved(row + lane % CORE_ROWS, column).address()
        sinks = [run.registers[0].load() for run in now]
        loads.append(_ptx(f"ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16", *sinks, source))
    return ir.seq(*loads)


def _pick(values: list[int], index: Expr) -> Expr:
    """`values[index]` for up to four values, as arithmetic that the simplifier can follow."""
    first, second, third, fourth = values * (4 // len(values))
    low, high = index % 2, index // 2
    return (
        first
        + (second - first) * low
        + (third - first) * high
        + (fourth - third - second + first) * low * high
    )


def _drained_wgmma(variant: str, row: MatrixInstruction, d: list[Place], a: Place, b: Place) -> Stmt:
    pins = [T.cuda.func_call("fp8_pin_sum", place.address(), source_code=_PIN) for place in d]
    flags = [T.bool(True), *wgmma.immediates(row, False, False)]  # add to the sums; both are K-major
    operands = *[place.load() for place in d], _descriptor(a), _descriptor(b), *flags
    return ir.seq(
        *pins,
        _ptx("wgmma.fence.sync.aligned"),
        _ptx(f"wgmma.mma_async.sync.aligned.{variant}", *operands),
        _ptx("wgmma.commit_group.sync.aligned"),
        _ptx("wgmma.wait_group.sync.aligned", 0),
        *pins,
    )


def _descriptor(tile: Place) -> Expr:
    fields = tirx.const(layout_of(tile.buffer).wgmma_descriptor(tile.buffer.shape), "uint64")
    address = T.cuda.cvta_generic_to_shared(tile.address()) & tirx.const(_ADDRESS_MASK, "uint32")
    start = address // tirx.const(_UNIT, "uint32")
    return fields | start.astype("uint64")
