"""The three places where a lowering route handles narrow floats, in place of TVM's FP8 and BF16 passes."""

from tvm import IRModule, tirx
from tvm.ir.transform import Pass, Sequential

from ..legalize.compute import legalize_compute
from ..legalize.passes import function_pass
from ..legalize.storage import legalize_storage
from ..legalize.values import formats_in


def arithmetic() -> Pass:
    """Makes every rounding explicit. Goes before the first simplification."""
    return function_pass("ComputeLegalize", legalize_compute)


def bfloat16() -> Pass:
    """TVM's `BF16ComputeLegalize`, for the functions that `arithmetic` left alone."""

    def transform(func: tirx.PrimFunc) -> tirx.PrimFunc:
        if formats_in(func):
            return func
        return tirx.transform.BF16ComputeLegalize()(IRModule({"main": func}))["main"]

    return function_pass("BF16ComputeLegalize", transform)


def packing() -> Pass:
    """Turns accesses to FP6 and FP4 into accesses to bytes. Goes right after `VectorizeLoop`."""
    return function_pass("PackSubByte", lambda func: func)


def storage() -> Pass:
    """Emits the conversions and erases the types. Goes last, after `MakePackedAPI`."""
    return Sequential(
        [function_pass("LowerNarrowFloats", legalize_storage), tirx.transform.BF16StorageLegalize()]
    )
