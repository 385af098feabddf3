"""`grouped_gemm` with block scales, beside DeepGEMM. A shape is (groups, mean rows a group, N, K)."""

import itertools
import random
from typing import Any

import torch

from ..ir import ceil_div
from ..ops.gemm import grouped_gemm
from .case import Candidate, Case, Setup
from .shapes import Shapes, traffic
from .tensors import DEVICE, Operands, deep_gemm, has_deep_gemm, widened

_SIZES = {"contiguous": ((8, 2048), (32, 512)), "masked": ((8, 256), (32, 64))}  # (groups, mean rows)
_LAYERS = ((4096, 7168), (7168, 2048))  # DeepSeek-V3's experts
_SPREAD = 0.3  # a group's rows are within this fraction of the mean
_PEER_STEP = 128  # DeepGEMM's contiguous groups start on multiples of this, so ours do too
_MASKED_ROOM = 4  # a masked group has room for this many times the mean


def cases(chosen: Shapes) -> list[Case]:
    """A chosen M is the mean rows of a group."""
    found = []
    for mode, sizes in _SIZES.items():
        for groups, rows in sizes:
            shapes = chosen or [(rows, n, k) for n, k in _LAYERS]
            found += [Case("grouped", mode, "experts", (groups, *shape)) for shape in shapes]
    return found


def setup(case: Case) -> Setup:
    groups, mean, n, k = case.shape
    draw, masked = random.Random(0), case.mode == "masked"
    counts = [max(round(mean * draw.uniform(1 - _SPREAD, 1 + _SPREAD)), 1) for _ in range(groups)]
    if not masked:
        counts = [ceil_div(count, _PEER_STEP) * _PEER_STEP for count in counts]
    offsets = [0, *itertools.accumulate(counts)]
    a_shape = (groups, mean * _MASKED_ROOM, k) if masked else (offsets[-1], k)
    parts = [(g, slice(counts[g])) if masked else slice(offsets[g], offsets[g + 1]) for g in range(groups)]
    rows = torch.tensor(counts if masked else offsets, dtype=torch.int32, device=DEVICE)
    group_of_row = torch.arange(groups, dtype=torch.int32).repeat_interleave(torch.tensor(counts)).to(DEVICE)

    def expected(x: Operands) -> Any:
        pairs = zip(parts, x.b, x.scale_b, strict=True)
        return torch.cat([widened(x.a[at], x.scale_a[at]) @ widened(b, scale).T for at, b, scale in pairs])

    def read(_: Operands, out: Any) -> Any:
        return torch.cat([out[at] for at in parts])

    def deep(x: Operands) -> Any:
        out, a, b = x.empty_result(), (x.a, x.scale_a), (x.b, x.scale_b)
        if masked:
            deep_gemm().fp8_m_grouped_gemm_nt_masked(a, b, out, rows, mean)
        else:
            deep_gemm().m_grouped_fp8_gemm_nt_contiguous(a, b, out, group_of_row)
        return out

    layout = {"counts": rows, "expected_rows": mean} if masked else {"offsets": rows}
    return Setup(
        operands=lambda: Operands.random("block", a_shape, (groups, n, k)),
        expected=expected,
        ours=Candidate(lambda x: grouped_gemm(*x, **layout), read),
        peers={"DeepGEMM": Candidate(deep, read, compiles=has_deep_gemm())},
        flops=2 * sum(counts) * n * k,
        nbytes=sum(traffic(count, n, k) for count in counts),
    )
