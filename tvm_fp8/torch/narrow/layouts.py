"""How checkpoints hold narrow weights. A layout is a row of `_LAYOUTS`; a state dict is in the first two."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ...errors import Error
from ...ir import ceil_div
from ...ops.narrow import GROUPS
from ...runtime.arrays import Shape, dtype_name
from ..layers import E8M0
from .codes import WORD, Codes, fields, group_length, joined

METHOD = "tvm_fp8"  # the `quant_method` of a saved model that has narrow layers
BITS = (2, 4, 8)  # whose fields do not straddle words

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INDICES = (torch.int32, torch.int64)
_E4M3 = torch.float8_e4m3fn
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word that holds each of its eight rows
_CURE = "use the checkpoint as it was published, with its config.json"

Methods = tuple[str | None, ...]  # the values of `quant_method` under which a layout is read


@dataclass(frozen=True)
class Scheme:
    """What a `quantization_config` says that the tensors do not."""

    method: str | None = None
    blocks: tuple[tuple[int, int], ...] = ()  # of elements that share a scale
    bits: tuple[int, ...] = ()  # of integer weights
    zeros_less_one: bool = False  # as in GPTQ's first format
    act_order: bool = False


class Source(Protocol):
    forms: Mapping[str, Tensor]

    def read(self, key: str) -> Tensor: ...


class Layout:
    """One weight of a checkpoint. Making it checks its tensors, and reads only those that hold indices."""

    methods: Methods = (None, METHOD, "compressed-tensors", "modelopt", "mxfp4", "gptq", "awq")

    shape: Shape  # (..., N, K)
    _count: int  # of the scales in a row
    turned = False  # whether the model has it as (..., K, N)

    def __init__(self, source: Source, key: str, scheme: Scheme) -> None:
        self.source, self.key, self.scheme = source, key, scheme
        self.keys: dict[str, str] = {}  # by their roles
        self._check()
        groups = self._groups()
        self.length = group_length(groups, self.scale_dtype)  # None if no kernel takes its groups
        self.group_sizes = tuple(groups.bincount(minlength=self._count).tolist())
        self.is_sorted = bool((groups.diff() >= 0).all())

    @classmethod
    def weight_of(cls, key: str, forms: Mapping[str, Tensor]) -> str | None:
        """The key that a float model has for it, if `key` holds the values of a weight in this layout."""
        raise NotImplementedError

    def read(self, device: torch.device) -> Codes:
        return self._codes(**{role: self.source.read(key).to(device) for role, key in self.keys.items()})

    @property
    def scale_dtype(self) -> torch.dtype:
        stored = self.source.forms[self.keys["scale"]].dtype
        return E8M0 if stored == torch.uint8 else stored

    def _check(self) -> None:
        """Takes its tensors, and sets `shape` and `_count`."""
        raise NotImplementedError

    def _codes(self, *args: Any, **kwargs: Any) -> Codes:
        raise NotImplementedError

    def _take(self, role: str, keys: list[str], dtypes: Container[torch.dtype], needed: bool = True) -> Shape:
        """The shape of the first of these that there is."""
        key = next((key for key in keys if key in self.source.forms), None)
        if key is None and needed:
            raise Error(f"the checkpoint has a narrow `{self.key}`, but lacks `{keys[0]}`: {_CURE}")
        if key is None:
            return ()
        form, self.keys[role] = self.source.forms[key], key
        if form.dtype not in dtypes or not form.numel():
            raise self._misfit(role)
        return tuple(form.shape)

    def _require(self, role: str, *shapes: Shape) -> None:
        if role in self.keys and self.source.forms[self.keys[role]].shape not in shapes:
            raise self._misfit(role)

    def _misfit(self, role: str) -> Error:
        form = self.source.forms[self.keys[role]]
        return Error(
            f"`{self.keys[role]}` is {dtype_name(form.dtype)} {tuple(form.shape)}, which does not fit the "
            f"other tensors of `{self.key}`: {_CURE}"
        )

    def _groups(self) -> Tensor:
        k, count = self.shape[-1], self._count
        if "groups" in self.keys:
            self._require("groups", (k,))
            groups = self.source.read(self.keys["groups"]).to("cpu", torch.int64)
            if groups.min() >= 0 and groups.max() < count:
                return groups
            if (groups != -1).any():  # which is how compressed-tensors says that there is no order
                raise Error(f"`{self.keys['groups']}` names groups that have no scale: {_CURE}")
        usual = [*GROUPS[dtype_name(self.scale_dtype)], *([k // count] if k % count == 0 else [])]
        for lengths in ([k], [columns for _, columns in self.scheme.blocks], usual):
            if len(fitting := {x for x in lengths if ceil_div(k, x) == count}) == 1:
                return torch.arange(k, device="cpu") // fitting.pop()
        raise Error(f"nothing says how long the {count} groups in a row of `{self.key}` are: {_CURE}")


class _Fp4(Layout):
    """NVFP4 and MXFP4 as ModelOpt and compressed-tensors write them. The latter divides by its last scale."""

    @classmethod
    def weight_of(cls, key: str, forms: Mapping[str, Tensor]) -> str | None:
        scaled = key.endswith("_packed") or any(key + x in forms for x in ("_scale", "_weight_scale"))
        return key.removesuffix("_packed") if scaled and forms[key].dtype == torch.uint8 else None

    def _check(self) -> None:
        key = self.key
        shape = self._take("q", [f"{key}_packed", key], [torch.uint8])
        scales = self._take("scale", [f"{key}_scale", f"{key}_weight_scale"], (_E4M3, E8M0, torch.uint8))
        if len(shape) not in (2, 3):
            raise self._misfit("q")
        self.turned = len(shape) == 3 and scales[-1:] == shape[-1:]
        *rows, half = _exchanged(shape) if self.turned else shape
        self.shape = (*rows, 2 * half)
        self._count = ceil_div(2 * half, GROUPS[dtype_name(self.scale_dtype)][0])
        self._require("scale", _exchanged((*rows, self._count)) if self.turned else (*rows, self._count))
        if self.scale_dtype == _E4M3:
            names = [f"{key}_scale_2", f"{key}_weight_scale_2", f"{key}_global_scale"]
            self._take("coarse", names, _FLOATS)
            lead = rows[:-1]
            self._require("coarse", (), (1,), (*lead,), (*lead, 1), (*lead, 1, 1), (*rows, 1))

    def _groups(self) -> Tensor:
        return torch.arange(self.shape[-1], device="cpu") // GROUPS[dtype_name(self.scale_dtype)][0]

    def _codes(self, q: Tensor, scale: Tensor, coarse: Tensor | None = None) -> Codes:
        *lead, n, _ = self.shape
        q, scale = ((x.view(torch.uint8).mT if self.turned else x).contiguous() for x in (q, scale))
        if coarse is not None:
            coarse = 1 / coarse.float() if self.keys["coarse"].endswith("_global_scale") else coarse.float()
            if lead or coarse.numel() > 1:
                coarse = coarse.reshape(min(coarse.numel(), math.prod(lead)), -1, 1)
                coarse = coarse.expand(math.prod(lead), n, 1).reshape(*lead, n, 1)
            else:
                coarse = coarse.reshape(())
        return Codes(q, scale.view(self.scale_dtype), self._groups(), coarse=coarse)


class _Fp4Blocks(_Fp4):
    """gpt-oss's MXFP4 experts: (G, N, K / 32, 16) bytes, for a model that has them as (G, K, N)."""

    @classmethod
    def weight_of(cls, key: str, forms: Mapping[str, Tensor]) -> str | None:
        return key.removesuffix("_blocks") if key.endswith("_proj_blocks") else None

    def _check(self) -> None:
        shape = self._take("q", [f"{self.key}_blocks"], [torch.uint8])
        self._take("scale", [f"{self.key}_scales"], (E8M0, torch.uint8))
        if len(shape) != 4 or shape[-1] != 16:
            raise self._misfit("q")
        self._require("scale", shape[:-1])
        self.shape, self.turned = (*shape[:2], 32 * shape[2]), True
        self._count = shape[2]

    def _codes(self, q: Tensor, scale: Tensor, coarse: Tensor | None = None) -> Codes:
        return Codes(q.flatten(-2), scale.view(E8M0), self._groups())


