"""A chain of small GEMMs through `graph.cached`, beside direct calls. The host's time counts."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import timing
from ..errors import Error
from ..graph.cached import cached
from ..ops.gemm import gemm
from .case import Candidate, Case, Setup
from .shapes import Shapes
from .tensors import DEVICE, normal

_LENGTH = 32
_CALLS = 32  # of the chain, in one timing


def cases(chosen: Shapes) -> list[Case]:
    if any(n != k for _, n, k in chosen):
        raise Error("each GEMM of the graph suite feeds the next: give shapes with N equal to K")
    return [Case("graph", "chain", "decode", shape) for shape in chosen or [(16, 512, 512)]]


def setup(case: Case) -> Setup:
    m, n, _ = case.shape
    # Each weight permutes the columns, so that the chain is exact in FP8.
    orders = [torch.randperm(n, device=DEVICE) for _ in range(_LENGTH)]
    weights = [torch.eye(n, device=DEVICE)[order].to(torch.float8_e4m3fn) for order in orders]
    x = normal((m, n)).to(torch.float8_e4m3fn)

    def chain(y: Any) -> Any:
        for weight in weights:
            y = gemm(y, weight, out_dtype=y.dtype)
        return y

    def expected(y: Any) -> Any:
        for order in orders:
            y = y.float()[:, order]
        return y

    def read(_: Any, y: Any) -> Any:
        return y.float()

    return Setup(
        operands=lambda: x,
        expected=expected,
        ours=Candidate(cached(chain, "prebuilt"), read),
        peers={"direct calls": Candidate(chain, read)},
        flops=2 * _LENGTH * m * n * n,
        nbytes=_LENGTH * (n + 2 * m) * n,
        tolerance=0,
        replay=_by_the_clock,
    )


def _by_the_clock(launches: Sequence[timing.Launch]) -> timing.Replay:
    def replay() -> Callable[[], float]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            launches[0]()
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - start) / _CALLS
        return lambda: seconds

    return replay
