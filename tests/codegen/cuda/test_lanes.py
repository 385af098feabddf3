"""Packed arithmetic gives the bits that ml_dtypes gives a value at a time."""

import operator

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import tirx

from tests.support import packed_ptx
from tests.support.simt import Compiler, Group
from tvm_fp8.codegen.cuda.lanes import packed
from tvm_fp8.hardware.targets import ARCHITECTURES
from tvm_fp8.ir import Call, bits, dtype_of, find
from tvm_fp8.legalize.values import from_bits

BF16, F16, E4M3, E2M1 = "bfloat16", "float16", "float8_e4m3fn", "float4_e2m1fn"
WORD, OTHER, QUAD = tirx.Var("word", "uint32"), tirx.Var("other", "uint32"), tirx.Var("quad", "int32")
RANDOM = np.random.default_rng(0)
VALUES = {
    WORD: np.arange(2**16, dtype="uint32") | RANDOM.permutation(2**16).astype("uint32") << 16,
    OTHER: RANDOM.integers(0, 2**32, 2**16, "uint32"),
    QUAD: RANDOM.integers(0, 4, 2**16, "int32"),
}


def stand_ins(call, compiler):
    operands = [*map(compiler.expression, call.args[1:-1])]
    return lambda group: packed_ptx.evaluate(call.args[0].value, [x(group) for x in operands])


def evaluated(expr):
    compiler = Compiler(stand_ins)
    group = Group(
        2**16, {compiler.slot(var): x[:, None] for var, x in VALUES.items()}, {}, np.ones(2**16, bool)
    )
    with np.errstate(all="ignore"):
        return np.broadcast_to(compiler.expression(expr)(group), (2**16, 1))


