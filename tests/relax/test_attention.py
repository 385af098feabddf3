"""`nn.attention` is quantized where a function asks for it, and only there."""

import numpy as np
import pytest
import tvm
from tvm import relax, tirx

import tvm_fp8
from tests.support.attention_cases import exactly_quantized
from tests.support.attention_oracle import assert_close, batched
from tests.support.relax_modules import entries, launches

pytestmark = pytest.mark.filterwarnings("ignore:attention gets tensor cores only")


def module(d=64, asks=True, biased=False, layers=1, **options):
    batch, tokens, keys = (tirx.Var(name, "int64") for name in ("batch", "tokens", "keys"))
    shapes = [(batch, tokens, 4, d), (batch, keys, 2, d), (batch, keys, 2, d), (batch, 4, tokens, keys)]
    x, *others = inputs = [
        relax.Var("x", relax.TensorType(shape, "bfloat16")) for shape in shapes[: 3 + biased]
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs, {"fp8.attention": asks}):
        with builder.dataflow():
            for _ in range(layers):
                x = builder.emit(relax.op.nn.attention(x, *others, **options))
            y = builder.emit_output(x)
        builder.emit_func_output(y)
    return builder.get()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("d", "mask", "window"),
    [
        (64, "BottomRight", 40),
        (48, "TopLeft", None),
        pytest.param(128, None, None, marks=pytest.mark.exhaustive),
    ],
)
def test_it_matches_float64_at_any_lengths(device, d, mask, window):
    mod = module(d, causal_mask=mask, window_size=window, scale=tirx.FloatImm("float32", 0.125))
    where = tvm.device(device)
    machine = relax.VirtualMachine(tvm_fp8.compile(mod, "llvm" if device == "cpu" else None), where)
    for batch, tokens, keys in (2, 70, 150), (1, 45, 30), (1, 1, 1), (1, 0, 5):
        sizes = (tokens, 4), (keys, 2), (keys, 2)
        q, k, v = (exactly_quantized((batch, *size, d), at) for at, size in enumerate(sizes))
        last = (
            np.arange(tokens)[:, None] + {"TopLeft": 0, "BottomRight": abs(keys - tokens), None: keys}[mask]
        )
        seen = (np.arange(keys) <= last) & (np.arange(keys) > last - (window or 1000))
        expected, _ = batched(
            q, k, v, softmax_scale=0.125, bias=lambda *_, seen=seen: np.where(seen, 0, -np.inf)
        )
        assert_close(machine["main"](*(tvm.runtime.tensor(x, where) for x in (q, k, v))).numpy(), expected, v)


def test_layers_share_three_kernels_on_hopper():
    mod = module(128, layers=2, causal_mask="BottomRight")
    assert launches(mod, target="sm_90a") == (["fp8_quantizer"] * 3 + ["fp8_transpose", "fp8_attention"]) * 2
    ptx = tvm_fp8.assembly(mod, "sm_90a")
    assert len(entries(ptx)) == 3 and "wgmma.mma_async" in ptx


def test_it_is_not_quantized_unasked():
    mod = relax.transform.CanonicalizeBindings()(module(asks=False))
    tvm.ir.assert_structural_equal(tvm_fp8.relax.FuseMatmuls("llvm")(mod), mod)


@pytest.mark.parametrize(("options", "cause"), [({"biased": True}, "a bias"), ({"d": 512}, "at most 256")])
def test_what_stays_in_floats_says_why(options, cause):
    with pytest.warns(RuntimeWarning, match=f"stays in floats.*{cause}"):
        assert not any(
            "fp8" in x.name_hint for x in tvm_fp8.relax.FuseMatmuls("llvm")(module(**options)).functions
        )


def test_a_window_needs_a_causal_mask():
    with pytest.raises(tvm_fp8.Error, match="use 'TopLeft' or 'BottomRight'"):
        tvm_fp8.compile(module(window_size=8), "llvm")
