"""Whole models of transformers after `convert`, beside themselves in bfloat16, in the same mode."""

import contextlib
import copy
import functools
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import timing
from ..errors import Error
from ..torch.conversion import convert
from .figures import Figure

# The fields of their published configs that are not transformers' defaults.
LLAMA_3_8B: dict[str, Any] = {
    "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0, "max_position_embeddings": 8192,
}  # fmt: skip
QWEN3_30B_A3B: dict[str, Any] = {
    "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936,
    "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "rope_theta": 1000000.0,
}  # fmt: skip
_QWEN_LAYERS = 4  # all of them would not fit in 80 GB twice
_TOLERANCE = 0.3  # of the logits' root mean square. Layers that give garbage are off by twice as much or more
_ATTENTION = "causal_sdpa"


@dataclass(frozen=True)
class Workload:
    device: str = "cuda"
    tokens: int = 4096  # of a prefill
    context: int = 1024  # in the cache, at a decode step
    backend: str = "inductor"


def figures(layers: int | None, work: Workload = Workload()) -> list[Figure]:
    held: dict[str, tuple[Any, Any]] = {}

    def figure(mode: str, config: Any, depth: int, measure: Any, goal: float, **options: Any) -> Figure:
        def measured() -> tuple[float, float, float]:
            if config["model_type"] not in held:
                held.clear()
                gc.collect()
                peer = build(config | {"num_hidden_layers": depth}, work.device)
                held[config["model_type"]] = convert(copy.deepcopy(peer)), peer
            with torch.no_grad():
                return measure(held[config["model_type"]], work)  # type: ignore[no-any-return]

        return Figure(
            mode, depth, measure=measured, goal=goal, **options or {"unit": "µs", "is_speedup": True}
        )

    llama = LLAMA_3_8B, layers or LLAMA_3_8B["num_hidden_layers"]
    qwen = QWEN3_30B_A3B, layers or _QWEN_LAYERS
    return [
        figure("llama-eager", *llama, _decode, 1.0),
        figure("llama-graph", *llama, functools.partial(_decode, graphed=True), 1.5),
        figure("llama-compiled", *llama, _compiled_prefill, 1.6),
        figure("qwen-memory", *qwen, _memory, 0.55, unit="MB", at_most=True),
        figure("qwen-eager", *qwen, _prefill, 1.4),
        figure("qwen-compiled", *qwen, _compiled_prefill, 1.4),
    ]


def build(fields: dict[str, Any], device: str) -> Any:
    """In bfloat16, with random weights."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Under a name of its own it gets no mask. When traced, "sdpa" gets one, and loses FlashAttention.
    transformers.AttentionInterface.register(_ATTENTION, sdpa_attention_forward)
    options = {"experts_implementation": "grouped_mm"} if "num_experts" in fields else {}
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**fields),
            dtype=torch.bfloat16,
            attn_implementation=_ATTENTION,
            **options,
        )
    model.eval().requires_grad_(False)
    # Random layers amplify rounding until no check can tell it from a fault. An embedding as large as their
    # sum damps that, and changes no kernel's work.
    sums: list[Tensor] = []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: sums.append(inputs[0])):
        model.model(random_tokens(model, 16), use_cache=False)
    model.model.embed_tokens.weight.normal_(std=float(sums[0].float().std()))
    return model


def random_tokens(model: Any, count: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (1, count), device=model.device)


@contextlib.contextmanager
def compiled(model: Any, backend: str) -> Iterator[None]:
    """A layer at a time: they share their code, so that 32 compile as soon as one."""
    for layer in model.model.layers:
        layer.forward = torch.compile(layer.forward, backend=backend, dynamic=False)
    try:
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):  # else the rest would run eagerly
            yield
    finally:
        for layer in model.model.layers:
            del layer.forward
        torch.compiler.reset()


def checked(logits: Tensor, expected: Tensor) -> float:
    error = float((logits.float() - expected.float()).norm() / expected.float().norm())
    if not error <= _TOLERANCE:
        raise Error(f"the logits are wrong by {error:.2g} of their root mean square")
    return error


def by_the_clock(run: timing.Launch, count: int, device: str) -> timing.Replay:
    """The host's time counts, as it does for a user."""
    wait = torch.get_device_module(device).synchronize

    def replay() -> Callable[[], float]:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            run()
        wait()
        seconds = (time.perf_counter() - start) / count
        return lambda: seconds

    return replay


def _compared(
    runs: list[Any], replay: Callable[[timing.Launch], timing.Replay]
) -> tuple[float, float, float]:
    error = checked(*(run() for run in runs))
    seconds = timing.compare({"ours": replay(runs[0]), "peer": replay(runs[1])})
    return seconds["ours"] * 1e6, seconds["peer"] * 1e6, error


def _decode(models: Any, work: Workload, graphed: bool = False) -> tuple[float, float, float]:
    if graphed and work.device != "cuda":
        raise Error("a CUDA graph needs an NVIDIA GPU: choose another mode")
    token, peer = random_tokens(models[1], 1), models[1]
    cache = peer.model(random_tokens(peer, work.context), use_cache=True).past_key_values

    def step(model: Any) -> Tensor:
        own = copy.copy(cache)  # a step puts longer tensors in its cache, and must leave the next the same
        own.layers = [copy.copy(layer) for layer in cache.layers]
        return model(token, past_key_values=own, use_cache=True).logits

    def replay(run: timing.Launch) -> timing.Replay:
        return timing.torch_replay([run] * 4) if graphed else by_the_clock(run, 4, work.device)

    return _compared([functools.partial(step, model) for model in models], replay)


def _prefill(models: Any, work: Workload) -> tuple[float, float, float]:
    tokens = random_tokens(models[1], work.tokens)
    runs = [lambda model=model: model(tokens, use_cache=False, logits_to_keep=1).logits for model in models]
    return _compared(runs, lambda run: by_the_clock(run, 1, work.device))


def _compiled_prefill(models: Any, work: Workload) -> tuple[float, float, float]:
    with compiled(models[0], work.backend), compiled(models[1], work.backend):
        return _prefill(models, work)


def _memory(models: Any, work: Workload) -> tuple[float, float, float]:
    tokens = random_tokens(models[1], work.tokens)
    error = checked(*(x(tokens, use_cache=False, logits_to_keep=1).logits for x in models))
    ours, peer = (
        sum(x.nbytes for x in (*y.parameters(), *y.buffers())) for y in (x.model.layers for x in models)
    )
    return ours / 1e6, peer / 1e6, error
