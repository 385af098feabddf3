"""Models of transformers: their checkpoints' keys, and `save_pretrained`."""

# ruff: noqa: E402
import json

import pytest

import tvm_fp8

torch = pytest.importorskip("torch")

from tests.support.torch_models import (
    E4M3,
    WIDTH,
    assert_near,
    assert_same_state,
    codes,
    fp8,
    powers_of_two,
    tiny,
    tiny_config,
    widened,
)

pytestmark = pytest.mark.usefixtures("inference")


transformers = pytest.importorskip("transformers", minversion="5")
files = pytest.importorskip("safetensors.torch")
Models = transformers.AutoModelForCausalLM
TOKENS = torch.arange(7)[None]


def on_meta(folder, models=Models):
    with torch.device("meta"):
        return models.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


def as_floats(model):
    """The model's state, with each scale multiplied into its weight."""
    state = dict(model.state_dict())
    for key in [key for key in state if "_scale" in key]:
        weight = key.partition("_scale")[0]
        state[weight] = widened(state[weight], state.pop(key)).float()
    return state


def publish(model, folder, shape_for, block=(128, 128), extra=None):
    """Saves it with FP8 projections, under transformers' keys, and gives the model that they stand for."""
    model.save_pretrained(folder / "floats")
    floats, stored = files.load_file(folder / "floats/model.safetensors"), dict(extra or {})
    for key, value in floats.items():
        stored[key] = value = value.clone()
        if "layers" in key and value.ndim > 1 and min(value.shape[-2:]) >= 64:
            q, scale = codes(*value.shape), powers_of_two(*shape_for(value.shape)) / 64
            stored |= {key: q, f"{key}_scale_inv": scale}
            value = widened(q, scale, block).float()
        floats[key] = value
    files.save_file(floats, folder / "floats/model.safetensors", {"format": "pt"})
    files.save_file(stored, folder / "model.safetensors")
    model.config.save_pretrained(folder)
    return type(model).from_pretrained(folder / "floats")


def in_blocks(shape):
    return *shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128)


@pytest.mark.parametrize(
    ("kind", "shape_for", "fields"),
    [
        ("qwen3_moe", in_blocks, {"num_experts": 12}),
        ("qwen3_moe", in_blocks, {"moe_intermediate_size": 192}),
        ("mixtral", lambda shape: (), {}),
        ("mixtral", lambda shape: (shape[0], 1), {}),
        ("gpt_oss", in_blocks, {}),
    ],
    ids=["one by one", "ragged", "a scale each", "rows", "fused and transposed"],
)
def test_published_experts(tmp_path, kind, shape_for, fields):
    expected = publish(tiny(kind, **fields), tmp_path, shape_for)
    model = fp8.load(on_meta(tmp_path), tmp_path)
    assert model.model.layers[0].mlp.experts.down_proj.dtype == E4M3
    assert_same_state(as_floats(model), expected.state_dict())
    if not fields:
        assert_near(model(TOKENS).logits, expected(TOKENS).logits, 0.1)


def test_float_experts_load_too(tmp_path):
    (expected := tiny("mixtral")).save_pretrained(tmp_path)
    assert_same_state(fp8.load(tiny("mixtral"), tmp_path).state_dict(), expected.state_dict())


def test_fused_experts_with_a_scale_for_gate_and_one_for_up():
    state, scales = fp8.convert(tiny("qwen3_moe")).state_dict(), powers_of_two(4, 2)
    key = "model.layers.0.mlp.experts.gate_up_proj"
    del state[f"{key}_scale_inv"]
    model = fp8.load(tiny("qwen3_moe"), state | {f"{key}_weight_scale": scales})
    assert torch.equal(
        as_floats(model)[key], state[key].float() * scales.repeat_interleave(128, 1)[..., None]
    )


def test_a_missing_expert_is_refused(tmp_path):
    publish(tiny("qwen3_moe"), tmp_path, in_blocks)
    state = {k: x for k, x in files.load_file(tmp_path / "model.safetensors").items() if "2.up_proj" not in k}
    with pytest.raises(tvm_fp8.Error, match="experts 0 to 3"):
        fp8.load(tiny("qwen3_moe"), state)


def test_keys_that_transformers_renames(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(
        text_config=tiny_config("mistral").to_dict(),
        vision_config=vision | {"model_type": "pixtral", "image_size": 32},
    )
    models = transformers.AutoModelForImageTextToText
    expected = publish(models.from_config(config), tmp_path, lambda shape: ())
    assert any(key.startswith("language_model.") for key in files.load_file(tmp_path / "model.safetensors"))
    model = fp8.load(on_meta(tmp_path, models), tmp_path)
    assert isinstance(model.model.language_model.layers[0].self_attn.q_proj, fp8.Linear)
    assert_same_state(as_floats(model), expected.state_dict())


@pytest.mark.parametrize(
    ("key", "fields"),
    [("model.layers.1.mlp.up_proj.weight", {"num_nextn_predict_layers": 1}), ("mtp.fc.weight", {})],
)
def test_extra_prediction_layers_are_left_out(tmp_path, key, fields):
    extra = {key: codes(8, 8), f"{key}_scale_inv": torch.ones(1, 1)}
    expected = publish(tiny("llama", **fields), tmp_path, in_blocks, extra=extra)
    assert_same_state(as_floats(fp8.load(tiny("llama"), tmp_path)), expected.state_dict())


def test_a_deeper_checkpoint_is_refused():
    with pytest.raises(tvm_fp8.Error, match=r"no place in the model for model\.layers\.1"):
        fp8.load(tiny("llama"), tiny("llama", num_hidden_layers=2).state_dict())


CONVERTED = [("llama", (128, 128)), ("llama", (1, -1)), ("llama", None), ("qwen3_moe", (128, 128))]
CONVERTED += [("mixtral", (1, -1))]


@pytest.mark.parametrize(("kind", "block"), [*CONVERTED, ("granitemoe", (128, 128)), ("gpt_oss", (128, 128))])
def test_a_saved_model_loads_again(tmp_path, kind, block):
    model = fp8.convert(tiny(kind, tie_word_embeddings=True), block)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    again = fp8.load(on_meta(tmp_path), tmp_path)
    assert_same_state(as_floats(again), as_floats(model))
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(("kind", "block"), CONVERTED)
def test_a_saved_model_loads_in_transformers(tmp_path, kind, block):
    pytest.importorskip("accelerate")
    model = fp8.convert(tiny(kind), block, skip=["lm_head", "o_proj"])
    model.save_pretrained(tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert stated["modules_to_not_convert"] == ["model.layers.0.self_attn.o_proj", "lm_head"]
    widening = transformers.FineGrainedFP8Config(dequantize=True)
    theirs, report = Models.from_pretrained(tmp_path, quantization_config=widening, output_loading_info=True)
    assert not any(report.values())
    for key, value in as_floats(model).items():
        assert_near(theirs.state_dict()[key], value, 2**-8)


def test_another_model_of_the_same_config_does_not_say_that_it_is_quantized():
    model = tiny("llama")
    other = Models.from_config(model.config)
    assert fp8.convert(model).config.quantization_config["weight_block_size"] == [128, 128]
    assert model.config is model.model.config and not hasattr(other.config, "quantization_config")


def test_gpt2s_transposed_layers_load_again(tmp_path):
    config = transformers.GPT2Config(n_embd=WIDTH, n_head=4, n_layer=1, n_inner=WIDTH, vocab_size=64)
    model = fp8.convert(Models.from_config(config))
    model.save_pretrained(tmp_path)
    assert_same_state(fp8.load(on_meta(tmp_path), tmp_path).state_dict(), model.state_dict())
