"""`gemm` on bfloat16 beside cuBLAS, and on operands that are not K-major."""

from typing import Any

import torch

from ..ops.gemm import gemm
from .case import Candidate, Case, Setup
from .shapes import GROUPS, Shapes
from .tensors import normal

_ORDERS = ("KK", "KN", "MK", "MN")  # the contiguous axis of `a`, and that of `b`
_CUBE = [(4096, 4096, 4096)]


def cases(chosen: Shapes) -> list[Case]:
    groups = {"chosen": chosen} if chosen else GROUPS
    found = [Case("dtypes", "bf16", group, shape) for group, shapes in groups.items() for shape in shapes]
    ordered = [*(("bf16-order", order) for order in _ORDERS), ("fp8-order", "MN")]
    return found + [
        Case("dtypes", mode, order, shape) for mode, order in ordered for shape in chosen or _CUBE
    ]


def setup(case: Case) -> Setup:
    (m, n, k), narrow = case.shape, case.mode == "fp8-order"
    order, dtype = (
        case.group if case.group in _ORDERS else "KK",
        torch.float8_e4m3fn if narrow else torch.bfloat16,
    )

    def operands() -> list[Any]:
        """As they are ordered, and then K-major."""
        plain = [normal((rows, k)).to(dtype) for rows in (m, n)]
        return [
            x if axis == "K" else x.T.contiguous().T for x, axis in zip(plain, order, strict=True)
        ] + plain

    in_place, cublas = Candidate(lambda x: gemm(*x[2:]), compiles=True), Candidate(lambda x: x[0] @ x[1].T)
    return Setup(
        operands=operands,
        expected=lambda x: x[0].float() @ x[1].float().T,
        ours=Candidate(lambda x: gemm(*x[:2])),
        peers={"ours, K-major": in_place} if narrow else {"cuBLAS": cublas},
        flops=2 * m * n * k,
        nbytes=(m + n) * k * dtype.itemsize + 2 * m * n,
    )
