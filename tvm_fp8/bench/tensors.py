"""Random operands on the GPU, their references, and the peers' GEMMs. Imports torch."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..kernels.gemm import BLOCK
from ..ops.operands import pitched, scale_shapes
from .case import Candidate
from .modes import MODES

DEVICE = "cuda"


@dataclass(frozen=True)
class Operands:
    """Normal e4m3 values, and scales between 0.5 and 1.5 as `quantize` would store them."""

    a: Any
    b: Any
    scale_a: Any
    scale_b: Any
    unpadded_scale_a: Any  # column-major with no gaps, as torch wants it

    @classmethod
    def random(cls, mode: str, a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> "Operands":
        a, b = (normal(shape).to(torch.float8_e4m3fn) for shape in (a_shape, b_shape))
        scales = []
        for kind, shape in zip(MODES[mode][:2], (a_shape, b_shape), strict=True):
            logical = scale_shapes(shape)[kind]
            storage, strides = pitched(logical) if kind == "1x128" else (logical, None)
            scale = torch.rand(storage, device=DEVICE) + 0.5
            scales.append(scale.as_strided(logical, strides) if strides else scale)
        unpadded = scales[0].mT.clone(memory_format=torch.contiguous_format).mT if mode == "block" else None
        return cls(a, b, scales[0], scales[1], unpadded)

    def __iter__(self) -> Any:
        return iter((self.a, self.b, self.scale_a, self.scale_b))

    def product(self) -> Any:
        return widened(self.a, self.scale_a) @ widened(self.b, self.scale_b).mT

    def empty_result(self) -> Any:
        return torch.empty((*self.a.shape[:-1], self.b.shape[-2]), dtype=torch.bfloat16, device=DEVICE)


def normal(shape: tuple[int, ...]) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def small_kernel() -> Callable[[], Any]:
    """One of torch's, to stand between two launches."""
    counter = torch.zeros(1, device=DEVICE)
    return lambda: counter.add_(1)


def widened(q: Any, scale: Any) -> Any:
    """`q * scale` in float32, for row, 1x128 or 128x128 scales."""
    rows, columns = q.shape[-2:]
    if scale.ndim < q.ndim:
        scale = scale[..., None]
    if scale.shape[-2] not in (1, rows):
        scale = scale.repeat_interleave(BLOCK, -2)[..., :rows, :]
    if scale.shape[-1] > 1:
        scale = scale.repeat_interleave(BLOCK, -1)[..., :columns]
    return q.float() * scale


@functools.cache
def _deep_gemm() -> Any:
    try:
        return importlib.import_module("deep_gemm")
    except Exception as error:  # it also fails for want of a toolkit, or of the torch it was built for
        return error


def deep_gemm() -> Any:
    if isinstance(_deep_gemm(), Exception):
        raise ImportError(f"cannot import deep_gemm: {_deep_gemm()}")
    return _deep_gemm()


def has_deep_gemm() -> bool:
    return not isinstance(_deep_gemm(), Exception)


def gemm_peers(mode: str) -> dict[str, Candidate]:
    def scaled_mm(x: Operands, scale_a: Any, scale_b: Any) -> Any:
        fast = MODES[mode][2] == "fast"
        return torch._scaled_mm(x.a, x.b.T, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=fast)

    if mode != "block":
        one = torch.ones((), device=DEVICE)
        return {
            "torch tensor-wise": Candidate(
                lambda x: scaled_mm(x, one, one), lambda x, y: y * x.scale_a[:, None] * x.scale_b
            ),
            "torch row-wise": Candidate(lambda x: scaled_mm(x, x.scale_a[:, None], x.scale_b[None, :])),
        }

    def deep(x: Operands) -> Any:
        out = x.empty_result()
        deep_gemm().fp8_gemm_nt((x.a, x.scale_a), (x.b, x.scale_b), out, compiled_dims="nk")
        return out

    return {
        "torch block-wise": Candidate(lambda x: scaled_mm(x, x.unpadded_scale_a, x.scale_b.T)),
        "DeepGEMM": Candidate(deep, compiles=has_deep_gemm()),
    }
