"""Relax modules, against NumPy in float64."""

import re

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.s_tir import dlight

import tvm_fp8
from tests.support.relax_modules import entries, launches
from tvm_fp8.codegen import build

R, E4M3 = relax.op, "float8_e4m3fn"
N, K = 128, 256

on_each_target = pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
rng = np.random.default_rng(0)


def module(body, rows=(16, 4096), **inputs):
    """`main(**inputs)`, where an input is (shape, dtype), and "m" in a shape is symbolic."""
    m, builder = tvm.ir.Var("m", "int64"), relax.BlockBuilder()
    parameters = [
        relax.Var(name, relax.TensorType([m if x == "m" else x for x in shape], dtype))
        for name, (shape, dtype) in inputs.items()
    ]
    with builder.function("main", parameters, {"fp8.expected_rows": list(rows)}):
        with builder.dataflow():
            result = builder.emit_output(body(*parameters))
        builder.emit_func_output(result)
    return builder.get()


def runner(executable, target):
    device = tvm.cpu() if target == "llvm" else tvm.cuda()
    main = relax.VirtualMachine(executable, device)["main"]
    return lambda *arrays: main(*(tvm.runtime.tensor(x, device) for x in arrays)).numpy().astype("float64")


def integers(*shape, dtype=E4M3):
    return rng.integers(-3, 4, shape).astype(dtype)


def const(x):
    return relax.const(tvm.runtime.tensor(np.array(x, order="C")))


