"""`swiglu_gemm` beside two kernels: a peer's GEMM, then SwiGLU and quantization as one Triton kernel."""

from typing import Any

import torch

from ..ops.swiglu import swiglu_gemm
from .case import Candidate, Case, Setup
from .shapes import Shapes
from .tensors import Operands, gemm_peers, widened

_MODE = "block"
_TOLERANCE = 2**-4 + 0.02  # e4m3's rounding, and the GEMM's own


def cases(chosen: Shapes) -> list[Case]:
    """N counts the rows of both halves of the weight."""
    return [Case("swiglu", _MODE, "prefill", shape) for shape in chosen or [(4096, 4096, 2048)]]


def setup(case: Case) -> Setup:
    m, n, k = case.shape

    def read(_: Operands, pair: tuple[Any, Any]) -> Any:
        return widened(*pair)

    def unfused(gemm: Candidate) -> Candidate:
        def run(x: Operands) -> Any:
            from .swiglu_peer import swiglu_and_quantize  # without Triton, the peer is skipped

            return swiglu_and_quantize(gemm.run(x))

        return Candidate(run, read, compiles=True)

    return Setup(
        operands=lambda: Operands.random(_MODE, (m, k), (n, k)),
        expected=lambda x: _swiglu(x.product()),
        ours=Candidate(lambda x: swiglu_gemm(*x), read),
        peers={f"{name}, unfused": unfused(gemm) for name, gemm in gemm_peers(_MODE).items()},
        flops=2 * m * n * k,
        nbytes=m * k + n * k + m * n // 2,
        tolerance=_TOLERANCE,
    )


def _swiglu(y: Any) -> Any:
    gate, up = y.float().chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up