class _Integers(Layout):
    """compressed-tensors' `int-quantized`: a signed byte a value."""

    methods: Methods = ("compressed-tensors",)

    @classmethod
    def weight_of(cls, key: str, forms: Mapping[str, Tensor]) -> str | None:
        return key if forms[key].dtype == torch.int8 and f"{key}_scale" in forms else None

    def _check(self) -> None:
        self.shape = self._take("q", [self.key], [torch.int8])
        self._check_groups([torch.int8])
        self._require("zero", self.source.forms[self.keys["scale"]].shape)

    def _check_groups(self, zero_dtypes: list[torch.dtype]) -> None:
        scales = self._take("scale", [f"{self.key}_scale"], _FLOATS)
        if len(self.shape) not in (2, 3):
            raise self._misfit("q")
        self._count = scales[-1] if scales[1:] else 1
        self._require("scale", (), (1,), (*self.shape[:-1], self._count))
        self._take("zero", [f"{self.key}_zero_point"], zero_dtypes, needed=False)
        self._take("groups", [f"{self.key}_g_idx"], _INDICES, needed=False)

    def _codes(self, q: Tensor, scale: Tensor, zero: Tensor | None = None, **_: Tensor) -> Codes:
        shape = (*self.shape[:-1], self._count)
        return Codes(q, scale.expand(shape), self._groups(), None if zero is None else zero.expand(shape))


