"""Refuses what the other passes could not lower rightly, naming the loop and the rule."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import tirx

from ... import ir
from ...hardware.targets import ARCHITECTURES, Architecture
from ...ir import Buffer, Stmt
from ...tensor_intrin.instruction import MatrixInstruction
from ...tensor_intrin.ops import MMA_SYNC
from ...tensor_intrin.synchronous import BLOCK_COPY, LANES
from .kernel import (
    THREAD_TAGS,
    Kernel,
    Mma,
    Nest,
    Place,
    annotated,
    children,
    instruction_of,
    is_collective,
    is_shared,
    launches,
    refusal,
)

CORE_ROWS = 8  # ldmatrix and wgmma read shared memory eight rows at a time


def leaves(stmt: Stmt, above: tuple[Stmt, ...] = ()) -> Iterator[tuple[Stmt, tuple[Stmt, ...]]]:
    """Each simple statement and each annotated nest, with the statements around it."""
    if annotated(stmt, LANES) or annotated(stmt, BLOCK_COPY) or not children(stmt):
        yield stmt, above
    else:
        for child in children(stmt):
            yield from leaves(child, (*above, stmt))


def nearest_loop(stmt: Stmt, above: tuple[Stmt, ...]) -> Any:
    return next((x for x in (stmt, *above[::-1]) if isinstance(x, tirx.For)), None)


def collectives(body: Stmt) -> Iterator[tuple[Stmt, MatrixInstruction, Any]]:
    """Each collective statement, its instruction, and the loop to blame."""
    for stmt, above in leaves(body):
        if is_collective(stmt):
            yield stmt, instruction_of(stmt), nearest_loop(stmt, above)


def lanes_of(row: MatrixInstruction) -> int:
    assert row.d.layout
    return row.d.layout.threads


def check_architecture(func: tirx.PrimFunc, arch: Architecture) -> None:
    """LLVM aborts the process on an intrinsic that its target lacks, so this comes before all else."""
    wave = int(func.attrs["target"].attrs.get("thread_warp_size", arch.warp_size))
    features = " ".join(map(str, func.attrs["target"].attrs.get("mattr", ())))
    for _, row, where in collectives(func.body):
        if not arch.has(row.needs):
            able = ", ".join(other.name for other in ARCHITECTURES.values() if other.has(row.needs))
            raise refusal(where, f"{arch.name} has no {row.name}: compile for {able}")
        if wave != arch.warp_size or f"+wavefrontsize{96 - arch.warp_size}" in features:
            raise refusal(
                where,
                f"{row.name} needs a wave size of {arch.warp_size}, which this target does not have: "
                f'use tvm_fp8.target("{arch.name}")',
            )


def launch_lanes(body: Stmt) -> Stmt:
    """As with TVM's own intrinsics, threadIdx.x is the lane; it is added if no loop is bound to it.

        with T.launch_thread("blockIdx.y", 1) as blockIdx_y:
    ->
        with T.launch_thread("threadIdx.x", 32) as lane:
            blockIdx_y = T.launch_thread("blockIdx.y", 1)
    """
    found = launches(body)
    _, first, where = next(collectives(body))
    if "threadIdx.x" not in found:
        lane, count = tirx.Var("lane", ir.dtype_of(body.node.var)), lanes_of(first)
        span = tvm.ir.Range(ir.like(lane, 0), ir.like(lane, count))
        axis = tirx.IterVar(span, lane, tirx.IterVar.ThreadIndex, "threadIdx.x")
        body = tirx.AttrStmt(axis, "thread_extent", ir.like(lane, count), body)
    if any(ir.static(found[tag][1]) is None for tag in THREAD_TAGS if tag in found):
        raise refusal(where, "the number of threads must be a constant")
    return body


def verify(kernel: Kernel) -> Stmt:
    """Changes nothing."""
    allocated = [x.buffer for x in ir.find(kernel.body, tirx.AllocBuffer)]
    for stmt, above in leaves(kernel.body):
        where = nearest_loop(stmt, above)
        shared = isinstance(stmt, tirx.AllocBuffer) and is_shared(stmt.buffer)
        if shared and stmt.buffer.scope() not in ("shared", kernel.vendor.shared_scope):
            raise refusal(where, f'{stmt.buffer.name} must have the scope "shared" on {kernel.arch.name}')
        if any(isinstance(x, tirx.AttrStmt) and x.attr_key.startswith("async_") for x in above):
            raise refusal(where, "TVM's asynchronous stages cannot feed these intrinsics: use fp8.ring")
        if is_collective(stmt):
            _check_threads(kernel, stmt, above, where)
            for place in shared_operands(stmt):
                _check_shared(kernel, stmt, place, allocated, where)
        elif isinstance(stmt, tirx.BufferStore):
            _check_not_repeated(kernel, stmt, above, where)
    return kernel.body


def shared_operands(stmt: Stmt) -> list[Place]:
    """The corners of the tiles in shared memory that a collective statement takes as MMA operands."""
    if MMA_SYNC.matches(stmt):
        mma = Mma.of(stmt)
        return [] if mma.row.a.layout else [mma.a, mma.b]
    nest = Nest.of(stmt)
    if not loads_operand(instruction_of(stmt), nest):
        return []
    corner = ir.substitute(nest.store.value, {nest.outer.loop_var: 0, nest.inner.loop_var: 0})
    return [Place.of(corner)]


def loads_operand(row: MatrixInstruction, nest: Nest) -> bool:
    value = nest.store.value
    return (
        isinstance(value, ir.Load)
        and is_shared(value.source)
        and str(value.source.dtype) in (row.a.dtype, row.b.dtype)
        and nest.store.buffer.scope() == "local"
    )


def computed_operands(body: Stmt) -> list[Stmt]:
    """The nests that fill an MMA's operands or scales with more than a copy of shared memory."""
    found = list(collectives(body))
    inputs = {x.buffer for stmt, _, _ in found if MMA_SYNC.matches(stmt) for x, _ in Mma.of(stmt).inputs}
    nests = [(Nest.of(stmt), row) for stmt, row, _ in found if annotated(stmt, LANES)]
    return [x.outer for x, row in nests if x.store.buffer in inputs and not loads_operand(row, x)]


