"""The TensorIntrins of a synchronous instruction, as a group in TVM's convention."""

from ..errors import Error
from .registry import get_intrin
from .synchronous import SHARED_SCOPES, STORE_SCOPES, synchronous_instruction, variant


def get_intrin_group(
    instruction: str,
    *,
    out_dtype: str | None = None,
    load_scope: str = "shared",
    store_scope: str = "global",
) -> dict[str, str]:
    """Registers the intrinsics of an instruction such as "mma_m16n8k32_s8_u8", and returns their names.

    The keys are "init", "load_a", "load_b", "compute" and "store". wgmma reads its operands from shared
    memory, so it has no loads, and its "compute" waits for the result.
    A is [m, k] and B is [n, k]; fragments have the scope "local".
    """
    row = synchronous_instruction(instruction)
    if row.scales:
        raise Error(
            f"{row.name} takes block scales, and has no group: give an MX matmul to `schedule_matmul`"
        )
    if out_dtype not in (None, row.d.dtype):
        raise Error(f"{row.name} accumulates in {row.d.dtype}, not {out_dtype}: cast the sums afterwards")
    for what, scope, allowed in (("load", load_scope, SHARED_SCOPES), ("store", store_scope, STORE_SCOPES)):
        if scope not in allowed:
            raise Error(f"{what}_scope is {scope!r}: use one of {', '.join(allowed)}")
    if row.a.layout:
        work = {part: variant(part, load_scope) for part in ("load_a", "load_b")} | {"compute": ""}
    else:
        work = {"compute": variant("drained", load_scope)}
    variants = {"init": "fill", **work, "store": variant("store", store_scope)}
    return {key: get_intrin(f"{row.name}_{name}".rstrip("_")) for key, name in variants.items()}