def rounded(x, block):
    """What quantizing to e4m3 leaves of a matrix."""
    (m, k), (height, width) = x.shape, block
    blocks = x.astype("float32").reshape(m // height, height, k // width, width)
    scale = np.abs(blocks).max((1, 3), keepdims=True, initial=0) / np.float32(448)
    return (
        np.clip(blocks / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype("float64") * scale
    ).reshape(m, k)


def silu(x):
    return x / (1 + np.exp(-x))


def assert_near(result, expected, tolerance):
    assert result.shape == expected.shape
    assert np.abs(result - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0)


def spelled_layer(x, weight, scale, bias):
    """A layer with row scales, in nothing but Relax's own ops."""
    wide = relax.BlockBuilder.current().emit(x.astype("float32"))
    row_scale = relax.BlockBuilder.current().emit(R.max(R.abs(wide), -1, keepdims=True) / relax.const(448.0))
    y = R.matmul((wide / row_scale).astype(E4M3), R.permute_dims(weight), out_dtype="float32")
    return R.nn.relu(y * row_scale * scale + bias).astype("bfloat16")


LAYER = {"x": ((2, "m", K), "bfloat16"), "w": ((N, K), E4M3), "s": ((N,), "float32"), "b": ((N,), "float32")}


@on_each_target
def test_a_layer_is_two_kernels_for_any_batch(target):
    mod = module(spelled_layer, **LAYER)
    assert launches(mod) == ["fp8_quantize", "fp8_gemm"]
    run = runner(tvm_fp8.compile(mod, target), target)
    weight, (scale, bias) = integers(N, K), rng.random((2, N), "float32")
    for m in (0, 1, 8, 9, 301):
        x = rng.standard_normal((2, m, K)).astype("bfloat16")
        expected = rounded(x.reshape(-1, K), (1, K)) @ weight.astype("float64").T * scale + bias
        assert_near(run(x, weight, scale, bias), np.maximum(expected, 0).reshape(2, m, N), 2**-8)


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_90a", "wgmma"), ("sm_89", "mma.sync"), ("gfx1201", "v_wmma")]
)
def test_it_uses_tensor_cores(target, instruction):
    def body(*inputs):
        return R.nn.softmax(spelled_layer(*inputs).astype("float32"))  # which dlight schedules

    assert instruction in tvm_fp8.assembly(module(body, rows=[256], **LAYER), target)


def dequantized_by_hand(a, w, s):
    return R.matmul(
        a.astype("float32") * relax.const(0.5), R.permute_dims(w.astype("float32") * R.reshape(s, (N, 1)))
    )


def dequantized_by_op(a, w, s):
    zero = relax.const(0, "float16")
    left = R.dequantize(a, relax.const(0.5), zero, out_dtype="float32")
    return R.linear(left, R.dequantize(w, s, zero, axis=0, out_dtype="float32"))


@on_each_target
@pytest.mark.parametrize("body", [dequantized_by_hand, dequantized_by_op])
def test_dequantization_moves_behind_the_product(target, body):
    mod = module(body, a=((40, K), E4M3), w=((N, K), E4M3), s=((N,), "float32"))
    assert [name for name in launches(mod) if name != "reshape"] == ["fp8_gemm"]
    a, w, s = integers(40, K), integers(N, K), (2.0 ** rng.integers(-2, 3, N)).astype("float32")
    result = runner(tvm_fp8.compile(mod, target), target)(a, w, s)
    np.testing.assert_array_equal(result, a.astype("float64") @ w.astype("float64").T * s / 2)


@on_each_target
def test_an_epilogue_stops_at_a_value_that_is_needed_elsewhere(target):
    weight = integers(K, N)  # a constant, and (K, N)

    def body(a, residual):
        y = relax.BlockBuilder.current().emit(R.matmul(a, const(weight), out_dtype="float32") + residual)
        return R.clip(y, -9, 9) - R.max(y, -1, keepdims=True)

    mod = module(body, rows=[64], a=(("m", K), E4M3), residual=(("m", N), "float32"))
    assert launches(mod)[0] == "fp8_gemm"
    a, residual = integers(50, K), integers(50, N, dtype="float32")
    y = a.astype("float64") @ weight.astype("float64") + residual
    result = runner(tvm_fp8.compile(mod, target), target)(a, residual)
    np.testing.assert_array_equal(result, np.clip(y, -9, 9) - y.max(-1, keepdims=True))


def test_an_epilogue_goes_on_through_a_reshape():
    def body(a, w, bias):  # as the torch frontend writes a linear layer
        y = R.linear(R.reshape(a, (6, K)), w, bias, "float32")
        return R.nn.relu(R.reshape(y, (2, 3, N))) - bias

    mod = module(body, a=((2, 3, K), E4M3), w=((N, K), E4M3), bias=((N,), "float32"))
    assert launches(mod) == ["fp8_gemm"]
    a, w, bias = integers(2, 3, K), integers(N, K), integers(N, dtype="float32")
    expected = np.maximum(a.astype("float64") @ w.astype("float64").T + bias, 0) - bias
    np.testing.assert_array_equal(runner(tvm_fp8.compile(mod, "llvm"), "llvm")(a, w, bias), expected)


@on_each_target
def test_a_batched_matmul_falls_to_the_rule(target):
    mod = module(lambda a, b: R.matmul(a, b, out_dtype="float32"), a=((2, 32, K), E4M3), b=((2, K, N), E4M3))
    a, b = integers(2, 32, K), integers(2, K, N)
    result = runner(tvm_fp8.compile(mod, target), target)(a, b)
    np.testing.assert_array_equal(result, a.astype("float64") @ b.astype("float64"))


def test_constants_are_folded_exactly():
    values = np.array([0, 2**-9, 1.0625001, 1e5, -3], "float32")
    mod = module(lambda x: x + const(values).astype(E4M3).astype("float32"), x=((5,), "float32"))
    assert launches(mod) == ["add"]
    result = runner(tvm_fp8.compile(mod, "llvm"), "llvm")(np.zeros(5, "float32"))
    np.testing.assert_array_equal(result, [0, 2**-9, 1.125, 448, -3])


class Model(nn.Module):
    def __init__(self):
        self.gate_up, self.down = nn.Linear(K, 2 * K, bias=False), nn.Linear(K, N)
        self.lm_head = nn.Linear(N, 8, bias=False)

    def main(self, x):
        gate, up = nn.op.split(self.gate_up(x), 2, axis=-1)
        return self.lm_head(self.down(nn.op.silu(gate) * up))


@on_each_target
def test_a_float_model_with_parameters(target):
    mod, named = Model().export_tvm({"main": {"x": nn.spec.Tensor([1, "m", K], "float32")}})
    mod = tvm_fp8.relax.QuantizeLinears()(mod)
    names = ["x", "gate_up.weight", "gate_up.weight_scale", "down.weight", "down.weight_scale", "down.bias"]
    assert [x.name for x in mod["main"].params] == [*names, "lm_head.weight"]
    mod["main"] = mod["main"].with_attr("fp8.expected_rows", 64)
    assert launches(mod)[:3] == ["fp8_quantize", "fp8_gemm", "fp8_gemm"]

    first, second, bias, head = (rng.standard_normal(x.shape, "float32") / 16 for _, x in named)
    pairs = [part for x in (first, second) for part in tvm_fp8.quantize(x, block=(128, 128))]
    run, x = runner(tvm_fp8.compile(mod, target), target), rng.standard_normal((37, K), "float32")
    gate, up = np.split(rounded(x, (1, 128)) @ rounded(first, (128, 128)).T, 2, axis=-1)
    expected = (rounded(silu(gate) * up, (1, 128)) @ rounded(second, (128, 128)).T + bias) @ head.T
    assert_near(run(x[None], *pairs, bias, head)[0], expected, 0.02)


@on_each_target
def test_a_float_model_with_constants(target):
    gate, up, down = rng.standard_normal((3, K, K), "float32") / 16

    def body(x):
        return x + R.matmul(R.linear(x, const(up)) * R.nn.silu(R.linear(x, const(gate))), const(down.T))

    mod = tvm_fp8.relax.QuantizeLinears((1, -1))(module(body, x=((24, K), "float32")))
    assert launches(mod) == ["fp8_quantize", "fp8_gemm", "fp8_gemm"]
    x = rng.standard_normal((24, K), "float32")
    gate, up = (rounded(x, (1, K)) @ rounded(w, (1, K)).T for w in (gate, up))
    expected = x + rounded(silu(gate) * up, (1, 128)) @ rounded(down, (1, K)).T
    assert_near(runner(tvm_fp8.compile(mod, target), target)(x), expected, 0.01)


def rms_norm(x, weight):
    x = x.astype("float64")
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


@on_each_target
@pytest.mark.parametrize(("block", "k", "layer_norm"), [((128, 128), 96, False), ((1, -1), K, True)])
def test_a_norm_joins_the_quantization(target, block, k, layer_norm):
    """With the identity for a weight, the result is what quantizing left of the norm."""

    def body(x, gain):
        y = R.nn.layer_norm(x, gain, gain, 2) if layer_norm else R.nn.rms_norm(x, gain, 2)
        return R.linear(y, const(np.eye(k, dtype="float32") * 448))

    mod = module(body, rows=[16], x=((2, "m", k), "float32"), gain=((k,), "float32"))
    mod = tvm_fp8.relax.QuantizeLinears(block)(mod)
    assert len(entries(tvm_fp8.assembly(mod, "sm_90a"))) == 2
    x, gain = rng.standard_normal((10, k), "float32"), rng.random(k, "float32")
    y = rms_norm(x - x.mean(-1, keepdims=True), gain) + gain if layer_norm else rms_norm(x, gain)
    expected = rounded(np.pad(y, ((0, 0), (0, -k % 128))), (1, K if layer_norm else 128))[:, :k] * 448
    result = runner(tvm_fp8.compile(mod, target), target)(x.reshape(2, 5, k), gain).reshape(10, k)
    np.testing.assert_allclose(result, expected, rtol=1 / 8)  # a near tie may go to the next code
    assert np.isclose(result, expected, rtol=1e-5).mean() > 0.998


def test_a_norm_that_is_needed_elsewhere_stays_apart():
    def body(x, gain):
        y = relax.BlockBuilder.current().emit(R.nn.rms_norm(x, gain))
        return R.linear(y, const(np.eye(N, dtype="float32"))) + y

    mod = tvm_fp8.relax.QuantizeLinears()(module(body, x=((4, N), "float32"), gain=((N,), "float32")))
    assert launches(mod) == ["rms_norm", "fp8_quantize", "fp8_gemm"]


def test_so_does_a_reduction_of_other_rows():
    def body(x, y):
        return R.linear(x + R.sum(y, -1, keepdims=True), const(np.eye(N, dtype="float32")))

    mod = tvm_fp8.relax.QuantizeLinears()(module(body, x=((4, N), "float32"), y=((4, K), "float32")))
    assert launches(mod) == ["sum", "fp8_quantize", "fp8_gemm"]


def test_a_weight_with_another_use_stays():
    def body(x, tied, own):
        return R.linear(R.linear(x, own), tied) + R.sum(tied)

    mod = module(body, x=((4, K), "float32"), tied=((N, N), "float32"), own=((N, K), "float32"))
    mod["main"] = mod["main"].with_attr("num_input", 1)
    assert [x.name for x in tvm_fp8.relax.QuantizeLinears()(mod)["main"].params] == [
        "x",
        "tied",
        "own",
        "own_scale",
    ]


def test_a_pipeline_of_ones_own():
    def body(x, w, s):
        return tvm_fp8.relax.linear(x, w, s).astype(E4M3) + x.astype(E4M3)

    mod = module(body, rows=[16], x=(("m", N), "float32"), w=((N, N), E4M3), s=((), "float32"))
    with tvm_fp8.target("llvm") as target:
        mod = relax.get_pipeline("zero")(tvm_fp8.relax.FuseMatmuls()(mod))
        mod = dlight.ApplyDefaultSchedule(tvm_fp8.relax.DlightRule())(mod)
    x = np.diag(np.arange(1, N + 1) % 4).astype("float32")[:9]
    run = runner(tvm.compile(mod, target, tir_pipeline="fp8"), "llvm")
    np.testing.assert_array_equal(run(x, np.eye(N).astype(E4M3), np.array(2, "float32")), 3 * x)


def test_a_schedule_that_does_not_build_gives_way(monkeypatch):
    real, faults = build.build, [tvm_fp8.Error("LLVM objects")] * 2  # to the module, then to the matmul alone

    def fails_twice(*arguments):
        if faults:
            raise faults.pop()
        return real(*arguments)

    monkeypatch.setattr(build, "build", fails_twice)
    mod = module(lambda x: R.matmul(x, x, out_dtype="float32"), x=((2, 2), E4M3))
    with pytest.warns(RuntimeWarning, match="slow loops.*LLVM objects"):
        run = runner(tvm_fp8.compile(mod, "llvm"), "llvm")
    assert run(np.array([[1, 2], [3, 4]], E4M3)).tolist() == [[7, 10], [15, 22]]


def test_a_matmul_that_rounds_its_products_warns():
    with pytest.warns(RuntimeWarning, match="rounded to FP8"):
        tvm_fp8.assembly(module(R.matmul, a=((N, N), E4M3), b=((N, N), E4M3)), "sm_90a")


def test_so_does_one_that_is_left_to_dlight():
    mod = module(R.matmul, a=((N, N), "float32"), b=((N, N), "float32"))
    with pytest.warns(RuntimeWarning, match="gets no tensor cores.*float32 by float32") as said:
        tvm_fp8.assembly(mod, "sm_89")
    assert [x.warning for x in tvm_fp8.explain(mod, "sm_89")] == [str(x.message) for x in said]


def test_a_widened_weight_is_read_as_it_lies():
    mod = module(
        lambda x, w: R.matmul(x, R.permute_dims(w).astype("float32")),
        x=(("m", K), "float32"),
        w=((N, K), "bfloat16"),
    )
    with pytest.warns(RuntimeWarning, match="gets no tensor cores"):
        assert len(entries(tvm_fp8.assembly(mod, "sm_90a"))) == 1
    x, w = integers(5, K, dtype="float32"), integers(N, K, dtype="bfloat16")
    np.testing.assert_array_equal(
        runner(tvm_fp8.compile(mod, "llvm"), "llvm")(x, w), x @ w.astype("float64").T
    )


def test_a_matmul_of_halves_gets_tensor_cores():
    halves = ((N, N), "float16")
    ptx = tvm_fp8.assembly(module(R.matmul, a=halves, b=halves), "sm_90a")
    assert {*re.findall(r"(\w*mma)\S*\.(f\d+\.f\d+\.f\d+)", ptx)} == {("wgmma", "f32.f16.f16")}


def test_refusals():
    square = ((N, N), E4M3)
    for message, call in {
        "num_input": lambda: tvm_fp8.relax.QuantizeLinears()(module(R.abs, x=((4,), "float32"))),
        "`block`": lambda: tvm_fp8.relax.QuantizeLinears((1, 32)),
        "`block` is of type IRModule": lambda: tvm_fp8.relax.QuantizeLinears(tvm.IRModule()),
        "does not fit": lambda: module(
            tvm_fp8.relax.linear, x=((4, N), "float32"), w=square, s=((3,), "float32")
        ),
        "`x` is": lambda: module(tvm_fp8.relax.linear, x=square, w=square, s=((), "float32")),
        "expected_rows": lambda: tvm_fp8.compile(module(R.abs, rows=[0], x=((4,), "float32")), "llvm"),
    }.items():
        with pytest.raises(tvm_fp8.Error, match=message):
            call()