def check(lane, arch="sm_90a"):
    """Gives the names of the instructions that it took."""
    dtype, analyzer = dtype_of(lane(0)), tvm.sym.Analyzer()
    analyzer.bind(QUAD, tvm.ir.Range(0, 4))
    lanes = [*map(lane, range(32 // bits(dtype)))]
    word = packed(lanes, ARCHITECTURES[arch], analyzer)
    got, expected = np.ascontiguousarray(evaluated(word)).view(dtype), np.hstack([*map(evaluated, lanes)])
    same = got.view(f"uint{bits(dtype)}") == expected.view(f"uint{bits(dtype)}")
    assert (same | (np.isnan(got.astype("float32")) & np.isnan(expected.astype("float32")))).all()
    return [x.args[0].value.split("_")[2] for x in find(word, Call, lambda x: "func_call" in x.op.name)]


def field(shift, width, word=WORD):
    return word >> (shift.astype("uint32") if hasattr(shift, "astype") else shift) & (1 << width) - 1


def narrow(dtype, shift, word=WORD):
    return from_bits(dtype, field(shift, bits(dtype), word).astype("uint8"))


def scale(dtype):
    return narrow(dtype, 8, OTHER)


def looked_up(index, more, low=OTHER):
    table = (OTHER * 77).astype("uint64") << 32 | low.astype("uint64")
    return from_bits("int8", (table >> (index << 3).astype("uint64")).astype("uint8") | more.astype("uint8"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("wide", [BF16, F16])
@pytest.mark.parametrize(
    "dtype", [E2M1, "float6_e2m3fn", "float6_e3m2fn", E4M3, "float8_e5m2", "float8_e4m3fnuz"]
)
def test_every_code_widens(dtype, wide, arch):
    check(lambda at: narrow(dtype, 8 * at + 3).astype(wide), arch)


DECODES = {
    "int4": (lambda at: (field(16 * at + 4, 4) ^ 8).astype(BF16) - tirx.const(8, BF16), ["lop3", "fma"]),
    "fp4": (lambda at: narrow(E2M1, 16 * at).astype(BF16), ["fma"]),
    "fp4_by_thread": (lambda at: narrow(E2M1, 8 * QUAD + 4 - 4 * at).astype(F16), ["fma"]),
    "mxfp4": (
        lambda at: narrow(E2M1, 16 * at).astype(BF16) * scale("float8_e8m0fnu").astype(BF16),
        ["fma", "max", "max", "fma", "mov", "fma"],
    ),
    "nvfp4": (
        lambda at: narrow(E2M1, 16 * at).astype(BF16) * (scale(E4M3).astype(BF16) * tirx.const(2**-7, BF16)),
        None,
    ),
    "a_scale_that_cannot_take_the_factor": (
        lambda at: narrow(E2M1, 16 * at).astype(BF16) * (scale(E4M3).astype(BF16) * tirx.const(4, BF16)),
        None,
    ),
    "every_e8m0": (lambda at: narrow("float8_e8m0fnu", 16 * at).astype(BF16), None),
    "sums_within_a_byte": (
        lambda at: from_bits(E4M3, ((field(8 * at, 4) ^ 5) + field(8 * at + 3, 1) * 0x81).astype("uint8")),
        [],
    ),
    "sums_that_would_carry": (
        lambda at: from_bits(E4M3, (field(8 * at, 8) + field(8 * at, 4, OTHER) * 9).astype("uint8")),
        [],
    ),
    "nvfp4_through_float32": (
        lambda at: (narrow(E2M1, 4 * at).astype("float32") * scale(E4M3).astype("float32")).astype(F16),
        ["fma", "cvt", "mov", "fma"],
    ),
    "e8m0_is_beyond_float16": (
        lambda at: (narrow(E2M1, at).astype("float32") * scale("float8_e8m0fnu").astype("float32")).astype(
            F16
        ),
        ["cvt"],
    ),
    "a_table_of_eight": (lambda at: looked_up(field(16 + 4 * at, 3), field(8 * at, 1) << 7), ["and", "prmt"]),
    "a_table_by_scattered_indices": (lambda at: looked_up(field(5 * at, 3), field(at, 2)), ["prmt"]),
    "a_table_of_each_value": (lambda at: looked_up(field(4 * at, 3), field(at, 2), OTHER >> at), []),
    "zero_point": (lambda at: field(16 * at, 4).astype(F16) - field(0, 4, OTHER).astype(F16), None),
    "int8": (lambda at: field(8 * at, 8).astype("int8").astype(F16), ["cvt"]),
    "uint8": (lambda at: field(8 * at, 8).astype("uint8").astype(F16), ["lop3", "fma"]),
    "uint8_is_beyond_the_trick": (lambda at: field(8 * at, 8).astype(BF16), ["cvt"]),
    "signed_shift": (lambda at: (WORD.astype("int32") << 4 * at >> 28).astype(BF16), ["cvt"]),
    "int4_to_fp8": (lambda at: (field(8 * at, 4).astype(F16) - tirx.const(8, F16)).astype(E4M3), None),
    "fp4_to_fp8": (lambda at: narrow(E2M1, 4 * at).astype(E4M3), None),
    "float32_to_fp8": (
        lambda at: field(5 * at, 8).astype("float32").astype("float8_e5m2"),
        ["twice"],
    ),
    "padded": (
        lambda at: tirx.Select(QUAD * 2 + at < 5, field(at, 3).astype(F16), tirx.const(-2, F16)),
        None,
    ),
}


@pytest.mark.parametrize("name", DECODES)
def test_a_decode(name):
    lane, instructions = DECODES[name]
    took = check(lane)
    assert took == instructions or instructions is None


OPERATORS = {
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
STEPS = st.one_of(
    st.tuples(st.sampled_from(["<<", ">>", ">> quad"]), st.integers(0, 4)),
    st.tuples(st.sampled_from(["&", "|", "^"]), st.integers(0, 127)),
    st.tuples(st.sampled_from(["| other", "^ other"]), st.integers(0, 28)),
    st.tuples(
        st.just("cast"), st.sampled_from(["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
    ),
)


@settings(max_examples=60)
@given(st.lists(STEPS, max_size=6), st.sampled_from([1, 4, 8, 16]), st.sampled_from(["uint16", BF16, F16]))
def test_any_shifts_masks_and_casts(steps, distance, dtype):
    def lane(at):
        x = WORD >> distance * at
        for step, y in steps:
            own = dtype_of(x)
            if step.endswith("other"):
                y = field(y, 4, OTHER).astype(own)
            elif step != "cast":
                y = (QUAD + y).astype(own) if step.endswith("quad") else tirx.const(y, own)
            x = x.astype(y) if step == "cast" else OPERATORS[step.split()[0]](x, y)
        return (x if dtype == "uint16" else x.astype("int16")).astype(dtype)

    check(lane)
