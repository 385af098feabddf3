"""Unscheduled elementwise functions on 1 GiB of FP8, beside torch and a copy of as many bytes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tvm import te

from ..api.compile import compile
from ..hardware.formats import E4M3
from ..hardware.targets import local_gpu
from .case import Candidate, Case, Setup
from .shapes import Shapes
from .tensors import DEVICE, normal

_ELEMENTS = 2**30
_FP8, _BF16 = torch.float8_e4m3fn, torch.bfloat16


@dataclass(frozen=True)
class _Operation:
    inputs: tuple[torch.dtype, ...]
    output: torch.dtype
    ours: Callable[..., Any]  # on TIR elements
    peer: Callable[..., Any]  # on torch tensors, before they are cast to `output`


_OPERATIONS = {
    # torch has no FP8 arithmetic; float16 is the narrowest type whose sum rounds like the exact one.
    "add": _Operation((_FP8, _FP8), _FP8, lambda a, b: a + b, lambda a, b: a.half() + b.half()),
    "narrow": _Operation((_BF16,), _FP8, lambda x: x.astype(E4M3.dtype), lambda x: x),
    "widen": _Operation((_FP8,), _BF16, lambda x: x.astype("bfloat16"), lambda x: x),
}


def cases(chosen: Shapes) -> list[Case]:
    """A chosen shape stands for M × K elements. A case's group names its peers."""
    sizes = [m * k for m, _, k in chosen] or [_ELEMENTS]
    return [
        Case("convert", mode, peer, (n,)) for mode in _OPERATIONS for peer in ("copy", "torch") for n in sizes
    ]


def setup(case: Case) -> Setup:
    operation, size = _OPERATIONS[case.mode], math.prod(case.shape)
    nbytes = size * sum(dtype.itemsize for dtype in (*operation.inputs, operation.output))

    def operands() -> list[torch.Tensor]:
        inputs = [normal((size,)).to(dtype) for dtype in operation.inputs]
        return [*inputs, torch.zeros(size, dtype=operation.output, device=DEVICE)]

    def ours(tensors: list[torch.Tensor]) -> None:
        _kernel(case.mode, size)(*tensors)

    def with_torch(tensors: list[torch.Tensor]) -> None:
        tensors[-1].copy_(operation.peer(*tensors[:-1]))

    def result(tensors: list[torch.Tensor], _: None) -> torch.Tensor:
        return tensors[-1].float()

    @functools.cache
    def halves() -> torch.Tensor:
        return torch.zeros((2, max(nbytes // 8, 1)), dtype=torch.float32, device=DEVICE)

    peers = {
        "copy": {
            "memcpy": Candidate(lambda _: halves()[1].copy_(halves()[0]), None),
            # In a graph, a large memcpy is a fifth slower than a kernel that moves the same bytes.
            "copy kernel": Candidate(lambda _: torch.neg(halves()[0], out=halves()[1]), None),
        },
        "torch": {"torch": Candidate(with_torch, result)},
    }
    return Setup(
        operands=operands,
        expected=lambda tensors: operation.peer(*tensors[:-1]).to(operation.output).float(),
        ours=Candidate(ours, result),
        peers=peers[case.group],
        flops=0,
        nbytes=nbytes,
        tolerance=0,
    )


@functools.cache
def _kernel(mode: str, size: int) -> Any:
    operation = _OPERATIONS[mode]
    inputs = [te.placeholder((size,), str(dtype).removeprefix("torch.")) for dtype in operation.inputs]
    output = te.compute((size,), lambda i: operation.ours(*(x[i] for x in inputs)))
    return compile(te.create_prim_func([*inputs, output]), local_gpu(torch.cuda.current_device())).jit()[
        "main"
    ]
