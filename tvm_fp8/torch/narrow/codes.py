"""A narrow weight as plain tensors: what every checkpoint's layout is read into, and what is packed."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...hardware.formats import E2M1
from ...ir import ceil_div
from ...ops.narrow import GROUPS
from ...ops.packing import pack_weight
from ...ops.parts import PackedWeight
from ...ops.unpacking import unpack_weight
from ...runtime.arrays import ALIGNMENT, dtype_name

WORD = 32  # bits
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by code; the next eight are their negatives


@dataclass(frozen=True)
class Codes:
    """The weight (..., N, K) that is `(q - zero) * scale * coarse`."""

    q: Tensor  # int8; or uint8 (..., N, K / 2), with two FP4 values in a byte and the first in its low half
    scale: Tensor  # (..., N, groups)
    groups: Tensor  # (K,), on the CPU: each column's place in a row of `scale`
    zero: Tensor | None = None  # int8, shaped as `scale`
    coarse: Tensor | None = None  # NVFP4's float32: one value, or (..., N, 1)

    @property
    def is_fp4(self) -> bool:
        return self.q.dtype == torch.uint8

    def floats(self) -> Tensor:
        groups = self.groups.to(self.q.device)
        if self.is_fp4:
            table = torch.tensor(_FP4, dtype=torch.float32, device=self.q.device)
            values = torch.cat([table, -table])[fields(self.q, 4).int()]
        else:
            values = self.q.float()
        if self.zero is not None:
            values -= self.zero[..., groups]
        values *= self.scale.float()[..., groups]
        return values if self.coarse is None else values.mul_(self.coarse)

    def packed(self) -> tuple[PackedWeight, Tensor | None]:
        """With the order of its columns, where they had to be sorted to bring each group together."""
        length, (groups, order) = group_length(self.groups, self.scale.dtype), self.groups.sort(stable=True)
        assert length
        moved = None if torch.equal(groups, self.groups) else order.to(self.q.device)
        q = self.q if moved is None else self.q[..., moved]
        q = q.clone() if q.data_ptr() % ALIGNMENT else q  # a file's tensors start anywhere
        scale, zero = self.scale, self.zero if self.zero is not None and self.zero.any() else None
        if not self.is_fp4 and scale.shape[-1] > 1:
            places = groups[::length].to(q.device)
            scale, zero = scale[..., places], None if zero is None else zero[..., places]
        weight = pack_weight(q.view(torch.float4_e2m1fn_x2) if self.is_fp4 else q, scale, zero)
        if self.coarse is not None:  # `pack_weight` takes one a matrix, but gate and up each have their own
            weight = replace(weight, arrays=(*weight.arrays[:-1], self.coarse.contiguous().clone()))
        return weight, moved

    @classmethod
    def unpacked(cls, weight: PackedWeight, order: Tensor | None) -> "Codes":
        """The inverse of `packed`. The tensors are new."""
        assert weight.spec
        (q, scale, zero), coarse = unpack_weight(weight), weight.arrays[-1]
        coarse = None if coarse is None else coarse.clone()
        groups = torch.arange(weight.shape[-1], device="cpu") // weight.spec.group
        if weight.spec.dtype == E2M1.dtype:
            return cls(joined(q, 4), scale, groups, coarse=coarse)
        q = q.view(torch.int8)
        q = (q ^ 8) - 8 if weight.spec.dtype == "int4" else q
        if scale is None:  # a row is one group
            scale, groups, zero = coarse, torch.zeros_like(groups), None if zero is None else zero[..., :1]
        if order is not None:
            q, groups = q[..., order.argsort()], groups[order.argsort().cpu()]
        return cls(q, scale, groups, None if zero is None else zero.to(torch.int8))


def group_length(groups: Tensor, scale: torch.dtype) -> int | None:
    """The longest group that a kernel takes and that, with the columns sorted by theirs, cuts none short."""
    ordered = groups.sort().values
    for length in GROUPS[dtype_name(scale)]:
        if torch.equal(ordered, ordered[::length].repeat_interleave(length)[: len(ordered)]):
            return length
    return None


def fields(words: Tensor, bits: int) -> Tensor:
    """The fields of so many bits along the last axis, lowest first, as uint8."""
    data = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)


def joined(values: Tensor, bits: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """The inverse of `fields`. The last word is filled up with zeros."""
    count, each = values.shape[-1], 8 * dtype.itemsize // bits
    values = torch.nn.functional.pad(values, (0, ceil_div(count, each) * each - count))
    data = sum(values[..., at :: 8 // bits] << at * bits for at in range(8 // bits))
    return data.reshape(-1).view(dtype).view(*values.shape[:-1], -1)  # type: ignore[union-attr]
