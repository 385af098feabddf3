"""ONNX models with FP8, against ONNX's own node tests and its reference evaluator."""

import importlib
import warnings

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_fp8
from tests.support.relax_modules import entries

onnx = pytest.importorskip("onnx")
from onnx import helper, numpy_helper  # noqa: E402
from onnx.backend.test.case import node  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402

E4M3, E8M0 = "float8_e4m3fn", onnx.TensorProto.FLOAT8E8M0
rng = np.random.default_rng(0)


def node_tests():
    """Importing an op's module makes its cases. `collect_testcases` would take long to make every op's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in ("cast", "castlike", "quantizelinear", "dequantizelinear"):
            importlib.import_module(f"{node.__name__}.{op}")
    cases = [x for x in node._NodeTestCases if any(s in x.name.lower() for s in ("float8", "e4m3", "e5m2"))]
    assert len(cases) >= 40
    return [
        pytest.param(x, id=x.name, marks=[] if in_sample(x.name) else pytest.mark.exhaustive) for x in cases
    ]


def in_sample(name):
    if "castlike" in name:
        return name.endswith("FLOAT_to_FLOAT8E5M2")
    return "FLOAT16" not in name


def run(mod, *arrays, target="llvm"):
    device = tvm.cpu() if target == "llvm" else tvm.cuda()
    main = relax.VirtualMachine(tvm_fp8.compile(mod, target), device)["main"]
    return main(*(tvm.runtime.tensor(x, device) for x in arrays)).numpy()


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype("float64"), expected.astype("float64"), strict=True)


def model(nodes, x, **stored):
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    inputs, outputs = [helper.make_tensor_value_info("x", kind, x.shape)], [onnx.ValueInfoProto(name="y")]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)])


def reference(proto, x):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(proto).run(None, {"x": x})[0]


@pytest.mark.parametrize("case", node_tests())
def test_onnxs_node_test(case):
    ((inputs, outputs),) = case.data_sets
    *arrays, expected = (
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in (*inputs, *outputs)
    )
    assert_same(run(tvm_fp8.relax.from_onnx(case.model), *arrays), expected)


def layer(kind, dtype):
    """As quantizers write it. The values are such that every sum is exact."""
    x, weight = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((40, 64), (128, 64)))
    stored = {"s": np.array(0.5, dtype), "z": np.zeros((), E4M3), "b": rng.integers(-3, 4, 128).astype(dtype)}
    stored |= {"ws": (2.0 ** rng.integers(-1, 2, 128)).astype(dtype), "wz": np.zeros(128, E4M3)}
    make, axis = helper.make_node, int(kind != "Gemm")
    nodes = [
        make("QuantizeLinear", ["x", "s", "z"], ["q"]),
        make("DequantizeLinear", ["q", "s", "z"], ["a"]),
        make("DequantizeLinear", ["wq", "ws", "wz"], ["w"], axis=axis),
    ]
    if kind == "Gemm":
        stored["wq"] = weight.astype(E4M3)
        nodes.append(make("Gemm", ["a", "w", "b"], ["sum"], transB=1))
    else:  # the weight is stored in floats
        stored["floats"] = weight.T.copy()
        nodes.insert(0, make("QuantizeLinear", ["floats", "ws", "wz"], ["wq"], axis=axis))
        nodes += [make("MatMul", ["a", "w"], ["product"]), make("Add", ["product", "b"], ["sum"])]
    return model([*nodes, make("Relu", ["sum"], ["y"])], x, **stored), x


each_layer = pytest.mark.parametrize(("kind", "dtype"), [("Gemm", "float32"), ("MatMul", "float16")])


@each_layer
@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_layer_is_as_the_reference_has_it(kind, dtype, target):
    proto, x = layer(kind, dtype)
    assert_same(run(tvm_fp8.relax.from_onnx(proto), x, target=target), reference(proto, x))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("kind", "dtype", "kept"), [("Gemm", "float32", True), ("MatMul", "float16", False)])
def test_a_layer_reaches_the_tensor_cores_in_fp8(kind, dtype, kept):
    ptx = tvm_fp8.assembly(
        tvm_fp8.relax.from_onnx(layer(kind, dtype)[0], keep_params_in_input=kept), "sm_90a"
    )
    assert "wgmma.mma_async" in ptx and ".f32.e4m3.e4m3" in ptx and len(entries(ptx)) == 2


@pytest.mark.parametrize("attributes", [{"axis": 0, "saturate": 0}, {"axis": 1, "block_size": 4}])
def test_scales_along_an_axis_and_in_blocks(attributes):
    x = rng.normal(0, 300, (3, 10)).astype("float32")
    scale = rng.uniform(0.5, 2, (3, 3) if "block_size" in attributes else 3).astype("float32")
    placing = {name: value for name, value in attributes.items() if name != "saturate"}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        helper.make_node("DequantizeLinear", ["q", "s"], ["y"], **placing),
    ]
    proto = model(nodes, x, s=scale, z=np.zeros(scale.shape, E4M3))
    assert_same(run(tvm_fp8.relax.from_onnx(proto), x), reference(proto, x))


@pytest.mark.parametrize(
    ("mode", "saturate", "expected"),
    [
        ("up", 1, [2.0**-127, 1, 2, 2, 2.0**127, np.nan]),
        ("down", 0, [np.nan, 1, 1, 1, np.nan, np.nan]),
        ("nearest", 1, [2.0**-127, 1, 1, 2, 2.0**127, np.nan]),
    ],
)
def test_each_rounding_to_a_power_of_two(mode, saturate, expected):
    x = np.array([0, 1, 1.25, 1.5, np.inf, np.nan], "float32")
    cast = helper.make_node("Cast", ["x"], ["y"], to=E8M0, round_mode=mode, saturate=saturate)
    np.testing.assert_array_equal(
        run(tvm_fp8.relax.from_onnx(model([cast], x)), x).astype("float64"), expected
    )


def test_integers_are_left_to_tvm_and_a_path_will_do(tmp_path):
    x = np.array([-300, -1.4, 2.6], "float32")
    proto = model(
        [helper.make_node("QuantizeLinear", ["x", "s", "z"], ["y"])], x, s=np.float32(2), z=np.int8(1)
    )
    onnx.save(proto, tmp_path / "model.onnx")
    assert_same(run(tvm_fp8.relax.from_onnx(tmp_path / "model.onnx"), x), reference(proto, x))


def test_refusals(tmp_path):
    unknown = model([helper.make_node("Unheard", ["x"], ["y"])], np.zeros(1, "float32"))
    for message, argument in {"ModelProto": 3, "No such file": tmp_path / "none", "Unheard": unknown}.items():
        with pytest.raises(tvm_fp8.Error, match=message):
            tvm_fp8.relax.from_onnx(argument)
