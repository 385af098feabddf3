"""`gemm` in its three modes, beside torch and DeepGEMM."""

from ...ops.gemm import gemm
from ..arguments import MODES
from .contest import Candidate, Case, Contest
from .shapes import GROUPS, Shapes, gemm_cases, traffic
from .tensors import Operands, gemm_peers


def cases(chosen: Shapes) -> list[Case]:
    return gemm_cases("gemm", GROUPS, chosen)


def contest(case: Case) -> Contest:
    m, n, k = case.shape
    return Contest(
        operands=lambda: Operands.random(case.mode, (m, k), (n, k)),
        expected=Operands.product,
        ours=Candidate(lambda x: gemm(*x, accumulate=MODES[case.mode][2])),
        peers=gemm_peers(case.mode),
        flops=2 * m * n * k,
        nbytes=traffic(m, n, k),
    )
