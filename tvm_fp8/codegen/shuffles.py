"""Warp shuffles of any type, as shuffles of the 32-bit words that the hardware moves."""

from typing import Any

from tvm import tirx

from ..ir import Call, Expr, dtype_of, like, op_name, rewrite
from ..legalize.support import target_of
from ..legalize.values import (
    bits_of,
    concatenate,
    container,
    convert,
    element_of,
    format_of,
    from_bits,
    lanes_of,
    let,
    pick,
    reinterpret,
    to_bits,
    vector,
)

_SHUFFLES = {f"tirx.tvm_warp_shuffle{kind}" for kind in ("", "_up", "_down", "_xor")}
_WORD = 32


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.ShuffleWords")
def shuffle_words(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """CUDA has overloads for its own types. For AMD, TVM knows only words.

        = T.tvm_warp_shuffle(..., x[threadIdx_x], ...)
    ->
        = T.reinterpret("float8_e4m3fn", ...T.tvm_warp_shuffle(..., T.Cast("uint32", v), ...))
    """

    on_amd = target_of(func).kind.name == "rocm"

    def rule(call: Call) -> Expr:
        if on_amd and op_name(call) == "tirx.tvm_warp_shuffle_xor":
            call = _by_lane(call)
        if op_name(call) not in _SHUFFLES or dtype_of(call) in ("float32", "int32", "uint32"):
            return call
        if not format_of(call) and not on_amd:
            return call
        mask, value, *rest = call.args
        element, lanes = element_of(value), lanes_of(value)

        def moved(parts: Expr) -> Expr:
            words = (convert("uint32", pick(parts, [lane])) for lane in range(lanes_of(parts)))
            results = [Call(call.op, [mask, word, *rest], ret_ty="uint32") for word in words]
            return concatenate([convert(element_of(parts), word) for word in results])

        if element == "bool":
            return let(value, moved)
        words, spare = divmod(bits_of(container(element)) * lanes, _WORD)
        if spare or bits_of(element) < 8:
            return from_bits(element, let(to_bits(value), moved))
        return reinterpret(dtype_of(value), let(reinterpret(vector("uint32", words), value), moved))

    return func.with_body(rewrite(func.body, Call, rule))


def _by_lane(butterfly: Call) -> Call:
    """TVM has no butterfly shuffle for AMD. `mbcnt` counts the lanes below this one."""
    mask, value, flipped, width, warp_size = butterfly.args
    lane = tirx.const(0, "int32")
    for half in ("lo", "hi"):
        lane = tirx.call_llvm_pure_intrin("int32", f"llvm.amdgcn.mbcnt.{half}", -1, lane)
    source = (lane ^ like(lane, flipped)) & like(lane, width - 1)
    return Call("tirx.tvm_warp_shuffle", [mask, value, source, width, warp_size], ret_ty=butterfly.ty)
