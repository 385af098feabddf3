"""The (M, N, K) of layers of Llama-3-8B and DeepSeek-V3."""

from collections.abc import Sequence

from ..arguments import MODES
from .contest import Case

Shapes = Sequence[tuple[int, ...]]

GROUPS: dict[str, Shapes] = {
    "prefill": (
        (2048, 2048, 2048),
        (4096, 4096, 4096),
        (8192, 8192, 8192),
        (4096, 6144, 4096),
        (4096, 28672, 4096),
        (4096, 4096, 14336),
        (4096, 2112, 7168),
        (4096, 24576, 1536),
        (4096, 7168, 2048),
        (4096, 7168, 16384),
    ),
    "middle": ((512, 4096, 4096), (1000, 7168, 2048)),
    "decode": (
        (1, 6144, 4096),
        (16, 4096, 14336),
        (16, 28672, 4096),
        (64, 2112, 7168),
        (64, 7168, 16384),
        (128, 4096, 7168),
        (128, 24576, 1536),
    ),
}


def gemm_cases(suite: str, groups: dict[str, Shapes], chosen: Shapes) -> list[Case]:
    """Each mode on each shape: the user's, if there are any."""
    groups = {"chosen": chosen} if chosen else groups
    return [Case(suite, mode, group, shape) for mode in MODES for group in groups for shape in groups[group]]


def traffic(m: int, n: int, k: int) -> int:
    """The bytes of FP8 operands and a bfloat16 result."""
    return m * k + n * k + 2 * m * n
