"""The scheduled PrimFuncs that `FuseMatmuls` puts in a module."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from .. import tir
from ..ir import Expr, Var, cast, ceil_div
from ..ir.blocks import make_nest, plain_stages, root_block, top_nests, with_nests
from ..kernels import scaling
from ..kernels.gemm import BLOCK, SCALE_PITCH
from ..match.matmul import ACCUMULATE, EXPECTED_ROWS
from ..ops import quantize
from ..records import dispatch, lookup
from ..schedule import blockwise

SCHEDULED = "tirx.is_scheduled"
_OPAQUE = {"op_pattern": 8, SCHEDULED: True}  # FuseOps and dlight leave such a function alone

_SLACK = 1.1  # a module's kernels compile one after the other, so it takes fewer than `gemm` does
# The rows to plan for, where the schedule cannot say which it needs.
_GPU_ROWS = (16, 64, 256, 1024, 4096)
_CPU_ROWS = (16, 512)

Epilogue = Callable[[relax.BlockBuilder, Expr, Sequence[Var]], Expr]  # from the product and the other inputs
Work = Callable[[relax.BlockBuilder, Sequence[Var]], Expr]  # emits Relax ops on these inputs
Kind = tuple[bool, bool, str]  # whether an input varies down a matrix, whether across it, and its dtype


def pitched_shape(rows: Expr, columns: int) -> list[Expr]:
    """How the 1x128 scales of a matrix are stored."""
    return [ceil_div(columns, BLOCK), ceil_div(rows, SCALE_PITCH) * SCALE_PITCH]


def quantizer(columns: int, wide: str, narrow: str, by_rows: bool, target: Target) -> tirx.PrimFunc:
    """`main(x, scales, q)`, where x and q are (1, rows, columns), and the scales are as a GEMM takes them."""
    spec = scaling.ScalingSpec(columns, (1, columns if by_rows else BLOCK), wide, narrow)
    _, spec, config = quantize.kernel(scaling.quantize_func, spec, target.kind.name != "llvm").arguments  # type: ignore[assignment]
    func = scaling.quantize_func(spec)
    x, strided, q = func.params
    rows = x.shape[1]
    shape = [rows] if by_rows else pitched_shape(rows, columns)
    scales = tirx.decl_buffer([cast("int64", extent) for extent in shape], "float32", "scales")

    def nest(stage: Any) -> Any:
        """Relax's tensors have no strides."""
        if not stage.output.same_as(strided):
            return stage.nest
        source = stage.store.value.source
        return make_nest(
            stage.block.name_hint,
            strided.shape,
            (),
            lambda b, i, j: tirx.BufferStore(scales, source[b, i, j], [i] if by_rows else [j, i]),
        )

    body = with_nests(func, [*map(nest, plain_stages(func))], root_block(func).alloc_buffers).body
    func = tirx.PrimFunc([x, scales, q], body, attrs=func.attrs)
    func = blockwise.schedule_gpu(func, config) if config else blockwise.schedule_cpu(func, vectorize=True)  # type: ignore[arg-type]
    return _private(func)


def extents(down: bool, across: bool, rows: Expr, columns: Expr) -> list[Expr]:
    """The shape in which a kernel takes an input that is broadcast to a matrix."""
    if down:
        return [rows, columns if across else 1]
    return [columns] if across else []


def with_epilogue(gemm: tirx.PrimFunc, inputs: Sequence[Kind], epilogue: Epilogue) -> tirx.PrimFunc:
    """`gemm`, then Relax ops on its result and on further inputs."""
    *operands, result = (relax.TensorType(list(x.shape), str(x.dtype)) for x in gemm.params)

    def work(builder: relax.BlockBuilder, given: Sequence[Var]) -> Expr:
        head = builder.add_func(_private(_copy(gemm)), "gemm")
        product = builder.emit(relax.call_tir(head, given[: len(operands)], result))
        return epilogue(builder, product, given[len(operands) :])

    func = _fused(work, [*operands, *_types(inputs, *result.shape.values)])
    return func.with_attr(ACCUMULATE, gemm.attrs[ACCUMULATE])


