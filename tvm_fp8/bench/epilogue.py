"""`gemm` with a residual or a GELU, beside the same `gemm` without. A speed-up of 1 means that it is free."""

from typing import Any

import torch

from ..ops.gemm import gemm
from .case import Candidate, Case, Setup
from .shapes import Shapes, traffic
from .tensors import Operands, normal

_SHAPES = ((4096, 4096, 4096), (12608, 3072, 768))  # the second is a vision transformer's, with a short K


def cases(chosen: Shapes) -> list[Case]:
    kinds = [(mode, group) for mode in ("fast", "precise") for group in ("residual", "gelu")]
    return [Case("epilogue", *kind, shape) for kind in kinds for shape in chosen or _SHAPES]


def setup(case: Case) -> Setup:
    (m, n, k), residual = case.shape, case.group == "residual"

    def operands() -> tuple[Operands, dict[str, Any]]:
        return Operands.random(case.mode, (m, k), (n, k)), {"residual": normal((m, n))} if residual else {
            "activation": "gelu"
        }

    def expected(x: Any) -> Any:
        return x[0].product() + x[1]["residual"] if residual else torch.nn.functional.gelu(x[0].product())

    return Setup(
        operands=operands,
        expected=expected,
        ours=Candidate(lambda x: gemm(*x[0], accumulate=case.mode, **x[1])),
        peers={
            "ours, plain": Candidate(lambda x: gemm(*x[0], accumulate=case.mode), read=None, compiles=True)
        },
        flops=2 * m * n * k,
        nbytes=traffic(m, n, k) + (2 * m * n if residual else 0),
    )
