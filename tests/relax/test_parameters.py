"""Which parameters `QuantizeLinears` takes or skips, and the values that `convert_parameters` gives them."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn

import tvm_fp8
from tests.support.relax_modules import entries, launches
from tvm_fp8.relax import QuantizeLinears, convert_parameters

K, WORDS = 128, 24
rng = np.random.default_rng(0)


class Model(nn.Module):
    def __init__(self):
        self.embed, self.dense = nn.Embedding(WORDS, K), nn.Linear(K, K)
        self.lm_head = nn.Linear(K, WORDS, bias=False)
        self.lm_head.weight = self.embed.weight

    def look_up(self, ids):
        return self.embed(ids)

    def main(self, x):
        return self.lm_head(self.dense(x))


def exported(mode):
    options = {"$": {"param_mode": mode, "effect_mode": "none"}}
    inputs = {
        "look_up": {"ids": nn.spec.Tensor([K], "int32")},
        "main": {"x": nn.spec.Tensor([K, K], "float32")},
    }
    return Model().export_tvm({name: x | options for name, x in inputs.items()})[0]


def checkpoint():
    """It holds the tied weight once. Every row of `dense` has an amax of 448 / 64, so quantizing is exact."""
    dense = rng.integers(-7, 8, (K, K)).astype("bfloat16")
    dense[:, 0] = 7
    table, bias = rng.integers(-3, 4, (WORDS, K)).astype("float32"), rng.integers(-3, 4, K).astype("float64")
    return {"embed.weight": table, "dense.weight": dense, "dense.bias": bias}


@pytest.mark.parametrize(
    ("mode", "block"),
    [("packed", (128, 128)), pytest.param("packed", None, marks=pytest.mark.exhaustive), ("plain", (1, -1))],
)
def test_a_checkpoint_runs(mode, block):
    mod, values = QuantizeLinears(block)(exported(mode)), checkpoint()
    machine = relax.VirtualMachine(tvm_fp8.compile(mod, "llvm"), tvm.cpu())
    table, dense, bias = (x.astype("float64") for x in values.values())
    arguments = convert_parameters(mod, values, function="main")
    y = machine["main"](tvm.runtime.tensor(7 * np.eye(K, dtype="float32")), *arguments)
    np.testing.assert_array_equal(y.numpy(), (7 * dense.T + bias) @ table.T)

    if mode == "plain":
        arguments = convert_parameters(mod, values, function="look_up")
    ids = rng.integers(0, WORDS, K).astype("int32")
    np.testing.assert_array_equal(machine["look_up"](tvm.runtime.tensor(ids), *arguments).numpy(), table[ids])


def test_one_tuple_serves_every_function_and_holds_a_tied_weight_once():
    values = checkpoint()
    mod = QuantizeLinears(skip=())(exported("packed"))
    ((table, weight, scale, bias, head),) = convert_parameters(mod, values)
    assert table.same_as(head) and str(weight.dtype) == "float8_e4m3fn"
    np.testing.assert_array_equal(
        weight.numpy().astype("float32") / 64, values["dense.weight"].astype("float32")
    )

    in_order = [*values.values(), values["embed.weight"]]
    already = values | {"dense.weight": weight, "dense.weight_scale": scale}
    for other in (in_order, already):
        for ours, theirs in zip(
            *convert_parameters(mod, other), (table, weight, scale, bias, head), strict=True
        ):
            assert ours.numpy().tobytes() == theirs.numpy().tobytes()


def test_refusals():
    mod, values = QuantizeLinears()(exported("packed")), checkpoint()
    narrow = values["dense.weight"].astype("float8_e4m3fn")
    for message, wrong in {
        "no value for the parameter `dense.bias`": {x: y for x, y in values.items() if x != "dense.bias"},
        "no value for the parameter `dense.weight_scale`": values | {"dense.weight": narrow},
        r"has shape \(3,\)": values | {"dense.bias": np.zeros(3)},
        "is int8": values | {"dense.weight": np.zeros((K, K), "int8")},
        "must hold 4 arrays": [*values.values()],
    }.items():
        with pytest.raises(tvm_fp8.Error, match=message):
            convert_parameters(mod, wrong)
    with pytest.raises(tvm_fp8.Error, match="say whose"):
        convert_parameters(QuantizeLinears()(exported("plain")), values)


class Head(nn.Module):
    def __init__(self, words, dtype):
        self.dense, self.lm_head = nn.Linear(K, K, dtype=dtype), nn.Linear(K, words, bias=False, dtype=dtype)

    def main(self, x):
        return self.lm_head(x)

    def both(self, x):
        return self.lm_head(self.dense(x))


def head(method, words=WORDS, dtype="float32"):
    return Head(words, dtype).export_tvm({method: {"x": nn.spec.Tensor([1, K], dtype)}})[0]


@pytest.mark.filterwarnings("error")
def test_a_pattern_that_matches_nothing_says_so():
    with pytest.warns(RuntimeWarning, match="'output', which matches no parameter") as said:
        QuantizeLinears(skip=["lm_head.*", "output"])(head("both"))
    assert len(said) == 1
    QuantizeLinears()(nn.Linear(K, K).export_tvm({"forward": {"x": nn.spec.Tensor([1, K], "float32")}})[0])


@pytest.mark.filterwarnings("ignore:.*gets no tensor cores")
@pytest.mark.parametrize(("words", "dtype"), [(WORDS, "float32"), (WORDS, "bfloat16"), ("words", "float16")])
def test_a_head_is_not_transposed_and_sums_in_float32(words, dtype):
    mod = head("main", words, dtype)
    assert len(launches(mod)) == len(entries(tvm_fp8.assembly(mod, "sm_90a"))) == 1
    weight = rng.integers(0, 2, (WORDS, K)).astype(dtype)
    weight[:, 0] = 2048  # after which a 16-bit sum would lose every 1
    values = [np.zeros((K, K)), np.zeros(K), weight]
    machine = relax.VirtualMachine(tvm_fp8.compile(mod, "llvm"), tvm.cpu())
    y = machine["main"](tvm.runtime.tensor(np.ones((1, K), dtype)), *convert_parameters(mod, values))
    expected = weight.astype("float32").sum(1).astype(dtype)
    np.testing.assert_array_equal(y.numpy()[0].astype("float32"), expected.astype("float32"))