class _PackedIntegers(_Integers):
    """compressed-tensors' `pack-quantized`. A word holds part of a row, or of zero points a column."""

    methods = Layout.methods

    @classmethod
    def weight_of(cls, key: str, forms: Mapping[str, Tensor]) -> str | None:
        return key.removesuffix("_packed") if key.endswith("_packed") and forms[key].itemsize == 4 else None

    def _check(self) -> None:
        words = self._take("q", [f"{self.key}_packed"], [torch.int32])
        self._take("shape", [f"{self.key}_shape"], _INDICES)
        self._require("shape", (len(words),))
        self.shape = tuple(self.source.read(self.keys["shape"]).tolist())
        self._check_groups([torch.int8, torch.int32])
        *lead, n, k = self.shape
        fitting = [x for x in BITS if (*lead, n, ceil_div(k * x, WORD)) == words]
        if len(fitting := [x for x in fitting if len(fitting) == 1 or x in self.scheme.bits]) != 1:
            raise self._misfit("q")
        self._bits = fitting[0]
        in_words = "zero" in self.keys and self.source.forms[self.keys["zero"]].dtype == torch.int32
        packed = (*lead, ceil_div(n * self._bits, WORD), self._count)
        self._require("zero", packed if in_words else self.source.forms[self.keys["scale"]].shape)

    def _codes(self, q: Tensor, scale: Tensor, zero: Tensor | None = None, **_: Tensor) -> Codes:
        n, k = self.shape[-2:]
        if zero is not None and zero.dtype == torch.int32:
            zero = _signed(fields(zero.mT, self._bits)[..., :n].mT, self._bits)
        return super()._codes(_signed(fields(q, self._bits)[..., :k], self._bits), scale, zero)


