"""The places where a lowering route handles narrow floats, in place of TVM's FP8 and BF16 passes."""

from typing import Any

from tvm import IRModule, tirx
from tvm.ir.transform import Pass, Sequential

from ..legalize.packing import pack_sub_byte
from ..legalize.passes import ComputeLegalize, function_pass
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
    return ComputeLegalize()


def bfloat16() -> Pass:
    """TVM's `BF16ComputeLegalize`, for the functions that `arithmetic` left alone.

        x_1[0] = x_1[0] * x_1[0]
    ->
        x_1[0] = T.reinterpret("bfloat16", ...T.reinterpret("float32", ...) * T.reinterpret("float32", ...))
    """

    def transform(func: tirx.PrimFunc) -> tirx.PrimFunc:
        return func if emulated_types(func) else _apply(tirx.transform.BF16ComputeLegalize(), func)

    return function_pass("BF16ComputeLegalize", transform)


def tails() -> Pass:
    """Gives ragged vectorized loops a scalar tail. Goes right before `VectorizeLoop`.

        for j in T.vectorized(4):
            if i * 4 + j < 10:
    ->
        if i * 4 + 3 < 10:
            for j in T.vectorized(4):
        else:
            for j_tail in range(4):
    """

    def transform(func: tirx.PrimFunc) -> tirx.PrimFunc:
        peeled = peel_tails(func) if formats_in(func) else func
        return func if peeled.body.same_as(func.body) else _apply(tirx.transform.ConvertSSA(), peeled)

    return function_pass("PeelTails", transform)


def packing() -> Pass:
    """Turns accesses to FP6 and FP4 into accesses to bytes. Goes right after `VectorizeLoop`.

        y_1 = T.decl_buffer((8,), "float4_e2m1fn", data=y.data)
        y_1[0:8] = x_1[...]
    ->
        y_2 = T.decl_buffer((4,), "uint8", data=y_1.data)
        y_2[0:4] = ...
    """
    return function_pass("PackSubByte", pack_sub_byte)


def storage() -> Pass:
    """Emits the conversions, native where the target has them, and erases the types. Goes last."""
    return Sequential([shuffle_words, _lower, tirx.transform.BF16StorageLegalize()])


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.LowerNarrowFloats")
def _lower(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """On a CPU, for example:

        y_1[...] = T.Cast("float8_e4m3fn", ...)
    ->
        y_1[...] = T.Cast("uint8", T.Select(...))
    """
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
