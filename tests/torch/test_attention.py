"""`convert_attention`, beside the eager attention of transformers."""

# ruff: noqa: E402
import copy

import pytest

import tvm_fp8

torch = pytest.importorskip("torch")

from tests.support.torch_models import fp8, on_each_device, tiny

pytestmark = pytest.mark.filterwarnings("ignore:attention gets tensor cores only")
TOKENS = 40
# Large weights, so that a wrong mask would change the logits much more than FP8 does.
SHARP = {"initializer_range": 0.06, "num_key_value_heads": 2}


def pair(kind, device="cpu", **fields):
    exact = tiny(kind, **SHARP | fields).to(device)
    exact.set_attn_implementation("eager")
    return fp8.convert_attention(copy.deepcopy(exact)), exact


def inputs(device="cpu"):
    """The second sequence has 13 tokens of padding on its left."""
    mask = torch.arange(TOKENS) >= torch.tensor([[0], [13]])
    return torch.randint(1, 64, (2, TOKENS), device=device), mask.to(device)


def assert_rows_near(result, expected):
    error = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 0 < error.max() < 0.2 and error.mean() < 0.08


@on_each_device
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {}),
        ("gpt_oss", {"sliding_window": 9, "num_experts_per_tok": 4}),  # all, so that no route flips
        pytest.param(
            "gemma2", {"sliding_window": 9, "attn_logit_softcapping": 0.5}, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_padded_batch_is_prefilled_and_decoded(device, kind, fields):
    (ids, mask), logits = inputs(device), []
    for model in pair(kind, device, **fields):
        first = model(ids[:, :-1], mask[:, :-1], use_cache=True)
        last = model(ids[:, -1:], mask, past_key_values=first.past_key_values)
        logits.append(torch.cat([first.logits, last.logits], 1)[mask])
    assert_rows_near(*logits)


@on_each_device
def test_a_static_cache_hides_its_free_slots(device):
    (ids, _), logits = inputs(device), []
    for model in pair("llama", device):
        cache = pytest.importorskip("transformers").StaticCache(model.config, 64)
        steps = [model(x, past_key_values=cache).logits for x in ids.split([30, 9, 1], 1)]
        logits.append(torch.cat(steps, 1))
    assert_rows_near(*logits)


def test_a_mask_that_it_cannot_follow_is_refused():
    (model, _), (ids, mask) = pair("llama"), inputs()
    with pytest.raises(tvm_fp8.Error, match="not this mask: pad on the left"):
        model(ids, mask.flip(1))
    with pytest.raises(tvm_fp8.Error, match=r"no torch\.float32 mask"):
        model(ids, torch.zeros(2, 1, TOKENS, TOKENS))
    with pytest.raises(tvm_fp8.Error, match="has no dropout"):
        pair("llama", attention_dropout=0.5)[0].train()(ids)
    with pytest.raises(tvm_fp8.Error, match="no model of transformers"):
        fp8.convert_attention(torch.nn.Linear(1, 1))
