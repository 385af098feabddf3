"""The Llama of tutorials/llama: its kernels, its CUDA graph, and its logits beside those of transformers."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_fp8
from tests.support.relax_modules import entries
from tvm_fp8.relax import pipeline

CAPACITY = 16
CONFIG = {
    "hidden_size": 192,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 64,
    "rms_norm_eps": 1e-5,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tutorials/llama")
    return importlib.import_module("generate")


def calls(function):
    values = [x.value for block in function.body.blocks for x in block.bindings]
    return [x for x in values if isinstance(x, relax.Call)]


def kernels(function):
    return [
        x.op.name_hint.rstrip("0123456789") for x in calls(function) if isinstance(x.op, tvm.ir.GlobalVar)
    ]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_decode_step_is_one_graph_of_a_few_kernels_a_layer(generate):
    mod, _ = generate.module(CONFIG, CAPACITY)
    del mod["prefill"]
    with tvm.transform.PassContext(config=generate.CUDA_GRAPHS):
        lowered, ptx = pipeline.scheduled(mod, tvm_fp8.target("sm_90a")), tvm_fp8.assembly(mod, "sm_90a")
    assert lowered["decode"].script().count("cuda_graph.run_or_capture") == 1
    # These read the caller's tensors or write a new one, whose addresses change.
    assert kernels(lowered["decode"]) == ["take", "lengths_and_rope", "fp8_gemm"]

    attention = ["fp8_append", "fp8_attention", "fp8_merge"]
    layer = ["fp8_quantize", "fp8_gemm", *attention, *["fp8_quantize", "fp8_gemm"] * 2, "fp8_gemm"]
    assert kernels(lowered["decode_cuda_graph_capture"]) == [*layer, *layer, "rms_norm"]
    # Each is one kernel. The layers share theirs, and both norms of a layer share one.
    assert len(entries(ptx)) == len(layer) - 1 + len(
        ["take", "lengths", "cos", "sin", "rms_norm", "fp8_gemm"]
    )
    assert ".f32.e4m3.e4m3" in ptx


@pytest.mark.parametrize(
    ("fp8", "fp8_cache", "dtype", "target", "tolerance"),
    [
        (True, False, "float32", "llvm", 1e-4),
        pytest.param(False, False, "bfloat16", "llvm", 0.08, marks=pytest.mark.exhaustive),
        pytest.param(False, False, "bfloat16", "cuda", 0.08, marks=pytest.mark.gpu),
        # The oracle's cache is exact, and roundings to bfloat16 send many values to another code than its.
        pytest.param(True, True, "bfloat16", "llvm", 0.6, marks=pytest.mark.exhaustive),
        pytest.param(True, True, "bfloat16", "cuda", 0.6, marks=pytest.mark.gpu),
    ],
)
def test_its_logits_are_those_of_torch(generate, tmp_path, fp8, fp8_cache, dtype, target, tolerance):
    """The tolerance is in standard deviations of the logits."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(14)  # with which no activation lies so near a tie that float32 could round it otherwise
    options = {"tie_word_embeddings": True, "rope_parameters": LLAMA_3} if fp8 else {}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**CONFIG, **options, initializer_range=0.08)
    )
    for name, weight in model.named_parameters():
        weight.data = (weight.data.uniform_(0.5, 1.5) if "norm" in name else weight.data).bfloat16()
    model.save_pretrained(tmp_path)
    tokens = torch.randint(64, (CAPACITY,)).tolist()
    if fp8:
        importlib.import_module("tests.support.torch_rounding").in_fp8(
            model, ["lm_head"], generate.JOINED.values()
        )
    expected = model.double()(torch.tensor([tokens])).logits[0].detach().numpy()

    session = generate.Session(tmp_path, CAPACITY, fp8, dtype, target, fp8_cache)
    parts = [tokens[:9], tokens[9:10], tokens[10:11], tokens[11:-1], tokens[-1:]]
    logits = np.concatenate([session.feed(part) for part in parts])
    np.testing.assert_allclose(logits, expected, atol=tolerance * expected.std())
    with pytest.raises(ValueError, match="room for 0 tokens"):
        session.feed([1])

    losses = np.logaddexp.reduce(expected[:-1], 1) - expected[range(CAPACITY - 1), tokens[1:]]
    assert np.log(session.perplexity(tokens)) == pytest.approx(losses.mean(), abs=tolerance)
