"""`gemm` in its three modes, beside torch and DeepGEMM."""

from dataclasses import replace

from ..ops.gemm import gemm
from .case import Candidate, Case, Setup
from .modes import MODES
from .shapes import GROUPS, SWEEP, Shapes, gemm_cases, random_shapes, traffic
from .tensors import Operands, gemm_peers, small_kernel


def cases(chosen: Shapes) -> list[Case]:
    return gemm_cases("gemm", GROUPS, chosen)


def unlisted_cases(seed: int) -> list[Case]:
    """The sweep over M, and random shapes, for which no record may count."""
    drawn = gemm_cases("gemm", {"random": random_shapes(seed)}, ())
    return gemm_cases("gemm", {"sweep": SWEEP}, ()) + [replace(case, records=False) for case in drawn]


def setup(case: Case) -> Setup:
    m, n, k = case.shape
    return Setup(
        operands=lambda: Operands.random(case.mode, (m, k), (n, k)),
        expected=Operands.product,
        ours=Candidate(lambda x: gemm(*x, accumulate=MODES[case.mode][2])),
        peers=gemm_peers(case.mode),
        flops=2 * m * n * k,
        nbytes=traffic(m, n, k),
        between=small_kernel(),
    )