def _check_threads(kernel: Kernel, stmt: Stmt, above: tuple[Stmt, ...], where: Any) -> None:
    row, extent = instruction_of(stmt), int(kernel.launches["threadIdx.x"][1])
    if extent != lanes_of(row):
        raise refusal(
            where,
            f"{row.name} takes {lanes_of(row)} threads, but threadIdx.x has {extent}: "
            f"bind {lanes_of(row)} to it, and further warps to threadIdx.y",
        )
    if kernel.threads > (most := kernel.vendor.most_threads):
        raise refusal(where, f"a block has {kernel.threads} threads, and the most is {most}")
    if ir.uses([stmt, *controls(above)], kernel.lane):
        raise refusal(where, f"all lanes run {row.name} together, so it must not depend on threadIdx.x")


def controls(above: tuple[Stmt, ...]) -> list[Any]:
    """The expressions that decide whether, and how often, a statement under these runs."""
    conditions = [x.condition for x in above if isinstance(x, tirx.IfThenElse | tirx.While)]
    return conditions + [e for x in above if isinstance(x, tirx.For) for e in (x.min, x.extent)]


def _check_shared(kernel: Kernel, stmt: Stmt, place: Place, allocated: list[Buffer], where: Any) -> None:
    buffer, row = place.buffer, instruction_of(stmt)
    if not is_shared(buffer) or not any(buffer.same_as(other) for other in allocated):
        raise refusal(where, f"{row.name} reads {buffer.name}, which is not this kernel's shared memory")
    if len(buffer.shape) < 2 or any(ir.static(extent) is None for extent in buffer.shape):
        raise refusal(
            where, f"{buffer.name} must have constant rows and columns: compute it at an inner loop"
        )
    if len(buffer.strides):
        raise refusal(where, f"{buffer.name} is padded, but its layout is derived: remove storage_align")
    transposed = annotated(stmt, LANES) and Nest.of(stmt).transposes
    tests = (
        (place.indices[-2], CORE_ROWS, "a tile's first row"),
        (place.indices[-1], CORE_ROWS if transposed else row.shape.k, "a tile's first column"),
    )
    for value, divisor, what in tests:
        if not kernel.divisible(value, divisor):
            raise refusal(where, f"the layout of {buffer.name} needs {what} to be a multiple of {divisor}")


def _check_not_repeated(kernel: Kernel, store: Any, above: tuple[Stmt, ...], where: Any) -> None:
    """Every lane runs a loop that is bound to no thread. That is harmless unless the loop accumulates."""
    updates = ir.find(store.value, ir.Load, lambda load: load.source.same_as(store.buffer))
    own = store.buffer.scope() == "local" or ir.uses([*store.indices, *controls(above)], kernel.lane)
    if updates and not own:
        raise refusal(where, f"every lane would update {store.buffer.name}: bind a loop to threadIdx.x")
