"""The shapes that `tvm-fp8 tune` reads from its arguments and from a config.json."""

import json
from pathlib import Path

import pytest

from tvm_fp8 import cli
from tvm_fp8.bench.shapes import GROUPS

DATA = Path(__file__).parent / "data"
DENSE = json.loads((DATA / "dense.json").read_text())
DENSE_LAYERS = {"6144x4096", "4096x4096", "28672x4096", "4096x14336"}


@pytest.fixture
def listed(capsys):
    def run(*arguments):
        assert cli.main(["tune", *map(str, arguments), "--list", "--target", "sm_90a"]) == 0
        return [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize(
    ("text", "layers"),
    [
        (json.dumps(DENSE).encode("utf-16"), DENSE_LAYERS),
        (
            json.dumps({"text_config": DENSE, "vision_config": {"hidden_size": 3}}).encode("utf-8-sig"),
            DENSE_LAYERS,
        ),
        (
            json.dumps(DENSE | {"head_dim": 256}).encode(),
            {"12288x4096", "4096x8192", "28672x4096", "4096x14336"},
        ),
        (
            b'{"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_inner": null}',
            {"2304x768", "768x768", "3072x768", "768x3072"},
        ),
    ],
    ids=["utf-16", "multimodal", "head_dim", "gpt2"],
)
def test_a_dense_models_layers(listed, tmp_path, text, layers):
    (tmp_path / "config.json").write_bytes(text)
    found = listed(tmp_path, "--rows", 3, 1000)
    assert {(mode, shape) for mode, shape, _ in found} == {
        ("precise", f"{m}x{x}") for x in layers for m in (16, 1024)
    }


def test_a_mixture_with_latent_attention_and_block_scales(listed):
    found = listed(DATA / "mixture.json", "--rows", 4096)
    shapes = {name: shape for _, shape, name in found}
    assert {mode for mode, *_ in found} == {"block"}
    assert [shapes[x] for x in ("qkv_a", "q_b", "kv_b", "o", "shared down", "256 experts' gate_up")] == [
        "4096x2112x7168", "4096x24576x1536", "4096x32768x512", "4096x7168x16384", "4096x7168x2048",
        "128x4096x7168",
    ]  # fmt: skip


def test_shapes_of_one_bucket_are_one_kernel(listed):
    assert listed("1x64x128", "16x64x128", "--mode", "fast", "block") == [
        ["fast", "16x64x128"],
        ["block", "16x64x128"],
    ]
    assert len(listed("benchmark")) == sum(map(len, GROUPS.values()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        ("[]", "holds one JSON object"),
        ('{"hidden_size": 64, "hidden_size": 32}', "gives hidden_size twice"),
        (json.dumps(DENSE | {"hidden_size": None}), "gives no hidden_size"),
        (json.dumps(DENSE | {"intermediate_size": "14336"}), "intermediate_size in"),
        (json.dumps(DENSE | {"num_attention_heads": 0}), "not a positive whole number"),
        (json.dumps(DENSE | {"num_attention_heads": 33}), "do not divide"),
    ],
    ids=range(7),
)
def test_a_bad_config_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "config.json").write_text(text)
    assert cli.main(["tune", str(tmp_path), "--list"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["64x64"], "is not MxNxK"),
        (["absent.json"], "cannot read absent.json"),
        (["1x1x1", "--rows", "4"], "a shape has its own M"),
        (["1x1x1", "--farm", "anything"], "--farm needs --target"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, message):
    assert cli.main(["tune", *arguments]) == 1
    assert message in capsys.readouterr().err
