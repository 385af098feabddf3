"""Every operation assembles for every architecture, with the native instructions just where they exist."""

import itertools
import re

import pytest
import tvm
from tvm import tirx

import tvm_fp8
from tests.support.narrow_floats import (
    DTYPES,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    E8M0,
    LANES,
    call,
    cast_to,
    elementwise,
    with_lanes,
)
from tvm_fp8.codegen.rocm import toolchain
from tvm_fp8.legalize import forced

OCP = {E4M3: "e4m3x2", E5M2: "e5m2x2"}
BLACKWELL = {**OCP, E3M2: "e3m2x2", E2M3: "e2m3x2", E2M1: "e2m1x2"}
AMD_OCP = {E4M3: "fp8", E5M2: "bf8"}
NATIVE = {
    "sm_75": {},
    "sm_80": {},
    "sm_89": OCP,
    "sm_90a": OCP,
    "sm_100a": BLACKWELL,
    "sm_120a": BLACKWELL,
    "gfx90a": {},
    "gfx942": {E4M3_FNUZ: "fp8", E5M2_FNUZ: "bf8"},
    "gfx950": AMD_OCP,
    "gfx1201": AMD_OCP,
}
WIDE = ["float16", "bfloat16", "float32", "float64", "int32", "uint8"]
MATRIX = list(itertools.product(NATIVE, DTYPES, LANES))
# Each architecture, format and width at least once.
SAMPLE = list(
    zip(
        NATIVE, [E8M0, E2M3, E4M3, E5M2, E3M2, E2M1, E4M3_FNUZ, E5M2_FNUZ, E4M3, E5M2], LANES * 2, strict=True
    )
)


def conversions(text):
    """The conversions of narrow floats in PTX or AMDGCN, as (direction, format) pairs."""
    patterns = {
        "widen": r"cvt\.rn\.f16x2\.(e\dm\dx2)|v_cvt_(?:pk_)?f32_([fb][pf]8)",
        "narrow": r"cvt\.rn\.satfinite\.(e\dm\dx2)|v_cvt_pk_([fb][pf]8)_f32",
    }
    return {(way, "".join(match)) for way, pattern in patterns.items() for match in re.findall(pattern, text)}


def expected_conversions(arch, *dtypes):
    return {(way, NATIVE[arch][d]) for way in ("widen", "narrow") for d in dtypes if d in NATIVE[arch]}


def all_operations(dtype):
    other = E5M2 if dtype != E5M2 else E4M3

    def narrow_input(k):
        return lambda *inputs: inputs[k].astype(dtype)

    operations = [
        lambda a, b: (a + b) * a - b / a,
        lambda a, b: tirx.min(a, tirx.max(b, tirx.const(1.0, dtype))),
        lambda a, b: tirx.Select(a < b, call("fabs")(a), call("exp")(b)),
        lambda a, b: tirx.NE(a, b),
        lambda: tirx.const(2.0, dtype),
        lambda a: a.source[a.indices[0] * 7 % 1000] * a.source[0],  # a gather and a broadcast
        lambda a: tvm.ir.Call("tirx.reinterpret", [a * tirx.Cast(dtype, tirx.const(-1.0))], ret_ty="uint8"),
        *map(cast_to, [other, *WIDE]),
        *map(narrow_input, range(2, 2 + len(WIDE))),
    ]
    return elementwise(operations, [dtype, dtype, *WIDE], 1000), other


def check_assembles(arch, dtype, lanes):
    func, other = all_operations(dtype)
    found = conversions(tvm_fp8.assembly(with_lanes(func, lanes, on_gpu=True), arch))
    only_narrowed = {pair for pair in expected_conversions(arch, other) if pair[0] == "narrow"}
    assert found == expected_conversions(arch, dtype) | only_narrowed


@pytest.mark.parametrize(("arch", "dtype", "lanes"), SAMPLE)
def test_a_sample_of_the_matrix(arch, dtype, lanes):
    check_assembles(arch, dtype, lanes)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("arch", "dtype", "lanes"), MATRIX)
def test_the_whole_matrix(arch, dtype, lanes):
    check_assembles(arch, dtype, lanes)


def add(dtype, size=1 << 20):
    return elementwise([lambda a, b: a + b], [dtype, dtype], size)


@pytest.mark.parametrize("arch", NATIVE)
def test_native_instructions_are_where_the_hardware_has_them(arch):
    def square_in(dtype):
        return lambda x: (x.astype(dtype) * x.astype(dtype)).astype("float32")

    func = with_lanes(elementwise(map(square_in, DTYPES), ["float32"], 128), 2, on_gpu=True)
    assert conversions(tvm_fp8.assembly(func, arch)) == expected_conversions(arch, *DTYPES)


@pytest.mark.parametrize("arch", ["sm_90a", "gfx1201"])
def test_forced_legalization_uses_none(arch):
    assert conversions(tvm_fp8.assembly(add(E4M3), forced(arch))) == set()


def count(pattern, text):
    return len(re.findall(pattern, text))


@pytest.mark.parametrize(
    ("lanes", "access"), [(2, r"[bu]16"), (4, r"[bu]32"), (8, r"v2\.[bu]32"), (16, r"v4\.[bu]32")]
)
@pytest.mark.parametrize("dtype", OCP)
def test_an_add_is_one_access_a_buffer_and_half2_arithmetic(dtype, lanes, access):
    ptx = tvm_fp8.assembly(with_lanes(add(dtype), lanes, on_gpu=True), "sm_89")
    assert count(r"ld\.global", ptx) == count(rf"ld\.global\.nc\.{access}", ptx) == 2
    assert count(r"st\.global", ptx) == count(rf"st\.global\.{access}", ptx) == 1
    assert count(r"add\.rn\.f16x2", ptx) == count(r"cvt\.rn\.satfinite", ptx) == lanes // 2
    assert ".f32" not in ptx


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize(("source", "target"), [(E4M3, "float16"), ("float16", E5M2)])
def test_halves_convert_in_pairs_with_no_float32(source, target, lanes):
    func = with_lanes(elementwise([cast_to(target)], [source], 1 << 12), lanes, on_gpu=True)
    ptx = tvm_fp8.assembly(func, "sm_90a")
    assert count(r"cvt\.rn\.(satfinite|f16x2)", ptx) == lanes // 2
    assert ".f32" not in ptx


@pytest.mark.parametrize("size", [1 << 20, 1_000_003, tirx.Var("n", "int32")], ids=str)
def test_an_unscheduled_function_moves_16_bytes_at_a_time(size):
    assert count(r"ld\.global\.nc\.v4", tvm_fp8.assembly(add(E4M3, size), "sm_90a")) == 2
    assert count(r"global_load_b128", tvm_fp8.assembly(add(E4M3, size), "gfx1201")) == 2


@pytest.mark.skipif(toolchain.find_linker() is None, reason="needs lld (Debian: lld-22)")
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_rocm_links_with_no_rocm_installed(arch):
    (kernels,) = tvm_fp8.compile(add(E4M3), arch).mod.imports
    assert arch in kernels.inspect_source("asm")


def test_without_a_linker_rocm_still_assembles_and_compile_says_what_to_install(monkeypatch):
    monkeypatch.setattr(toolchain, "find_linker", lambda: None)
    assert "v_cvt_pk_fp8_f32" in tvm_fp8.assembly(add(E4M3), "gfx950")
    with pytest.raises(tvm_fp8.Error, match="apt install lld-22"):
        tvm_fp8.compile(add(E4M3), "gfx950")
