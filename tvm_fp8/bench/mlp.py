"""A gated MLP block, quantization included, through torch and through Relax, beside torch in bfloat16."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn

from ..api.compile import compile
from ..ops.quantize import quantize
from ..ops.weights import SQUARE
from ..relax.linears import QuantizeLinears
from ..torch.conversion import convert
from .case import Candidate, Case, Setup
from .shapes import Shapes
from .tensors import DEVICE, normal

_LLAMA_3_8B = [(4096, 14336, 4096), (16, 14336, 4096)]
_TOLERANCE = 0.12  # against bfloat16: the input, the weights and the hidden values are each rounded to e4m3
_DECODE_ROWS = 128


def cases(chosen: Shapes) -> list[Case]:
    """N is the hidden width, and K the model's."""
    return [
        Case("mlp", mode, "decode" if shape[0] <= _DECODE_ROWS else "prefill", shape)
        for mode in _THROUGH
        for shape in chosen or _LLAMA_3_8B
    ]


def setup(case: Case) -> Setup:
    m, hidden, width = case.shape
    block = _TorchBlock(hidden, width).requires_grad_(False)
    return Setup(
        operands=lambda: normal((m, width)),
        expected=lambda x: block(x).float(),
        ours=_THROUGH[case.mode](block),
        peers={"torch bfloat16": Candidate(block)},
        flops=6 * m * hidden * width,
        nbytes=3 * hidden * width + 4 * m * width,
        tolerance=_TOLERANCE,
    )


class _TorchBlock(torch.nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        linear = functools.partial(torch.nn.Linear, bias=False, device=DEVICE, dtype=torch.bfloat16)
        self.gate, self.up, self.down = linear(width, hidden), linear(width, hidden), linear(hidden, width)

    def forward(self, x: Any) -> Any:
        return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


class _RelaxBlock(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False, dtype="bfloat16")
        self.down = nn.Linear(hidden, width, bias=False, dtype="bfloat16")

    def main(self, x: Any) -> Any:
        gate, up = nn.op.split(self.gate_up(x), 2, axis=-1)
        return self.down(nn.op.silu(gate) * up)


def relax_module(hidden: int, width: int) -> tvm.IRModule:
    """One module serves every M."""
    mod, _ = _RelaxBlock(hidden, width).export_tvm({"main": {"x": nn.spec.Tensor(["m", width], "bfloat16")}})
    return QuantizeLinears()(mod)  # type: ignore[operator]


@functools.cache
def _machine(hidden: int, width: int) -> Any:
    return relax.VirtualMachine(compile(relax_module(hidden, width)), tvm.cuda())


def _through_relax(block: _TorchBlock) -> Candidate:
    main = _machine(*block.gate.weight.shape)["main"]
    floats = torch.cat([block.gate.weight, block.up.weight]), block.down.weight
    weights = [tvm_ffi.from_dlpack(part) for x in floats for part in quantize(x, block=SQUARE)]

    def run(x: Any) -> Any:
        with tvm_ffi.use_torch_stream():
            return main(tvm_ffi.from_dlpack(x), *weights)

    return Candidate(run, lambda _, y: torch.from_dlpack(y))


def _through_torch(block: _TorchBlock) -> Candidate:
    return Candidate(convert(torch.nn.Sequential(copy.deepcopy(block))))


_THROUGH: dict[str, Callable[[_TorchBlock], Candidate]] = {"torch": _through_torch, "relax": _through_relax}
