"""Times tutorials/llama, as Llama-3-8B with random weights. It needs an NVIDIA GPU, torch and transformers.

"Whole models" in docs/cli.md says what the figures are.
"""

import argparse
import functools
import sys
from pathlib import Path

import torch
import tvm
from tvm import relax

import tvm_fp8
from tvm_fp8 import timing
from tvm_fp8.bench import figures as table
from tvm_fp8.bench import model as models
from tvm_fp8.cli import doctor
from tvm_fp8.relax import packing

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tutorials/llama"))
import generate

COPIED_BYTES = {"cuda": 2**30, "cpu": 2**24}


class Function:
    """One function of the Llama in Relax, with the weights of a Llama of transformers."""

    def __init__(self, name, peer, capacity, device):
        whole, _ = generate.module(peer.config.to_dict(), capacity)
        for other in {"prefill", "decode"} - {name}:  # it would double the time to compile
            del whole[other]
        if name == "prefill":
            whole[name] = whole[name].with_attr("fp8.expected_rows", capacity)
        with tvm.transform.PassContext(config=generate.CUDA_GRAPHS):
            executable = tvm_fp8.compile(whole, tvm_fp8.target("llvm" if device == "cpu" else None))
        self.function = relax.VirtualMachine(executable, tvm.device(device))[name]
        self.tensors = parameters(packing.parameters(packing.unpacked(whole)[0][name]), peer)
        self.parameters = tvm.runtime.convert([tvm.runtime.from_dlpack(x) for x in self.tensors.values()])

    def on(self, tokens, start):
        """A call that gives their logits."""
        inputs = [tokens.flatten().int(), torch.tensor(start, dtype=torch.int32, device=tokens.device)]
        return functools.partial(self.function, *map(tvm.runtime.from_dlpack, inputs), self.parameters)


def parameters(wanted, peer):
    """They are quantized on the device. `convert_parameters` would take them all through the CPU."""
    state = {key.removeprefix("model.").replace(".", "_"): x for key, x in peer.state_dict().items()}
    found = {}
    for var in wanted:
        name, dtype = var.name.replace(".", "_"), getattr(torch, str(var.ty.dtype))
        parts = next(
            ([name.replace(x, y) for y in ys] for x, ys in generate.JOINED.items() if x in name), [name]
        )
        if name.endswith("_cache"):
            found[name] = torch.rand([*map(int, var.ty.shape.values)], device=peer.device).to(dtype)
        elif name not in found and dtype.itemsize == 1:
            weight = torch.cat([state[x] for x in parts])
            found[name], found[f"{name}_scale"] = tvm_fp8.quantize(weight, block=(128, 128))
        elif name not in found:
            found[name] = state[name]
    return found


def decode(peer, work):
    """In GB/s. A copy's bytes count once as they are read, and once as they are written."""
    ours, token = Function("decode", peer, work.context, work.device), models.random_tokens(peer, 1)
    error = models.checked(torch.from_dlpack(ours.on(token, 0)()), peer(token).logits[0])
    weights = sum(x.nbytes for name, x in ours.tensors.items() if not ("embed" in name or "_cache" in name))
    source, copy = torch.zeros((2, COPIED_BYTES[work.device] // 4), device=work.device)
    runs = {
        "ours": ours.on(token, work.context - 1),
        "memcpy": lambda: copy.copy_(source),
        "copy kernel": lambda: torch.neg(source, out=copy),
    }
    seconds = timing.compare({name: models.by_the_clock(run, 16, work.device) for name, run in runs.items()})
    return weights / seconds.pop("ours") / 1e9, 2 * source.nbytes / min(seconds.values()) / 1e9, error


def prefill(peer, work):
    tokens = models.random_tokens(peer, work.tokens)
    runs = {
        "ours": Function("prefill", peer, work.tokens, work.device).on(tokens, 0),
        "peer": lambda: peer(tokens, use_cache=False).logits[0],
    }
    with models.compiled(peer, work.backend), torch.no_grad():
        error = models.checked(torch.from_dlpack(runs["ours"]()), runs["peer"]())
        seconds = timing.compare({x: models.by_the_clock(run, 1, work.device) for x, run in runs.items()}, 3)
    return seconds["ours"] * 1e6, seconds["peer"] * 1e6, error


def figures(layers, work):
    peer = functools.cache(
        lambda: models.build(models.LLAMA_3_8B | {"num_hidden_layers": layers}, work.device)
    )
    return [
        table.Figure("relax-decode", layers, "GB/s", lambda: decode(peer(), work), 0.7),
        table.Figure("relax-prefill", layers, "µs", lambda: prefill(peer(), work), 0.6, at_most=True),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=models.LLAMA_3_8B["num_hidden_layers"])
    parser.add_argument("--mode", nargs="+", default=[], choices=["relax-decode", "relax-prefill"])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if options.layers < 1:
        parser.error("--layers must be 1 or more")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and torch built for CUDA")
    return table.report(
        figures(options.layers, models.Workload()), options.mode, doctor.machine(), options.json
    )


if __name__ == "__main__":
    sys.exit(main())
