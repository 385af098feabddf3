"""What legalize/ and the conversion passes work around. Each test fails once TVM is right."""

import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.script import tirx as T

from tests.support.narrow_floats import E3M2, E4M3, cast_to, codes, elementwise, with_lanes
from tvm_fp8.codegen import overrides
from tvm_fp8.codegen.cuda import nvrtc

simplify = tvm.sym.Analyzer().simplify


def run_stock(operation, x, dtype):
    out = tvm.runtime.empty(x.shape, dtype)
    tvm.compile(elementwise([operation], [x.dtype], len(x)), "llvm")(tvm.runtime.tensor(x), out)
    return out.numpy()


def test_zero_does_not_decode_to_zero():
    assert run_stock(cast_to("float32"), codes(E4M3), "float32")[0] != 0


def test_casts_of_constants_fold_without_rounding():
    assert simplify(tirx.Cast("float32", tirx.Cast(E4M3, tirx.const(17.0)))).value == 17


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_the_lowest_value_is_zero(dtype):
    assert tirx.min_value(dtype).value == 0


def test_floats_are_simplified_as_if_there_were_no_nan():
    x = tirx.Var("x", "float32")
    assert simplify(x - x).value == 0


def test_nan_equals_nothing_and_differs_from_nothing_on_llvm():
    assert not run_stock(lambda x: tirx.NE(x, tirx.const(1.0)), np.array([np.nan], "float32"), "bool")[0]


def test_bfloat16_is_not_rounded_between_casts_and_loses_a_nan():
    x = np.array([0x3F80_0001, 0x7FFF_FFFF], "uint32").view("float32")
    assert run_stock(lambda v: v.astype("bfloat16").astype("float32"), x, "float32")[0] != 1
    assert run_stock(cast_to("bfloat16"), x, "bfloat16")[1] == 0


def test_reinterpreting_fp6_as_a_byte_does_not_vectorize():
    func = elementwise([lambda x: tvm.ir.Call("tirx.reinterpret", [x], ret_ty="uint8")], [E3M2], 256)
    with pytest.raises(tvm.error.InternalError, match="lanes"):
        tvm.compile(with_lanes(func, 4, on_gpu=False), "llvm")


def test_a_nested_let_that_simplifies_to_a_constant_aborts_the_analyzer():
    inner, outer = tirx.Var("inner", "uint32"), tirx.Var("outer", "uint32")
    value = tirx.Let(inner, tirx.Cast("uint32", tirx.const(3, "uint8")), inner * inner)
    func = tirx.PrimFunc([], tirx.Evaluate(tirx.Let(outer, value, outer)))
    with pytest.raises(tvm.error.InternalError, match="conflicts with previous binding"):
        tirx.transform.LowerIntrin()(
            tvm.IRModule({"main": func.with_attr("target", tvm.target.Target("llvm"))})
        )


def test_the_analyzer_substitutes_every_variable():
    analyzer, x = tvm.sym.Analyzer(), tirx.Var("x", "uint32")
    for _ in range(5):
        x, previous = tirx.Var("x", "uint32"), x
        analyzer.bind(x, previous >> 1 ^ previous)
    assert str(analyzer.simplify(x)).count("x") == 2**5


def test_cuda_takes_the_address_of_a_literal():
    func = elementwise([lambda: tirx.reinterpret("uint32", tirx.const(1.5))], [], 64)
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
    with overrides.callback(
        "tvm_callback_cuda_compile", lambda code: nvrtc.compile_source("", "sm_90").cubin
    ):
        source = tvm.compile(with_lanes(func, 1, on_gpu=True), target).mod.imports[0].inspect_source("cuda")
    assert "(&(0x1.8p+0f" in source


def test_the_host_may_store_into_a_gpu_tensor():
    @T.prim_func(s_tir=True)
    def fill(A: T.Buffer((4,), "float32")):
        for i in range(4):
            A[i] = T.float32(0)

    assert not tvm.compile(fill, tvm.target.Target({"kind": "cuda", "arch": "sm_90"})).mod.imports
