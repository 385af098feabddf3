"""`gemm` with no torch: on the GPU, alone; on the CPU, beside NumPy's decode-then-matmul."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from .. import timing
from ..hardware import cuda_runtime
from ..kernels.gemm import BLOCK
from ..ops.gemm import gemm
from ..ops.operands import scale_shapes
from .case import Candidate, Case, Setup
from .modes import MODES
from .shapes import GROUPS, Shapes, gemm_cases, traffic

_CPU_GROUPS: dict[str, Shapes] = {"prefill": [(1024, 1024, 1024)], "decode": [(16, 4096, 4096)]}
_CHECKED_ROWS = 64  # spread over the result: the whole of a large one would keep the host for minutes
_TABLE = 2**16  # normal values are drawn from a table, for speed


@dataclass(frozen=True)
class _Operands:
    host: tuple[np.ndarray, ...]  # a, b, scale_a, scale_b
    device: tuple[Any, ...]  # the same, then out


def cases(chosen: Shapes) -> list[Case]:
    return gemm_cases("basic", GROUPS if cuda_runtime.device(0) else _CPU_GROUPS, chosen)


def setup(case: Case) -> Setup:
    (m, n, k), (*kinds, accumulate) = case.shape, MODES[case.mode]
    gpu, random = cuda_runtime.device(0), np.random.default_rng(0)
    table = random.standard_normal(_TABLE).astype("float8_e4m3fn")
    rows = np.unique(np.linspace(0, m - 1, _CHECKED_ROWS).astype(int))

    def operands() -> _Operands:
        a, b = (table[random.integers(_TABLE, size=(x, k), dtype=np.uint16)] for x in (m, n))
        shapes = [scale_shapes(x.shape)[kind] for x, kind in zip((a, b), kinds, strict=True)]
        host = (a, b, *(random.random(shape, np.float32) + 0.5 for shape in shapes))
        arrays = (*host, np.full((m, n), np.nan, "bfloat16"))
        return _Operands(host, tuple(tvm.runtime.tensor(x, gpu) for x in arrays) if gpu else arrays)

    def factors(x: _Operands, chosen: Any, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        a, b, scale_a, scale_b = x.host
        if case.mode == "block":
            scale_b = scale_b.repeat(BLOCK, 0)[:n]
        return _widened(a[chosen], scale_a[chosen], dtype), _widened(b, scale_b, dtype).T

    def read(_: _Operands, out: Any) -> np.ndarray:
        return np.asarray(out.numpy() if gpu else out)[rows].astype("float64")

    numpy = Candidate(lambda x: np.matmul(*factors(x, np.s_[:], "float32")).astype("bfloat16"), read)
    return Setup(
        operands=operands,
        expected=lambda x: np.matmul(*factors(x, rows, "float64")),
        ours=Candidate(lambda x: gemm(*x.device[:-1], accumulate=accumulate, out=x.device[-1]), read),
        peers={} if gpu else {"NumPy": numpy},
        flops=2 * m * n * k,
        nbytes=traffic(m, n, k),
        replay=timing.cuda_replay if gpu else timing.host_replay,
        on_gpu=gpu is not None,
    )


def _widened(q: np.ndarray, scale: np.ndarray, dtype: str) -> np.ndarray:
    wide = q.astype(dtype)
    wide *= scale[:, None] if scale.ndim == 1 else scale.repeat(BLOCK, 1)[:, : q.shape[1]]
    return wide
