"""The (N, K) of a transformer's linear layers, from its Hugging Face config.json.

Where transformers knows the model, they come from the model itself. Otherwise the usual fields tell.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import Error

_INSTEAD = "give the shapes as MxNxK instead"
_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config")  # where multimodal models keep theirs
_SYNONYMS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "num_experts": ("n_routed_experts", "num_local_experts"),
    "num_experts_per_tok": ("top_k_experts", "moe_topk", "moe_top_k", "moe_k", "num_selected_experts"),
}
# Models whose feed-forward layer has no gate. Its width is four times the hidden size, unless they say.
_UNGATED = (
    "arcee", "bert", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "nemotron", "opt",
    "phi", "roberta", "starcoder2",
)  # fmt: skip


class Model:
    def __init__(self, path: Path) -> None:
        self.path = path / "config.json" if path.is_dir() else path
        try:
            whole = json.loads(self.path.read_bytes(), object_pairs_hook=self._without_repeats)
        except OSError as error:
            raise Error(f"cannot read {self.path} ({error.strerror}): name a config.json, or MxNxK") from None
        except ValueError as error:
            raise Error(
                f"{self.path} is not JSON ({error}): use the model's config.json as it came"
            ) from None
        if not isinstance(whole, dict):
            raise Error(f"{self.path} is not a model's config.json, which holds one JSON object")
        inner: Any = next((whole[key] for key in _LANGUAGE_MODELS if isinstance(whole.get(key), dict)), {})
        self.fields = whole | inner
        self.built = self._built(whole, inner)
        if self.built:
            self.fields = self.built.fields | self.fields
            self.fields["num_experts_per_tok"] = self.size("num_experts_per_tok", 0) or 1

    @property
    def has_block_scales(self) -> bool:
        quantization = self.fields.get("quantization_config")
        return isinstance(quantization, dict) and quantization.get("weight_block_size") == [128, 128]

    def layers(self) -> dict[str, tuple[int, int]]:
        """Projections that share an input are fused, as serving engines do. The vocabulary's is left out."""
        if self.built:
            return dict(self.built.dense)
        hidden = self.size("hidden_size")
        layers = self._latent_attention(hidden) if self.size("kv_lora_rank", 0) else self._attention(hidden)
        gated = self.fields.get("model_type") not in _UNGATED
        routed = self.size("num_experts", 0) > 1
        # A mixture's only width is its experts'. If it gives theirs apart, it may have dense layers too.
        dense = not routed or self.size("first_k_dense_replace", 0) or self.fields.get("mlp_only_layers")
        widths = {
            "": self.size("intermediate_size", None if gated else 4 * hidden) if dense else 0,
            "shared ": self.size("shared_expert_intermediate_size", 0)
            or self.size("n_shared_experts", 0) * self.size("moe_intermediate_size", 0),
        }
        for name, width in widths.items():
            if width:
                layers[f"{name}{'gate_up' if gated else 'up'}"] = (width * (1 + gated), hidden)
                layers[f"{name}down"] = (hidden, width)
        return layers

    def experts(self) -> tuple[int, dict[str, tuple[int, int]]]:
        """How many routed experts a layer has, and each one's projections."""
        if self.built:
            return self.built.count, {f"experts' {name}": x for name, x in self.built.experts.items()}
        if (count := self.size("num_experts", 0)) <= 1:
            return 0, {}
        hidden, width = self.size("hidden_size"), self.size("moe_intermediate_size", 0)
        width = width or self.size("intermediate_size")
        return count, {"experts' gate_up": (2 * width, hidden), "experts' down": (hidden, width)}

    def size(self, key: str, default: int | None = None) -> int:
        name = next((x for x in (key, *_SYNONYMS.get(key, ())) if self.fields.get(x) is not None), None)
        if name is None:
            if default is None:
                raise Error(f"{self.path} gives no {key}: {_INSTEAD}")
            return default
        value = self.fields[name]
        if type(value) not in (int, float) or not int(default != 0) <= value < 2**31 or value % 1:
            raise Error(
                f"{name} in {self.path} is {value!r}, not a positive whole number: fix it, or {_INSTEAD}"
            )
        return int(value)

    def _built(self, *configs: dict[str, Any]) -> Any:
        if not (find_spec("torch") and find_spec("transformers")):
            return None
        from . import meta_model

        try:
            return next((meta_model.layers_of(x) for x in configs if meta_model.knows(x)), None)
        except Exception as error:  # a model's code raises what it pleases
            reason = " ".join(str(error).split())
            print(
                f"transformers cannot build {self.path} ({reason}); its fields are read instead",
                file=sys.stderr,
            )
            return None

    def _attention(self, hidden: int) -> dict[str, tuple[int, int]]:
        heads = self.size("num_attention_heads")
        if not (width := self.size("head_dim", 0)) and hidden % heads:
            raise Error(
                f"{self.path} gives no head_dim, and {heads} heads do not divide {hidden}: {_INSTEAD}"
            )
        width = width or hidden // heads
        shared = 1 if self.fields.get("multi_query") else heads
        if self.fields.get("new_decoder_architecture"):
            shared = self.size("num_kv_heads", heads)
        shared = self.size("num_key_value_heads", shared)
        return {"qkv": ((heads + 2 * shared) * width, hidden), "o": (hidden, heads * width)}

    def _latent_attention(self, hidden: int) -> dict[str, tuple[int, int]]:
        """As in DeepSeek-V2 and V3."""
        heads, latent, query = (
            self.size("num_attention_heads"),
            self.size("kv_lora_rank"),
            self.size("q_lora_rank", 0),
        )
        plain, rotary, value = map(self.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        return {
            "qkv_a" if query else "kv_a": (query + latent + rotary, hidden),
            "q_b" if query else "q": (heads * (plain + rotary), query or hidden),
            "kv_b": (heads * (plain + value), latent),
            "o": (hidden, heads * value),
        }

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if repeated := [key for key, value in pairs if fields[key] is not value and fields[key] != value]:
            raise Error(f"{self.path} gives {repeated[0]} twice, with different values: remove one")
        return fields
