"""`quantize` of a bfloat16 (M, K) tensor, beside a device copy that moves as many bytes."""

import torch

import tvm_fp8

from .case import Candidate, Case, Setup
from .shapes import Shapes
from .tensors import normal, widened

_BLOCKS = {"row": (1, -1), "1x128": (1, 128), "128x128": (128, 128)}
E4M3_ERROR = 2**-4  # half a step of three mantissa bits


def cases(chosen: Shapes) -> list[Case]:
    shapes = [(m, k) for m, _, k in chosen] or [(16384, 7168)]
    return [Case("quantize", mode, "activations", shape) for mode in _BLOCKS for shape in shapes]


def copies(nbytes: int) -> dict[str, Candidate]:
    """Peers that move so many bytes in all. In a graph, a large memcpy can be slower than a kernel."""

    def half(x: torch.Tensor) -> torch.Tensor:
        return x.flatten()[: nbytes // 8 * 2].view(torch.float32)

    return {
        "memcpy": Candidate(lambda x: half(x).clone(), None),
        "copy kernel": Candidate(lambda x: -half(x), None),
    }


def setup(case: Case) -> Setup:
    m, k = case.shape
    nbytes = m * k * (2 + 1)
    return Setup(
        operands=lambda: normal((m, k)),
        expected=lambda x: x.float(),
        ours=Candidate(
            lambda x: tvm_fp8.quantize(x, block=_BLOCKS[case.mode]), lambda _, pair: widened(*pair)
        ),
        peers=copies(nbytes),
        flops=0,
        nbytes=nbytes,
        tolerance=E4M3_ERROR,
    )
