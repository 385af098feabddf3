"""The arguments that a function is tried on: their shapes, and valid random values."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import gcd, prod
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import tvm
from tvm import s_tir, tirx

from ..errors import Error
from ..ir import Var, ceil_div, find, like, static, substitute

if TYPE_CHECKING:
    from ..match.matmul import Matmul

_POOL = 8 * 16381  # values that are drawn, then repeated: whole bytes, and a prime so that rows differ
_RUN = 64
_POISON = {"float": -13 / 16, "int": 113}  # finite, since a function may update its output in place


@dataclass(frozen=True)
class Argument:
    shape: list[int]
    dtype: str
    written: bool
    values: list[int] | None = None  # of a grouped GEMM's offsets or counts
    tolerance: float | None = None  # of the norm of each run of values, where no data makes kernels agree

    @property
    def bits(self) -> int:
        return 8 if self.dtype == "bool" else int(tvm.DataType(self.dtype).bits)

    @property
    def nbytes(self) -> int:
        return int(ceil_div(prod(self.shape) * self.bits, 8))

    def data(self, seed: int, exact: bool) -> np.ndarray:
        """Its bytes. On `exact` values, every order of summing gives the same result, on any tensor core."""
        codes = np.asarray(self._draw(np.random.default_rng(seed), exact)).astype(self.dtype).view("uint8")
        if self.bits < 8:
            spread = np.unpackbits(codes[:, None], axis=1, count=self.bits, bitorder="little")
            codes = np.packbits(spread, bitorder="little")
        return np.tile(codes, ceil_div(self.nbytes, codes.size))[: self.nbytes]

    def differences(self, got: np.ndarray, expected: np.ndarray) -> int:
        """How many elements differ by more than rounding, given their bytes."""
        if np.array_equal(got, expected):
            return 0
        if "float" not in self.dtype or self.bits < 8:
            return int((got != expected).reshape(-1, max(self.bits // 8, 1)).any(axis=1).sum())
        wide = [x.view(self.dtype).astype("float32") for x in (got, expected)]
        if self.tolerance:
            got, expected = (
                np.nan_to_num(x, False, 1e9, 1e9, -1e9).reshape(-1, gcd(x.size, _RUN)) for x in wide
            )
            errors, sizes = (np.linalg.norm(x, axis=1) for x in (got - expected, expected))
            return int((errors > self.tolerance * (sizes + 1e-3)).sum()) * got.shape[1]
        tolerance = max(2 * float(ml_dtypes.finfo(self.dtype).eps), 1e-5)
        floor = 1e-5 * float(np.abs(wide[1]).max(initial=0, where=np.isfinite(wide[1])))
        return int((~np.isclose(wide[0], wide[1], tolerance, floor, equal_nan=True)).sum())

    def _draw(self, random: np.random.Generator, exact: bool) -> Any:
        is_float = "float" in self.dtype
        if self.values is not None:
            return self.values
        if self.written:
            return np.full(_POOL, _POISON["float" if is_float else "int"])
        if self.dtype in ("float32", "float64", "float8_e8m0fnu"):  # scales, mostly
            return 2.0 ** (random.integers(-1, 2, _POOL) if exact else random.uniform(-1, 1, _POOL))
        if is_float:
            return random.integers(-2, 3, _POOL) if exact else random.standard_normal(_POOL)
        # Wider integers may be indices, and only zero is sure to be in range.
        return random.integers(0, 256, _POOL) if self.bits <= 8 else np.zeros(_POOL)


@dataclass(frozen=True)
class Signature:
    device: str
    arguments: list[Argument]
    flops: float

    @classmethod
    def of(cls, func: tirx.PrimFunc, matmuls: Sequence["Matmul"], device: str) -> "Signature":
        bound = sizes(func, matmuls)
        written = [store.buffer for store in find(func.body, tirx.BufferStore)]
        written += [region.source for block in find(func.body, s_tir.SBlock) for region in block.writes]
        arguments = [
            Argument(
                [_evaluated(extent, bound) for extent in param.shape],
                str(param.dtype),
                any(param.same_as(other) for other in written),
                _group_rows(param, matmuls),
            )
            for param in func.params
        ]
        return cls(device, arguments, sum(2.0 * x.batches * x.rows * x.columns * x.depth for x in matmuls))

    def to_json(self) -> str:
        return json.dumps(asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None}))

    @classmethod
    def from_json(cls, text: str) -> "Signature":
        fields = json.loads(text)
        return cls(**fields | {"arguments": [Argument(**x) for x in fields["arguments"]]})


def sizes(func: tirx.PrimFunc, matmuls: Sequence["Matmul"]) -> dict[Any, int]:
    """A value for each variable in the arguments' shapes: the one that the matmuls are planned for."""
    if scalars := [param for param in func.params if not tirx.buffer.is_buffer_var(param)]:
        raise Error(f"cannot tune a function with the scalar parameter `{scalars[0]}`: specialize it first")
    bound: dict[Any, int] = {}
    for matmul in matmuls:
        ends_to_end = any(
            static(x.shape[0]) == matmul.batches + 1 for x in _group_tables(func.params, matmul)
        )
        bound |= {extent: 1 for extent in matmul.batch[1:]} | dict.fromkeys(matmul.batch[:1], _lead(matmul))
        bound[matmul.m] = matmul.rows * (matmul.batches if ends_to_end else 1)
    bound = {extent: value for extent, value in bound.items() if isinstance(extent, Var)}
    if free := find([list(param.shape) for param in func.params], Var, lambda var: var not in bound):
        raise Error(f"cannot tune for every `{free[0]}`: only M and the batch may be symbolic. Specialize it")
    return bound


def specialized(func: tirx.PrimFunc, matmuls: Sequence["Matmul"]) -> tirx.PrimFunc:
    """The function for just those sizes."""
    bound = sizes(func, matmuls)
    fixed = {
        param: tirx.decl_buffer([like(x, _evaluated(x, bound)) for x in param.shape], param.dtype)
        for param in func.params
        if any(isinstance(extent, Var) for extent in param.shape)
    }
    return func.specialize(fixed) if fixed else func


def _evaluated(extent: Any, bound: dict[Any, int]) -> int:
    return int(tvm.sym.Analyzer().simplify(substitute(extent, bound)))


def _lead(matmul: "Matmul") -> int:
    return max(matmul.batches // prod(static(extent) or 1 for extent in matmul.batch), 1)


def _group_tables(params: Sequence[Any], matmul: "Matmul") -> list[Any]:
    """The offsets or counts that decide which rows a grouped matmul stores."""
    guard = matmul.epilogue.elementwise[-1].guard if matmul.grouped else []
    read = find(guard, tvm.ir.TensorLoad)
    return [x for x in params if len(x.shape) == 1 and any(load.source.same_as(x) for load in read)]


def _group_rows(param: Any, matmuls: Sequence["Matmul"]) -> list[int] | None:
    """Groups of the size that is planned for: with zeros, there would be nothing to time."""
    for matmul in (x for x in matmuls if _group_tables([param], x)):
        groups = matmul.batches
        if static(param.shape[0]) == groups + 1:
            rows = static(matmul.m) or matmul.rows * groups
            return [rows * group // groups for group in range(groups + 1)]
        return [matmul.rows] * groups
    return None
