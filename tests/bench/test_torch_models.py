"""The benchmarks of whole models, on tiny ones. Nothing here asserts a speed."""

# ruff: noqa: E402
import json
import runpy
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5")

from tests.support.torch_models import WIDTH, on_each_device
from tvm_fp8 import cli
from tvm_fp8.bench import figures, model

SIZES = {"hidden_size": WIDTH, "num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 64}


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    experts = {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}
    monkeypatch.setattr(model, "LLAMA_3_8B", model.LLAMA_3_8B | SIZES | {"intermediate_size": WIDTH})
    monkeypatch.setattr(model, "QWEN3_30B_A3B", model.QWEN3_30B_A3B | SIZES | experts)


def work(device):
    return model.Workload(device, tokens=8, context=8, backend="inductor" if device == "cuda" else "eager")


def run(path, wanted, modes=()):
    status = figures.report(wanted, modes, "a machine", path / "out.json")
    document = json.loads((path / "out.json").read_text())
    assert status == bool(document["failures"])
    assert all(
        x["ours"] > 0 and x["peer"] > 0 and 0 < x["error"] < 0.15 for x in document["results"].values()
    )
    return document["results"], document["failures"]


@on_each_device
@pytest.mark.parametrize("name", ["llama", pytest.param("qwen", marks=pytest.mark.exhaustive)])
def test_each_mode_gives_its_figure_and_a_failure_stops_no_other(tmp_path, capsys, device, name):
    wanted = model.figures(2, work(device))
    modes = [x.mode for x in wanted if x.mode.startswith(name)]
    results, failures = run(tmp_path, wanted, modes)
    assert [*failures] == (["llama-graph"] if (name, device) == ("llama", "cpu") else []), failures
    assert [*results] == [mode for mode in modes if mode not in failures]
    eager = results[f"{name}-eager"]
    assert eager["ratio"] == eager["peer"] / eager["ours"] and eager["met"] == (
        eager["ratio"] >= eager["goal"]
    )
    assert f"{eager['ratio']:.3f}" in capsys.readouterr().out
    if name == "qwen":
        assert 0.5 < results["qwen-memory"]["ratio"] < 0.51 and results["qwen-memory"]["met"]


def test_layers_share_their_compiled_code():
    """Past torch's limit on recompilation, the last layers of a peer would run eagerly."""
    peer, graphs = model.build(model.LLAMA_3_8B | {"num_hidden_layers": 3}, "cpu"), []
    with model.compiled(peer, lambda graph, _: graphs.append(graph) or graph), torch.no_grad():
        peer(model.random_tokens(peer, 8), use_cache=False)
    assert len(graphs) == 1 and "is_causal = True" in graphs[0].code


def test_a_wrong_model_is_not_timed(tmp_path, monkeypatch):
    def spoilt(twin):
        twin.model.layers[0].self_attn.o_proj.weight.neg_()
        return twin

    monkeypatch.setattr(model, "convert", spoilt)
    results, failures = run(tmp_path, model.figures(1, work("cpu")), ["llama-eager"])
    assert not results and "logits are wrong" in failures["llama-eager"]


@pytest.mark.exhaustive
@on_each_device
def test_the_llama_in_relax(tmp_path, monkeypatch, device):
    monkeypatch.setattr(sys, "path", [*sys.path])
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/relax_llama.py"))
    results, failures = run(tmp_path, script["figures"](2, work(device)))
    assert not failures and [*results] == ["relax-decode", "relax-prefill"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model gemm", "runs alone"),
        ("model --layers 0", "1 or more"),
        ("basic --layers 2", "is for `bench model`"),
        ("model --mode fast", "choose from llama-eager"),
    ],
)
def test_refusals(capsys, monkeypatch, line, message):
    monkeypatch.setattr("tvm_fp8.cli.bench._has_peers", lambda: True)
    assert cli.main(["bench", *line.split()]) == 1
    assert message in capsys.readouterr().err
