"""The (M, N, K) that GEMMs are timed on."""

import math
import random
from collections.abc import Sequence

from .case import Case
from .modes import MODES

Shapes = Sequence[tuple[int, ...]]

# Layers of Llama-3-8B and DeepSeek-V3.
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

# Powers of two flatter a kernel, so one layer is also timed between them.
SWEEP: Shapes = [(m, 4096, 14336) for m in (130, 256, 260, 384, 520, 700, 1030, 1400, 2048, 2100)]

_RANDOM_SHAPES = 40
_MOST_WEIGHTS = 300e6


def random_shapes(seed: int, count: int = _RANDOM_SHAPES) -> Shapes:
    """Log-uniform: M from 1 to 16,384; N and K multiples of 128, from 1,024 to 32,768."""
    draw = random.Random(seed)

    def extent(least: int, most: int, unit: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))) / unit) * unit

    shapes: list[tuple[int, ...]] = []
    while len(shapes) < count:
        m, n, k = extent(1, 16384, 1), extent(1024, 32768, 128), extent(1024, 32768, 128)
        if n * k <= _MOST_WEIGHTS:
            shapes.append((m, n, k))
    return sorted(shapes)


def gemm_cases(suite: str, groups: dict[str, Shapes], chosen: Shapes) -> list[Case]:
    """Each mode on each shape: the user's, if there are any."""
    groups = {"chosen": chosen} if chosen else groups
    return [Case(suite, mode, group, shape) for mode in MODES for group in groups for shape in groups[group]]


def traffic(m: int, n: int, k: int) -> int:
    """The bytes of FP8 operands and a bfloat16 result."""
    return m * k + n * k + 2 * m * n
