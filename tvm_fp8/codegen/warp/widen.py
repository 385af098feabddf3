"""Widens two of the four FP8 values in a word to a pair of 16-bit floats. Exact for every code."""

from tvm import tirx
from tvm.script import tirx as T

from ...hardware.formats import E4M3
from ...hardware.targets import Architecture, Feature
from ...ir import Expr
from ...tensor_intrin.instruction import Operand

_TO_HIGH_BYTES = (0x1404, 0x3424)  # __byte_perm's selectors: each byte of a half to the top of 16 bits

_E4M3_BY_CVT = """
  unsigned wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"((unsigned short)x));
  return wide;
"""
# One bit further down, the code reads as a float16 that is 2^8 too small, subnormals included.
# Only NaN's code carries when one is added, and that carry completes float16's exponent of all ones.
_E4M3_BY_SHIFT = """
  unsigned size = x & 0x7f007f00u, nan = (size + 0x01000100u) & 0x80008000u;
  unsigned small = (x & 0x80008000u) | (size | nan) >> 1, wide;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(wide) : "r"(small), "r"(0x5c005c00u));
  return wide;
"""
# What came from FP8 has so few bits that cutting float32 short is exact.
_F16_TO_BF16 = """
  unsigned wide;
  asm("{ .reg .f16 a, b; .reg .b32 c, d; mov.b32 {a, b}, %1; cvt.f32.f16 c, a; cvt.f32.f16 d, b;"
      "prmt.b32 %0, c, d, 0x7632; }" : "=r"(wide) : "r"(x));
  return wide;
"""


def widen(word: Expr, half: int, operand: Operand, arch: Architecture) -> Expr:
    zero, selector = tirx.const(0, "uint32"), tirx.const(_TO_HIGH_BYTES[half], "uint32")
    pair = tirx.call_pure_extern("uint32", "__byte_perm", word, zero, selector)  # e5m2 is float16 cut short
    if operand.dtype == E4M3.dtype and arch.has(Feature.CVT_FP8):
        pair = _helper("fp8_widen_e4m3", _E4M3_BY_CVT, word >> tirx.const(16 * half, "uint32"))
    elif operand.dtype == E4M3.dtype:
        pair = _helper("fp8_widen_e4m3_high", _E4M3_BY_SHIFT, pair)
    return _helper("fp8_widen_to_bf16", _F16_TO_BF16, pair) if operand.widened_to == "bfloat16" else pair


def _helper(name: str, body: str, word: Expr) -> Expr:
    source = f"__forceinline__ __device__ unsigned {name}(unsigned x) {{{body}}}\n"
    return T.cuda.func_call(name, word, source_code=source, return_type="uint32")
