"""Generates text with a Llama from Hugging Face, in FP8, on the GPU if there is one.

By default it downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB). It needs no torch, only
`pip install huggingface_hub safetensors tokenizers`.
"""

import argparse
import functools
import json
from pathlib import Path

import numpy as np
import tvm
from attention import PlainCache
from model import JOINED, Llama
from tvm import relax

import tvm_fp8

PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
CUDA_GRAPHS = {"relax.backend.use_cuda_graph": True}


def module(config, capacity, fp8=True, dtype="bfloat16", fp8_cache=None):
    """The Relax module, and the float model's parameters. By default the cache is as `fp8` says."""
    in_fp8 = fp8 if fp8_cache is None else fp8_cache
    cache_class = tvm_fp8.relax.KVCache if in_fp8 else functools.partial(PlainCache, dtype=dtype)
    mod, parameters = Llama(config, capacity, dtype, cache_class).export()
    mod["prefill"] = mod["prefill"].with_attr("fp8.expected_rows", capacity // 2)  # one plan compiles soonest
    return tvm_fp8.relax.QuantizeLinears()(mod) if fp8 else mod, parameters


def read_weights(folder):
    from safetensors.numpy import load_file

    files = sorted(folder.glob("*.safetensors"))
    weights = {name.removeprefix("model."): x for file in files for name, x in load_file(file).items()}
    for joined, parts in JOINED.items():
        for name in [x for x in weights if f".{parts[0]}." in x]:
            pieces = [weights.pop(name.replace(parts[0], part)) for part in parts]
            weights[name.replace(parts[0], joined)] = np.concatenate(pieces)
    return weights


class Session:
    """A compiled model, and the tokens in its cache."""

    def __init__(self, folder, capacity, fp8=True, dtype="bfloat16", target=None, fp8_cache=None):
        self.config, self.capacity, self.length = (
            json.loads((folder / "config.json").read_text()),
            capacity,
            0,
        )
        mod, parameters = module(self.config, capacity, fp8, dtype, fp8_cache)
        target = tvm_fp8.target(target)
        self.device = tvm.cuda() if target.kind.name == "cuda" else tvm.cpu()
        with tvm.transform.PassContext(config=CUDA_GRAPHS):  # a CPU's pipeline ignores it
            self.machine = relax.VirtualMachine(tvm_fp8.compile(mod, target), self.device)
        caches = {name: np.zeros(x.shape, x.dtype) for name, x in parameters if name.endswith("_cache")}
        self.parameters = tvm_fp8.relax.convert_parameters(mod, read_weights(folder) | caches, self.device)

    def feed(self, tokens):
        """Appends tokens to the cache, and gives the logits after each."""
        if not 0 < len(tokens) <= self.capacity - self.length:
            raise ValueError(
                f"the cache has room for {self.capacity - self.length} tokens, not {len(tokens)}"
            )
        inputs = [tvm.runtime.tensor(np.array(x, "int32"), self.device) for x in (tokens, self.length)]
        self.length += len(tokens)
        return self.machine["decode" if len(tokens) == 1 else "prefill"](*inputs, *self.parameters).numpy()

    def generate(self, tokens, most):
        """Greedily, up to the end of the text."""
        for _ in range(most):
            tokens = [int(self.feed(tokens)[-1].argmax())]
            if np.isin(tokens[0], self.config.get("eos_token_id")):
                return
            yield tokens[0]

    def perplexity(self, tokens):
        """In windows that fill the cache, each of which starts afresh."""
        losses = []
        for start in range(0, len(tokens) - 1, self.capacity):
            window, self.length = tokens[start : start + self.capacity + 1], 0
            logits = self.feed(window[:-1])
            losses += [
                np.logaddexp.reduce(x, dtype="float64") - x[y]
                for x, y in zip(logits, window[1:], strict=True)
            ]
        return np.exp(np.mean(losses))


def main(arguments=None):
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
    parser.add_argument("--prompt", default=PROMPT, help="in the model's own chat format")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--capacity", type=int, default=256, help="the tokens that the cache holds")
    parser.add_argument("--bfloat16", action="store_true", help="do not quantize")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="score this text instead")
    options = parser.parse_args(arguments)

    folder = Path(options.model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    session = Session(folder, options.capacity, not options.bfloat16)
    if options.perplexity:
        tokens = tokenizer.encode(options.perplexity.read_text()).ids
        print(f"perplexity of {len(tokens)} tokens: {session.perplexity(tokens):.3f}")
    else:
        print(tokenizer.decode([*session.generate(tokenizer.encode(options.prompt).ids, options.tokens)]))


if __name__ == "__main__":
    main()
