"""Takes a float model in Relax to FP8, runs it for two batch sizes, and exports it."""

import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend import nn

import tvm_fp8

WIDTH, BLOCK = 256, (128, 128)


class Layer(nn.Module):
    def __init__(self):
        self.dense = nn.Linear(WIDTH, WIDTH)

    def main(self, x):
        return x + nn.op.relu(self.dense(x))


mod, _ = Layer().export_tvm({"main": {"x": nn.spec.Tensor(["batch", WIDTH], "float32")}})

# The weight's parameter becomes two: FP8 values, and their scales.
mod = tvm_fp8.relax.QuantizeLinears(BLOCK)(mod)
print("parameters:", *(x.name for x in mod["main"].params))

# `export` builds as `tvm_fp8.compile(mod)` does: one kernel quantizes x, and one does all the rest.
device = tvm.cuda() if tvm_fp8.target().kind.name == "cuda" else tvm.cpu()
with tempfile.TemporaryDirectory() as folder:
    tvm_fp8.export(mod, Path(folder, "layer.so"))
    machine = relax.VirtualMachine(tvm.runtime.load_module(f"{folder}/layer.so"), device)

rng = np.random.default_rng(0)
weight, bias = rng.standard_normal((WIDTH, WIDTH), "float32") / 16, rng.standard_normal(WIDTH, "float32")
parameters = tvm_fp8.relax.convert_parameters(mod, {"dense.weight": weight, "dense.bias": bias}, device)
for batch in (3, 300):
    x = rng.standard_normal((batch, WIDTH), "float32")
    y = machine["main"](tvm.runtime.tensor(x, device), *parameters).numpy()
    expected = x + np.maximum(x @ weight.T + bias, 0)
    error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    print(f"batch {batch} on {device}: {error:.1%} from float32")
    assert error < 0.04