def quantizer_after(
    prologue: Work, inputs: Sequence[Kind], columns: int, wide: str, narrow: str, by_rows: bool
) -> tirx.PrimFunc:
    """`main(*inputs, scales, q)`: Relax ops that give a matrix, then its quantization. It has no schedule."""
    func = _fused(prologue, _types(inputs, Var("rows", "int64"), columns))
    *parameters, x = func.params
    rows, width = x.shape[0], columns if by_rows else min(columns, BLOCK)
    blocks = [rows] if by_rows else [rows, cast("int64", ceil_div(columns, BLOCK))]
    shape = [rows] if by_rows else pitched_shape(rows, columns)
    scales = tirx.decl_buffer([cast("int64", extent) for extent in shape], "float32", "scales")
    q = tirx.decl_buffer(x.shape, narrow, "q")

    def element(i: Expr, *at: Expr) -> Expr:
        j = at[0] if by_rows else at[0] * BLOCK + at[1]
        return tirx.if_then_else(j < columns, x[i, j], tirx.const(0, wide)) if columns % width else x[i, j]

    def code(i: Expr, j: Expr) -> Any:
        own = scale[i] if by_rows else scale[i, j // BLOCK]
        return tirx.BufferStore(q, stages.quotient(x[i, j], own, by_reciprocal=False), [i, j])

    stages = scaling.Quantizer(scaling.ScalingSpec(columns, (1, width), wide, narrow), tuple(blocks))
    scale = stages.scale(element)
    nests = [
        *top_nests(func),
        *stages.nests,
        make_nest("scales", blocks, (), lambda *at: tirx.BufferStore(scales, scale[at], at[::-1])),
        make_nest("q", x.shape, (), code),
    ]
    body = with_nests(func, nests, [*root_block(func).alloc_buffers, x, *stages.allocated]).body
    return tirx.PrimFunc([*parameters, scales, q], body, attrs=func.attrs)


def scheduled(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    return _private(*tir.scheduled(func, target).functions.values())


def _types(inputs: Sequence[Kind], rows: Expr, columns: Expr) -> list[relax.TensorType]:
    return [relax.TensorType(extents(down, across, rows, columns), dtype) for down, across, dtype in inputs]


def _fused(work: Work, types: Sequence[relax.TensorType]) -> tirx.PrimFunc:
    """One function of these inputs and the result."""
    builder = relax.BlockBuilder()
    inner, outer = ([Var(f"x{at}", ty) for at, ty in enumerate(types)] for _ in range(2))
    with builder.function("fused", inner, {"Primitive": True}, private=True):
        with builder.dataflow():
            value = builder.emit_output(work(builder, inner))
        fused = builder.emit_func_output(value)
    with builder.function("main", outer):
        with builder.dataflow():
            value = builder.emit_output(fused(*outer))
        builder.emit_func_output(value)
    t = relax.transform
    return t.FuseTIR()(t.CanonicalizeBindings()(t.LegalizeOps()(builder.get())))["fused"]


def by_rows(
    func: tirx.PrimFunc, row_counts: Sequence[int] | None, target: Target, sources: lookup.Sources
) -> tuple[list[tuple[int, int]], list[tirx.PrimFunc]]:
    """([(the most rows, the number of their kernel)], the distinct kernels)"""
    table = None if row_counts else dispatch.table(func, target, sources, _SLACK)
    counts = row_counts or (_CPU_ROWS if target.kind.name == "llvm" else _GPU_ROWS)
    table = table or [(rows, rows) for rows in sorted(counts)]
    kernels: dict[tuple[Any, ...], tirx.PrimFunc] = {}
    numbers = {}
    for rows in dict.fromkeys(planned for _, planned in table):
        mod, choices = tir.scheduled_with_choices(func.with_attr(EXPECTED_ROWS, rows), target, sources)
        configs = tuple(choice.config for choice in choices)
        kernels.setdefault(configs, *mod.functions.values())
        numbers[rows] = list(kernels).index(configs)
    return [(most, numbers[rows]) for most, rows in table], [*map(_copy, kernels.values())]


def dispatcher(kernels: Sequence[tuple[int, str]], arguments: int) -> tirx.PrimFunc:
    """`main(rows, *tensors)`: calls the first named kernel that was planned for as many rows, or the last."""
    rows = Var("rows", "int64")
    tensors = [Var(f"x{at}", "handle") for at in range(arguments)]
    body = None
    for most, name in reversed(kernels):
        call = tirx.Evaluate(tirx.call_cpacked(name, *tensors))
        body = call if body is None else tirx.IfThenElse(rows <= most, call, body)
    func = tirx.PrimFunc([rows, *tensors], tirx.IfThenElse(rows > 0, body, None))
    return func.with_attr({"tirx.is_host_func": True, **_OPAQUE})


def add_public(builder: relax.BlockBuilder, kernel: tirx.PrimFunc, hint: str) -> str:
    """Gives the name by which a dispatcher calls it."""
    name = builder.add_func(kernel := _private(kernel), hint)
    builder.update_func(name, kernel.with_attr("global_symbol", name.name_hint))
    return str(name.name_hint)


def _copy(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """With variables of its own. TVM bug: `renew_defs` leaves the old ones in the buffers' layouts."""
    return tvm.ir.load_json(tvm.ir.save_json(func))


def _private(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.without_attr("global_symbol").with_attr(_OPAQUE)
