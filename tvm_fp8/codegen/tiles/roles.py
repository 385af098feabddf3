"""Specialises warps: each role gets its own copy of the loops, holding only its own statements."""

from tvm import tirx

from ...ir import Stmt, find, seq, statements
from . import marks
from .kernel import COMPUTE, Kernel, in_role, role_of, with_body


def specialise_warps(kernel: Kernel) -> Kernel:
    """From here on, only barriers connect the roles.

    for k:                               load:; for k:; load_tile(a, k_full)
      load:; load_tile(a, k_full)   ->   compute:; for k:; mma(sum, a, b)
      mma(sum, a, b)
    """
    roles = dict.fromkeys([*map(role_of, find(kernel.body, tirx.AttrStmt)), COMPUTE])
    return kernel.changed(seq(*[in_role(role, *_share(kernel.body, role)) for role in roles]))


def _share(stmt: Stmt, role: str) -> list[Stmt]:
    kept = []
    for step in statements(stmt):
        if marks.has(step, marks.TILE) or marks.has(step, marks.STAGES):
            if inner := _share(step.body, role):
                kept.append(with_body(step, seq(*inner)))
        elif isinstance(step, tirx.Bind):
            kept.append(step)
        elif role_of(step) == role:
            kept.append(step.body if isinstance(step, tirx.AttrStmt) else step)
    return [] if all(isinstance(step, tirx.Bind) for step in kept) else kept
