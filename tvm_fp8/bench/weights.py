"""`gemm` on packed narrow weights, beside humming on the same formats, or beside BF16."""

import functools
from typing import Any, NamedTuple

import torch

from ..hardware.formats import E2M1, E4M3
from ..ops.gemm import gemm
from ..ops.packing import pack_weight
from ..ops.quantize import MX, NVFP4, ROW, dequantize, quantize
from .case import Candidate, Case, Setup
from .shapes import Shapes
from .tensors import normal


class Format(NamedTuple):
    dtype: str
    block: tuple[int, int]
    bits: float  # of a value, with its share of the scales
    humming: dict[str, Any]  # its name for the same


_FP4 = {"dtype": "float4e2m1"}
_FP8 = Format(E4M3.dtype, ROW, 8, {"dtype": "float8e4m3"})
_MXFP4 = Format(E2M1.dtype, MX, 4.25, {**_FP4, "group_size": 32, "scale_dtype": "float8e8m0"})
_NVFP4 = Format(
    E2M1.dtype, NVFP4, 4.5, {**_FP4, "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
)
_INT4 = Format("int4", (1, 128), 4.25, {"dtype": "int4", "group_size": 128})
_MXFP8 = Format(E4M3.dtype, MX, 8.25, {})

_LAYERS = [
    (m, n, k)
    for n, k in ((28672, 4096), (4096, 14336), (6144, 4096))
    for m in (1, 16, 64, 128, 256, 1024, 4096)
]
# mode -> (the weight, the block of FP8 activations or None for bfloat16, the peer, the shapes)
_MODES = {
    "fp8": (_FP8, None, "humming", _LAYERS),
    "mxfp4": (_MXFP4, None, "humming", _LAYERS),
    "nvfp4": (_NVFP4, None, "humming", _LAYERS),
    "int4": (_INT4, None, "humming", _LAYERS),
    "mxfp4-fp8": (_MXFP4, ROW, "humming", _LAYERS),
    "int4-fp8": (_INT4, ROW, "humming", _LAYERS),
    "mxfp4-fp8-fast": (_MXFP4, ROW, "humming", _LAYERS),
    "fp8-beside-bf16": (_FP8, None, "torch BF16", [shape for shape in _LAYERS if shape[0] == 4096]),
    "mxfp8-mxfp8": (_MXFP8, MX, "torch BF16", [(4096, 4096, 4096), (16, 14336, 4096)]),
}


def cases(chosen: Shapes) -> list[Case]:
    return [
        Case("weights", mode, "chosen" if chosen else "layers", shape)
        for mode, (*_, shapes) in _MODES.items()
        for shape in chosen or shapes
    ]


class _Operands:
    def __init__(self, fmt: Format, block: tuple[int, int] | None, m: int, n: int, k: int) -> None:
        self.fmt, self.x, self.weight = fmt, normal((m, k)), normal((n, k))
        activations: tuple[Any, Any] = quantize(self.x, block=block) if block else (self.x, None)
        self.a, self.scale_a = activations
        self.packed = pack_weight(*quantize(self.weight, fmt.dtype, fmt.block), activations=self.a.dtype)

    def product(self) -> Any:
        a = self.a.float() if self.scale_a is None else dequantize(self.a, self.scale_a)
        return a @ dequantize(self.packed).T

    @functools.cached_property
    def humming(self) -> Any:
        """It quantizes the weight by its own rules, so its result is not ours."""
        from humming.layer import HummingLayer

        inputs = {} if self.scale_a is None else {"dtype": "float8e4m3"}
        layer = HummingLayer(
            *self.weight.shape, dict(self.fmt.humming), inputs, torch_dtype=torch.bfloat16
        ).cuda()
        layer.load_from_unquantized(self.weight)
        layer.transform()
        return layer


def operands_of(mode: str, m: int, n: int, k: int) -> _Operands:
    return _Operands(*_MODES[mode][:2], m, n, k)


def setup(case: Case) -> Setup:
    (fmt, block, peer, _), (m, n, k) = _MODES[case.mode], case.shape
    sets: list[_Operands] = []
    accumulate = "fast" if case.mode.endswith("-fast") else "precise"

    def operands() -> _Operands:
        sets.append(operands_of(case.mode, m, n, k))
        return sets[-1]

    def humming(x: _Operands) -> Any:
        layers = {each: each.humming for each in sets}  # the first call packs them all, outside any graph
        return layers[x](x.a, input_scale=x.scale_a)

    peers = {
        "humming": Candidate(humming, read=None, compiles=True),
        "torch BF16": Candidate(lambda x: x.x @ x.weight.T, read=None),
    }
    return Setup(
        operands=operands,
        expected=_Operands.product,
        ours=Candidate(lambda x: gemm(x.a, x.packed, x.scale_a, accumulate=accumulate)),
        peers={peer: peers[peer]},
        flops=2 * m * n * k,
        nbytes=int(n * k * fmt.bits / 8) + m * k * (1 if block else 2) + 2 * m * n,
    )
