"""`gemm` on INT8 beside `torch._int_mm`, and on FP8 weights alone beside BF16."""

from typing import Any

import torch

from ..ops.gemm import gemm
from .case import Candidate, Case, Setup
from .shapes import GROUPS, Shapes
from .tensors import DEVICE, normal

_GROUPS = {
    "int8": {"prefill": GROUPS["prefill"][:2], "middle": GROUPS["middle"]},
    "weight-only": {"decode": GROUPS["decode"]},
}


def cases(chosen: Shapes) -> list[Case]:
    return [
        Case("warp", mode, group, shape)
        for mode, groups in _GROUPS.items()
        for group, shapes in ({"chosen": chosen} if chosen else groups).items()
        for shape in shapes
    ]


def setup(case: Case) -> Setup:
    return _int8(*case.shape) if case.mode == "int8" else _weight_only(*case.shape)


def _int8(m: int, n: int, k: int) -> Setup:
    def operands() -> list[Any]:
        return [torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=DEVICE) for rows in (m, n)]

    return Setup(
        operands=operands,
        expected=lambda x: x[0].double() @ x[1].double().T,
        ours=Candidate(lambda x: gemm(*x, out_dtype="int32")),
        peers={"torch._int_mm": Candidate(lambda x: torch._int_mm(x[0], x[1].T))},
        flops=2 * m * n * k,
        nbytes=m * k + n * k + 4 * m * n,
        tolerance=0,
    )


def _weight_only(m: int, n: int, k: int) -> Setup:
    def operands() -> tuple[Any, ...]:
        """Activations, FP8 weights, their scales, and the same weights in BF16."""
        weights, scale = normal((n, k)).to(torch.float8_e4m3fn), torch.rand(n, device=DEVICE) + 0.5
        return normal((m, k)), weights, scale, (weights.float() * scale[:, None]).bfloat16()

    return Setup(
        operands=operands,
        expected=lambda x: x[0].float() @ x[1].float().T * x[2],
        ours=Candidate(lambda x: gemm(x[0], x[1], None, x[2])),
        peers={"torch BF16": Candidate(lambda x: x[0] @ x[3].T)},
        flops=2 * m * n * k,
        nbytes=2 * m * k + n * k + 2 * m * n,
    )
