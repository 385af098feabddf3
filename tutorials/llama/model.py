"""Llama in `relax.frontend.nn`, in floats but for its cache. Its names are those of transformers."""

import functools
import math

import numpy as np
from tvm import relax, te, tirx
from tvm.relax.frontend import nn

PAGE = 128  # tokens
# One GEMM serves the projections that read one input, so their weights lie one below the other.
JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Attention(nn.Module):
    def __init__(self, config, cache, dtype):
        width, heads, d = config["hidden_size"], config["num_attention_heads"], head_size(config)
        kv_heads = config.get("num_key_value_heads") or heads
        self.all_heads, self.d = heads + 2 * kv_heads, d
        self.qkv_proj = nn.Linear(width, self.all_heads * d, bias=False, dtype=dtype)
        self.attend = cache(kv_heads, d)
        self.o_proj = nn.Linear(heads * d, width, bias=False, dtype=dtype)

    def forward(self, x, place):
        qkv = nn.op.reshape(self.qkv_proj(x), (1, x.shape[0], self.all_heads, self.d))
        return self.o_proj(nn.op.reshape(self.attend(qkv, *place), (x.shape[0], self.o_proj.in_features)))


class MLP(nn.Module):
    def __init__(self, config, dtype):
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.gate_up_proj = nn.Linear(width, 2 * hidden, bias=False, dtype=dtype)
        self.down_proj = nn.Linear(hidden, width, bias=False, dtype=dtype)

    def forward(self, x):
        gate, up = nn.op.split(self.gate_up_proj(x), 2, axis=-1)
        return self.down_proj(nn.op.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, config, cache, dtype):
        self.input_layernorm, self.self_attn = norm(config, dtype), Attention(config, cache, dtype)
        self.post_attention_layernorm, self.mlp = norm(config, dtype), MLP(config, dtype)

    def forward(self, x, place):
        x = x + self.self_attn(self.input_layernorm(x), place)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """`cache_class` makes a layer's cache from (pages, page size, key heads, head size)."""

    def __init__(self, config, capacity, dtype, cache_class):
        for key, only in {"model_type": "llama", "hidden_act": "silu"}.items():
            if config.get(key, only) != only:
                raise ValueError(f"this model's {key} is {config[key]}: use one with {only}")
        for key in ("attention_bias", "mlp_bias", "quantization_config"):
            if config.get(key):
                raise ValueError(f"this model has {key}: use one without")
        width, vocabulary = config["hidden_size"], config["vocab_size"]
        self.frequencies, self.pages = rope_frequencies(config), math.ceil(capacity / PAGE)
        cache = functools.partial(cache_class, self.pages, PAGE)
        self.embed_tokens = nn.Embedding(vocabulary, width, dtype)
        self.layers = nn.ModuleList([Layer(config, cache, dtype) for _ in range(config["num_hidden_layers"])])
        self.norm = norm(config, dtype)
        self.lm_head = nn.Linear(width, vocabulary, bias=False, dtype=dtype, out_dtype="float32")
        if config.get("tie_word_embeddings"):
            self.lm_head.weight = self.embed_tokens.weight

    def prefill(self, tokens, start):
        """The logits after each of these tokens, the first of which is at the position `start`."""
        x = nn.wrap_nested(
            relax.op.take(self.embed_tokens.weight._expr, tokens._expr, 0, "clip"), "embedding"
        )
        page_table = nn.Tensor.from_const(np.arange(self.pages, dtype="int32")[None])  # of one sequence
        inputs = [tokens, start, nn.Tensor.from_const(self.frequencies)]
        lengths, *rope = nn.op.tensor_expr_op(lengths_and_rope, "lengths_and_rope", inputs)
        place = page_table, lengths, rope
        for layer in self.layers:
            x = layer(x, place)
        return self.lm_head(self.norm(x))

    decode = prefill  # for one token, so that every shape is static

    def export(self):
        def inputs(tokens):
            return {"tokens": nn.spec.Tensor([tokens], "int32"), "start": nn.spec.Tensor([], "int32")}

        options = {"$": {"param_mode": "packed", "effect_mode": "none"}}
        return self.export_tvm({"prefill": inputs("n") | options, "decode": inputs(1) | options})


def lengths_and_rope(tokens, start, frequencies):
    """The sequence's new length, and each new token's cosines and sines. All layers share them."""
    count, shape = tokens.shape[0], (1, *tokens.shape, *frequencies.shape)

    def table(function):
        return te.compute(shape, lambda _, i, j: function((start() + i).astype("float32") * frequencies[j]))

    return [te.compute((1,), lambda _: start() + count.astype("int32")), table(tirx.cos), table(tirx.sin)]


def norm(config, dtype):
    return nn.RMSNorm(config["hidden_size"], -1, config["rms_norm_eps"], bias=False, dtype=dtype)


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def rope_frequencies(config):
    """In radians a position. Llama 3.1 slows the low ones, for a longer context."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta, d = rope.get("rope_theta") or config.get("rope_theta", 10000), head_size(config)
    frequencies = float(theta) ** -(np.arange(0, d, 2) / d)
    kind = rope.get("rope_type") or rope.get("type", "default")
    if kind == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        limits = [rope["low_freq_factor"], rope["high_freq_factor"]]
        frequencies *= np.interp(turns, limits, [1 / rope["factor"], 1])
    elif kind != "default":
        raise ValueError(f"this model's RoPE is of type {kind}: use one with default or llama3")
    return frequencies.astype("float32")
