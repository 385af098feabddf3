"""Refuses a schedule that the later passes cannot lower, naming the loop and the rule."""

from typing import Any

from tvm import tirx

from ....ir import Call, Stmt, find, statements
from ....tensor_intrin.ops import MMA_ASYNC, MMA_SYNC
from .. import marks
from . import operands, registers
from .outline import Outline, refuse, require

__all__ = ["refuse", "require", "verify_tiles"]


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.VerifyTiles")
def verify_tiles(func: Any, _mod: Any, _context: Any) -> Any:
    """Changes nothing.

        for i in range(3):
    ->
        Error: cannot lower loop i: it is bound to no thread
    """
    require(
        not find(func.body, Call, MMA_SYNC.matches),
        (),
        "it mixes drained and asynchronous intrinsics; use one kind",
    )
    for stmt in statements(func.body):
        if find(stmt, Call, MMA_ASYNC.matches):
            outline = Outline(stmt, func.attrs["target"], marks.PORTABLE in func.attrs)
            operands.check(outline)
            registers.check(outline)
        else:
            _check_neighbour(stmt)
    return func


def _check_neighbour(stmt: Stmt) -> None:
    """The function's other kernels get barriers, but no place in dynamic shared memory."""
    shared = find(stmt, tirx.AllocBuffer, lambda x: x.buffer.scope() == "shared.dyn")
    require(
        not shared, (), 'only its wgmma or tcgen05 kernels may use "shared.dyn"; use "shared" in the others'
    )
    launches = find(stmt, tirx.AttrStmt, lambda x: x.attr_key == "thread_extent")
    if isinstance(stmt, tirx.For) and not launches:
        refuse((stmt,), "it is bound to no thread; bind it, or let tvm_fp8.compile schedule it")
