"""The three kinds of FP8 GEMM that the commands name."""

from ..kernels.gemm import GemmSpec, Scale
from ..ops.operands import padded_k
from ..schedule.buckets import step

# A mode of the benchmark: its (scale_a, scale_b, accumulate).
MODES: dict[str, tuple[Scale, Scale, str]] = {
    "fast": ("row", "row", "fast"),
    "precise": ("row", "row", "precise"),
    "block": ("1x128", "128x128", "precise"),
}


def spec_for(mode: str, m: int, n: int, k: int) -> GemmSpec:
    """The kernel that `gemm` runs in that mode, on e4m3 operands."""
    scale_a, scale_b, accumulate = MODES[mode]
    return GemmSpec(
        n, padded_k(k), scale_a=scale_a, scale_b=scale_b, accumulate=accumulate, expected_rows=step(m)
    )
