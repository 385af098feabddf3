"""The legalizations as TVM passes. They leave alone a function that has no narrow floats."""

from collections.abc import Callable

from tvm import tirx
from tvm.ir.transform import Pass

from .compute import legalize_compute
from .packing import pack_sub_byte
from .storage import legalize_storage
from .support import stored_types
from .temporaries import spill_lets


def ComputeLegalize() -> Pass:
    """Does arithmetic on narrow floats in float32, and rounds after each operation.

    Run it before anything simplifies the function.

        y[...] = x[...] * x[...]
    ->
        y[...] = T.Cast("float8_e4m3fn", ...T.Cast("float32", x[...]) * ...T.Cast("float32", x[...])...)
    """
    return function_pass("ComputeLegalize", legalize_compute)


def StorageLegalize() -> Pass:
    """Replaces narrow floats by unsigned integers, and their casts by integer arithmetic.

    Run it after `ComputeLegalize`, `FlattenBuffer` and `VectorizeLoop`.

        y[...] = T.Cast("float8_e4m3fn", ...)
    ->
        y_1 = y.view("uint8")
        y_1[...] = T.Cast("uint8", T.Select(...))
    """

    def transform(func: tirx.PrimFunc) -> tirx.PrimFunc:
        emulated = stored_types(func)
        return spill_lets(legalize_storage(pack_sub_byte(func), emulated)) if emulated else func

    return function_pass("StorageLegalize", transform)


def function_pass(name: str, transform: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> Pass:
    return tirx.transform.prim_func_pass(lambda func, _mod, _context: transform(func), 0, f"fp8.{name}")
