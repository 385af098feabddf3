"""The places where a lowering route handles narrow floats, in place of TVM's FP8 and BF16 passes."""

from tvm import IRModule, tirx
from tvm.ir.transform import Pass, Sequential

from ..legalize.compute import legalize_compute
from ..legalize.packing import pack_sub_byte
from ..legalize.passes import function_pass
from ..legalize.storage import legalize_storage
from ..legalize.support import emulated_types, native_formats, stored_types, target_of
from ..legalize.temporaries import spill_lets
from ..legalize.values import formats_in
from .conversions import convert_natively
from .cuda import conversions as cuda
from .cuda.native import with_native_types
from .cuda.parentheses import parenthesize
from .cuda.vectors import split_vectors
from .rocm import conversions as rocm
from .shuffles import shuffle_words
from .tails import peel_tails


def arithmetic() -> Pass:
    """Makes every rounding explicit. Goes before the first simplification."""
    return function_pass("ComputeLegalize", legalize_compute)


def bfloat16() -> Pass:
    """TVM's `BF16ComputeLegalize`, for the functions that `arithmetic` left alone."""

    def transform(func: tirx.PrimFunc) -> tirx.PrimFunc:
        return func if emulated_types(func) else _apply(tirx.transform.BF16ComputeLegalize(), func)

    return function_pass("BF16ComputeLegalize", transform)


def tails() -> Pass:
    """Gives ragged vectorized loops a scalar tail. Goes right before `VectorizeLoop`."""

    def transform(func: tirx.PrimFunc) -> tirx.PrimFunc:
        peeled = peel_tails(func) if formats_in(func) else func
        return func if peeled.body.same_as(func.body) else _apply(tirx.transform.ConvertSSA(), peeled)

    return function_pass("PeelTails", transform)


def packing() -> Pass:
    """Turns accesses to FP6 and FP4 into accesses to bytes. Goes right after `VectorizeLoop`."""
    return function_pass("PackSubByte", pack_sub_byte)


def storage() -> Pass:
    """Emits the conversions, native where the target has them, and erases the types. Goes last."""
    ours = function_pass("ShuffleWords", shuffle_words), function_pass("LowerNarrowFloats", _lower)
    return Sequential([*ours, tirx.transform.BF16StorageLegalize()])


def _lower(func: tirx.PrimFunc) -> tirx.PrimFunc:
    emulated, target = stored_types(func), target_of(func)
    if not emulated:
        return parenthesize(func) if target.kind.name == "cuda" else func
    func = pack_sub_byte(func)
    if target.kind.name == "cuda":
        func, native = cuda.divide_exactly(func), native_formats(target)
        if (typed := with_native_types(func, native)) is not None:
            return parenthesize(typed)
        func = convert_natively(cuda.use_halves(func, native), native, cuda)
        func = legalize_storage(split_vectors(func, emulated), emulated)
        return parenthesize(_apply(tirx.transform.ConvertSSA(), func))
    if target.kind.name == "rocm":
        func = convert_natively(func, native_formats(target), rocm)
    return spill_lets(legalize_storage(func, emulated))


def _apply(step: Pass, func: tirx.PrimFunc) -> tirx.PrimFunc:
    return step(IRModule({"main": func}))["main"]
