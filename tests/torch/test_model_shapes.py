"""`tvm-fp8 tune --list` on models whose config's usual fields do not tell their layers."""

import json
from pathlib import Path

import pytest

from tvm_fp8 import cli

pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5")

SMALL = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
SMALL |= {"head_dim": 64, "intermediate_size": 384, "vocab_size": 64, "pad_token_id": 0}
ATTENTION = {"qkv": "16x512x256", "o": "16x256x256"}


@pytest.fixture
def listed(tmp_path, capsys):
    def run(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert cli.main(["tune", str(tmp_path), "--list", "--target", "sm_90a", "--rows", "16"]) == 0
        printed = capsys.readouterr()
        assert "cannot build" not in printed.err
        return {
            name: shape for _, shape, name in (line.split(maxsplit=2) for line in printed.out.splitlines())
        }

    return run


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (  # the queries come with a gate, and other layers have linear attention
            {"model_type": "qwen3_next", "layer_types": ["linear_attention", "full_attention"],
             "num_experts": 0, "linear_num_key_heads": 2,
             "linear_num_value_heads": 4, "intermediate_size": 320},
            {"qkv": "16x768x256", "o": "16x256x256", "gate_up": "16x640x256", "down": "16x256x320",
             "in_proj_qkvz": "16x1536x256", "in_proj_ba": "16x8x256", "out": "16x256x512"},
        ),
        (  # experts are (G, K, N), and dense layers have a width of their own
            {"model_type": "llama4_text", "num_local_experts": 4, "intermediate_size_mlp": 640,
             "interleave_moe_layer_step": 2},
            ATTENTION | {"gate_up": "16x1280x256", "down": "16x256x640", "shared gate_up": "16x768x256",
                         "shared down": "16x256x384", "4 experts' gate_up": "16x768x256",
                         "4 experts' down": "16x256x384"},
        ),
        (
            {"model_type": "gpt_oss", "num_local_experts": 4},
            ATTENTION | {"4 experts' gate_up": "16x768x256", "4 experts' down": "16x256x384"},
        ),
    ],
    ids=["hybrid", "llama4", "gpt_oss"],
)  # fmt: skip
def test_shapes_come_from_the_model(listed, config, expected):
    assert listed(SMALL | config) == expected


def test_a_language_model_keeps_its_defaults_and_its_vision_tower_is_left_out(listed):
    found = listed({"model_type": "llava", "text_config": {"model_type": "llama", "num_hidden_layers": 1}})
    assert set(found.values()) == {"16x12288x4096", "16x4096x4096", "16x22016x4096", "16x4096x11008"}


@pytest.mark.parametrize("name", ["dense.json", "mixture.json"])
def test_usual_models_have_the_shapes_that_their_fields_give(listed, name):
    config = json.loads((Path(__file__).parents[1] / "tuning/data" / name).read_text()) | {
        "num_hidden_layers": 4
    }
    assert listed(config) == listed(config | {"model_type": "unknown_to_transformers"})