class _Gptq(Layout):
    """`qweight` is (K · bits / 32, N), `scales` (groups, N) and `qzeros` (groups, N · bits / 32)."""

    methods = ("gptq",)

    @classmethod
    def weight_of(cls, key: str, forms: Mapping[str, Tensor]) -> str | None:
        return key.removesuffix("qweight") + "weight" if key.rpartition(".")[2] == "qweight" else None

    def _check(self) -> None:
        stem = self.key.removesuffix("weight")
        words, zeros = (
            self._take(x, [stem + y], [torch.int32]) for x, y in (("q", "qweight"), ("zero", "qzeros"))
        )
        scales = self._take("scale", [f"{stem}scales"], _FLOATS)
        self._take("groups", [f"{stem}g_idx"], _INDICES, needed=self.scheme.act_order)
        if not len(words) == len(zeros) == len(scales) == 2:
            raise self._misfit("q")
        self._count, n = scales
        self._bits = next((x for x in BITS if zeros == (self._count, n * x / WORD)), 0)
        if not self._bits:
            raise self._misfit("zero")
        self.shape = n, self._columns(words, n)

    def _columns(self, words: Shape, n: int) -> int:
        self._require("q", (words[0], n))
        return words[0] * WORD // self._bits

    def _codes(self, q: Tensor, scale: Tensor, zero: Tensor, **_: Tensor) -> Codes:
        if self.scheme.zeros_less_one:  # GPTQModel subtracts from whole words, so a field of 0 borrows
            zero = zero + sum(1 << shift for shift in range(0, WORD, self._bits))
        q, zero = (_signed(x, self._bits) for x in (fields(q.T, self._bits), fields(zero, self._bits).T))
        return Codes(q, scale.T, self._groups(), zero)


class _Awq(_Gptq):
    """AutoAWQ's GEMM format. `qweight` is (K, N / 8), and a word holds its even rows before its odd ones."""

    methods = ("awq",)

    def _columns(self, words: Shape, n: int) -> int:
        if self._bits != 4:
            raise self._misfit("zero")
        self._require("q", (words[0], n // len(_AWQ_PLACES)))
        return words[0]

    def _codes(self, q: Tensor, scale: Tensor, zero: Tensor, **_: Tensor) -> Codes:
        q, zero = (fields(x, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T for x in (q, zero))
        return Codes(_signed(q, 4), scale.T, self._groups(), _signed(zero, 4))


_LAYOUTS: tuple[type[Layout], ...] = (_PackedIntegers, _Fp4, _Fp4Blocks, _Integers, _Gptq, _Awq)


def find(source: Source, scheme: Scheme, floats: Container[str] = ()) -> Iterator[Layout]:
    """Its narrow weights. `floats` are the keys of the float model, which are no part of one but its name."""
    layouts = [layout for layout in _LAYOUTS if scheme.method in layout.methods]
    for key in source.forms:
        for layout in layouts:
            weight = layout.weight_of(key, source.forms)
            if weight and f"{weight}_scale" not in floats and (key == weight or key not in floats):
                yield layout(source, weight, scheme)


def stored(codes: Codes, key: str, turned: bool) -> dict[str, Tensor]:
    """Its tensors in a state dict: FP4 as ModelOpt writes it, and integers as compressed-tensors does."""
    if codes.is_fp4:
        q, scale = (x.view(torch.uint8) for x in (codes.q, codes.scale))
        q, scale = ((x.mT if turned else x).contiguous() for x in (q, scale))
        if codes.coarse is None:
            return {key: q, f"{key}_scale": scale}
        return {key: q, f"{key}_scale": scale.view(_E4M3), f"{key}_scale_2": codes.coarse}
    integers = [x for x in (codes.q, codes.zero) if x is not None]
    bits = 4 if codes.q.shape[-1] > 8 and all(x.min() >= -8 and x.max() < 8 for x in integers) else 8
    state = {
        f"{key}_packed": _in_words(codes.q, bits),
        f"{key}_shape": torch.tensor(codes.q.shape, device="cpu"),
        f"{key}_scale": codes.scale.contiguous(),
    }
    if codes.zero is not None:
        state[f"{key}_zero_point"] = _in_words(codes.zero.mT, bits).mT.contiguous()
    k, count = len(codes.groups), codes.scale.shape[-1]
    if k % count or not torch.equal(codes.groups, torch.arange(k, device="cpu") // (k // count)):
        state[f"{key}_g_idx"] = codes.groups.int()
    return state


def _signed(values: Tensor, bits: int) -> Tensor:
    """Fields count up from the least value. Zero points shift alike, so their difference stays."""
    return (values - (1 << bits - 1)).view(torch.int8)


def _in_words(values: Tensor, bits: int) -> Tensor:
    return joined(values.view(torch.uint8) + (1 << bits - 1), bits, torch.int32)


def _exchanged(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])
