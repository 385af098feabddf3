"""Orders writes to shared memory against the tensor cores' reads, which TVM's ThreadSync cannot see."""

from tvm import tirx

from ... import ir
from ...ir import Stmt
from ...tensor_intrin.ops import MMA_SYNC
from ...tensor_intrin.synchronous import RING
from .kernel import Kernel, annotated, barrier, is_shared, map_children, refusal
from .nvidia import proxy_fence
from .verify import collectives, computed_operands, controls, nearest_loop, shared_operands


def place_barriers(kernel: Kernel) -> Stmt:
    """Puts barriers around each largest statement that writes shared memory and loads no operand.

        for k_0 in range(2):
            a_shared[...] = a[...]
            a_shared_local[...] = a_shared[...]
    ->
        for k_0 in range(2):
            T.tvm_storage_sync("shared")
            a_shared[...] = a[...]
            T.tvm_storage_sync("shared")
            a_shared_local[...] = a_shared[...]

    Writes to other buffers count too, since TVM may give them the room of an operand.
    """
    by_descriptor = any(MMA_SYNC.matches(x) and shared_operands(x) for x, _, _ in collectives(kernel.body))
    before = barrier()
    # wgmma reads through the asynchronous proxy: each writer must fence before the barrier.
    after = [proxy_fence(), barrier()] if by_descriptor else [barrier()]

    def visit(stmt: Stmt, above: tuple[Stmt, ...]) -> Stmt:
        if not _writes(stmt):
            return stmt
        if ir.uses(controls(above), *kernel.thread_vars):
            raise refusal(
                nearest_loop(stmt, above), "it needs a barrier, but not all threads of the block reach it"
            )
        if annotated(stmt, RING):  # it gets barriers of its own
            return stmt
        if not _reads(stmt):
            return ir.seq(before, stmt, *after)
        if not isinstance(stmt, tirx.SeqStmt):
            return map_children(stmt, lambda child: visit(child, (*above, stmt)))
        parts = [visit(part, above) for part in stmt.seq]
        return ir.seq(*_merge_neighbours(ir.statements(ir.seq(*parts)), before, after))

    return visit(kernel.body, ())


def _merge_neighbours(flat: list[Stmt], before: Stmt, after: list[Stmt]) -> list[Stmt]:
    """Two writers in a row share their barriers; ThreadSync orders one against the other."""
    merged: list[Stmt] = []
    for stmt in flat:
        if stmt.same_as(before) and merged and merged[-1].same_as(after[-1]):
            del merged[-len(after) :]
        else:
            merged.append(stmt)
    return merged


def _writes(stmt: Stmt) -> bool:
    return bool(ir.find(stmt, tirx.BufferStore, lambda store: is_shared(store.buffer)))


def _reads(stmt: Stmt) -> bool:
    return any(shared_operands(x) for x, _, _ in collectives(stmt)) or bool(computed_operands(stmt))
