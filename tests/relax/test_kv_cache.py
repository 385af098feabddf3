"""`relax.KVCache` beside float64, over several calls."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn

import tvm_fp8
from tests.support.attention_cases import exactly_quantized
from tests.support.attention_oracle import assert_close, batched
from tests.support.relax_modules import launches

pytestmark = pytest.mark.filterwarnings("ignore:attention gets tensor cores only")

BATCH, HEADS, KV_HEADS, PAGE, WIDTH = 2, 4, 2, 32, 20


def module(d, counts, rotary=True, dtype="bfloat16", **options):
    """A function for each count of tokens."""

    class Model(nn.Module):
        def __init__(self):
            self.cache = tvm_fp8.relax.KVCache(BATCH * WIDTH, PAGE, KV_HEADS, d)

        def forward(self, qkv, table, lengths, cos, sin):
            return self.cache(qkv, table, lengths, (cos, sin) if rotary else None, **options)

        tokens_n = tokens_1 = tokens_3 = forward

    def inputs(tokens):
        return {
            "qkv": nn.spec.Tensor([BATCH, tokens, HEADS + 2 * KV_HEADS, d], dtype),
            "table": nn.spec.Tensor([BATCH, WIDTH], "int32"),
            "lengths": nn.spec.Tensor([BATCH], "int32"),
            **{name: nn.spec.Tensor([BATCH, tokens, d // 2], "float32") for name in ("cos", "sin")},
            "$": {"param_mode": "plain", "effect_mode": "none"},
        }

    return Model().export_tvm({f"tokens_{x}": inputs(x) for x in counts})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("d", "rotary", "options"),
    [
        (44, True, {}),
        pytest.param(128, True, {"window": 70, "softcap": 20.0}, marks=pytest.mark.exhaustive),
        pytest.param(71, False, {"softmax_scale": 0.1}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_growing_context_matches_float64(device, d, rotary, options):
    """The rotations are quarter turns, which keep every value exact."""
    (mod, parameters), where = module(d, ("n", 1, 3), rotary, **options), tvm.device(device)
    machine = relax.VirtualMachine(tvm_fp8.compile(mod, "llvm" if device == "cpu" else None), where)
    pages = [tvm.runtime.tensor(np.zeros(x.shape, x.dtype), where) for _, x in parameters]
    random, total = np.random.default_rng(d), 600
    table = random.permutation(BATCH * WIDTH).astype("int32").reshape(BATCH, WIDTH)
    qkv = exactly_quantized((BATCH, total, HEADS + 2 * KV_HEADS, d), 0)
    turns = 1j ** random.integers(4, size=(BATCH, total, d // 2))
    qk, v = np.split(qkv.astype("float64"), [-KV_HEADS], 2)
    if rotary:
        turned = (qk[..., : d // 2] + 1j * qk[..., d // 2 :]) * turns[:, :, None]
        qk = np.concatenate([turned.real, turned.imag], -1)
    expected, _ = batched(*np.split(qk, [HEADS], 2), v, causal=True, **options)

    end = 0
    for count in 1, 37, 3, 0, 555, 1, 3:
        new = np.s_[:, end : (end := end + count)]
        rope = [x[new].astype("float32") for x in (turns.real, turns.imag)]
        inputs = [np.ascontiguousarray(x) for x in (qkv[new], table, np.int32([end] * BATCH), *rope)]
        function = machine[f"tokens_{count if count in (1, 3) else 'n'}"]
        result = function(*(tvm.runtime.tensor(x, where) for x in inputs), *pages)
        assert_close(result.numpy(), expected[new], v, 0.04)


def test_it_is_two_kernels_and_for_few_tokens_a_merge():
    (many, _), (one, _) = module(128, ["n"]), module(128, [1])
    assert launches(many, "tokens_n", "sm_90a") == ["fp8_append", "fp8_attention"]
    assert launches(one, "tokens_1", "sm_90a") == ["fp8_append", "fp8_attention", "fp8_merge"]


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"d": 64, "dtype": "int8"}, r"pass floats of shape \(batch, tokens, heads \+ 4, 64\)"),
        ({"d": 63}, "a head has 63: leave it out"),
        ({"d": 300}, "from 1 to 256"),
        ({"d": 64, "window": 0}, "its own included"),
    ],
)
def test_it_refuses(arguments, cure):
    with pytest.raises(tvm_fp8.Error, match=cure):
        module(counts=[1], **arguments)
