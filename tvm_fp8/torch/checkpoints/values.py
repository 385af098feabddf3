"""What a checkpoint's tensors mean: a weight with its scales, or several that make up the experts' one."""

import itertools
import re
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...errors import Error
from ...ir import ceil_div
from ...ops.quantize import MX, ROW
from ...ops.weights import GROUP, SQUARE
from ..layers import E8M0, is_fp8
from ..narrow import layouts
from ..narrow.codes import Codes
from .files import Tensors

Block = tuple[int, int]

_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale")  # after a weight's whole name
_SCALE_NAMES = ("scale", "scale_weight", "qscale_weight")  # in place of "weight"
_SUB_BYTE = re.compile(r"(\bqweight|weight_packed|weight_scale_2|weight_global_scale|_proj_blocks)$")


class Value:
    """What one tensor of the model gets."""

    shape: tuple[int, ...]
    device: torch.device
    is_quantized = False

    def fill(self, out: Tensor) -> None:
        """Writes the values, with any scales applied."""
        raise NotImplementedError

    def check_scales(self) -> None:
        """Refuses now any scales that `fill` could not apply."""

    def kernel_block(self) -> Block | None:
        """The block, of those that our kernels take, which holds these scales exactly."""
        return next(iter(self.kernel_blocks()), None)

    def kernel_blocks(self) -> list[Block]:
        """All that would do, the best first."""
        return []

    def quantized(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """New FP8 values, and their scales for `kernel_block`."""
        raise NotImplementedError

    def narrow_form(self) -> Hashable:
        """If it can be packed, what the weights that are packed together must agree in. Else None."""
        return None

    def narrow(self, device: torch.device) -> Codes:
        raise NotImplementedError

    def transposed(self) -> "Value":
        shape = (*self.shape[:-2], *self.shape[:-3:-1])
        return Computed(shape, self.device, lambda: self.floats().mT, self.is_quantized)

    def floats(self) -> Tensor:
        self.fill(out := torch.empty(self.shape, dtype=torch.float32, device=self.device))
        return out


@dataclass
class Computed(Value):
    shape: tuple[int, ...]
    device: torch.device
    compute: Callable[[], Tensor]
    is_quantized: bool = False

    def fill(self, out: Tensor) -> None:
        out.copy_(self.compute())


@dataclass
class Stored(Value):
    """A tensor of the checkpoint, with the keys of its scales and zero points."""

    tensors: Tensors
    key: str
    scale: str | None = None
    zero: str | None = None
    stated: Sequence[Block] = ()
    turned: bool = False  # its last two axes are exchanged as it is read

    def __post_init__(self) -> None:
        form = self._turn(self.tensors.forms[self.key])
        self.shape, self.dtype, self.device = tuple(form.shape), form.dtype, self.tensors.device(self.key)
        self.is_quantized = self.scale is not None

    def fill(self, out: Tensor) -> None:
        if self.scale is None:
            out.copy_(self.codes())
            return
        block = self.block()
        scale, zero = (self._grid(key) if key else None for key in (self.scale, self.zero))
        codes = self.codes()
        for at in _matrices(self.shape):
            values = codes[at].float()
            if zero is not None:
                values -= _repeated(zero[at].float(), block, (1, 1), self.shape)
            out[at] = values.mul_(_repeated(_as_floats(scale[at]), block, (1, 1), self.shape))  # type: ignore[index]

    def check_scales(self) -> None:
        if self.scale:
            self.block()

    def kernel_blocks(self) -> list[Block]:
        if self.scale is None or (self.zero and self.tensors.read(self.zero).float().any()):
            return []
        own, powers_of_two = self.block(), self.tensors.forms[self.scale].itemsize == 1
        blocks = [ROW, SQUARE, GROUP, *([MX] if powers_of_two else [])]
        axes = [zip(own, _sizes(block, self.shape), self.shape[-2:], strict=True) for block in blocks]
        fits = [all(have >= extent or have % want == 0 for have, want, extent in each) for each in axes]
        return sorted((block for block, fit in zip(blocks, fits, strict=True) if fit), key=lambda x: x != own)

    def quantized(self, device: torch.device) -> tuple[Tensor, Tensor]:
        block = self.kernel_block()
        assert self.scale and block
        scale, stored = self.scales(block), self.tensors.read(self.scale)
        if (
            len(self.shape) == 2
            and not self.turned
            and stored.ndim <= 2
            and stored.numel() in (1, scale.numel())
        ):
            scale = scale if stored.shape == scale.shape else _as_floats(stored)  # a layer keeps their shape
        return _copy(self.codes(), device), _copy(scale, device)

    def transposed(self) -> "Stored":
        return replace(self, turned=not self.turned)

    def codes(self) -> Tensor:
        return self._turn(self.tensors.read(self.key))

    def scales(self, block: Block) -> Tensor:
        assert self.scale
        grid = self._grid(self.scale)
        grid = grid.view(torch.uint8) if block == MX else _as_floats(grid)
        grid = _repeated(grid, self.block(), _sizes(block, self.shape), self.shape)
        return grid.view(E8M0) if block == MX else grid

    def block(self) -> Block:
        """The elements that share a scale. Only the config can tell of ragged blocks of an unusual size."""
        assert self.scale
        form = self.tensors.forms[self.scale]
        grid = self._gridded(form)
        if len(self.shape) >= 2 and grid.shape[:-2] == self.shape[:-2] and grid.ndim >= 2 and grid.numel():
            (n, k), (down, across) = self.shape[-2:], grid.shape[-2:]
            even = max(n // down, 1), max(k // across, 1)
            by_rows = form.ndim < len(self.shape) and len(self.shape) > 2  # as (G, 2) is, for gate and up
            plausible = n % down == k % across == 0 and (even[0] in (1, even[1]) or by_rows)
            usual = [] if by_rows else [*self.stated, SQUARE, (n, k), (1, k), GROUP, MX]
            for rows, columns in [*usual, *([even] if plausible else [])]:
                if (ceil_div(n, rows), ceil_div(k, columns)) == (down, across):
                    return rows, columns
        raise Error(
            f"`{self.scale}` has shape {tuple(form.shape)}, which does not fit a weight of shape "
            f"{self.shape}: pass the folder with the config.json that names its blocks"
        )

    def _grid(self, key: str) -> Tensor:
        return self._gridded(self.tensors.read(key))

    def _gridded(self, scale: Tensor) -> Tensor:
        """With an axis for each of the weight's."""
        rank = len(self.shape)
        if scale.numel() == 1:
            return scale.reshape(()).expand(*self.shape[:-2], 1, 1)
        if scale.ndim == rank + 2 and scale.shape[-1] == scale.shape[-3] == 1:  # ModelOpt's blocks
            scale = scale[..., 0, :, 0]
        return (
            self._turn(scale)
            if scale.ndim >= rank
            else scale.reshape(*scale.shape, *(1,) * (rank - scale.ndim))
        )

    def _turn(self, x: Tensor) -> Tensor:
        return x.mT if self.turned else x


@dataclass
class Narrow(Value):
    """An integer or FP4 weight of the checkpoint."""

    layout: layouts.Layout
    device: torch.device
    turned: bool
    is_quantized = True

    def __post_init__(self) -> None:
        *lead, n, k = self.layout.shape
        self.key, self.shape = self.layout.key, (*lead, k, n) if self.turned else (*lead, n, k)

    def fill(self, out: Tensor) -> None:
        values = self.narrow(out.device).floats()
        out.copy_(values.mT if self.turned else values)

    def narrow_form(self) -> Hashable:
        layout = self.layout
        if self.turned or not layout.length or (len(self.shape) > 2 and not layout.is_sorted):
            return None
        return layout.scale_dtype, layout.group_sizes

    def narrow(self, device: torch.device) -> Codes:
        return self.layout.read(device)

    def transposed(self) -> "Narrow":
        return replace(self, turned=not self.turned)


Entry = Stored | Narrow


class Stacked(Value):
    """`parts[g]` holds expert g's weights, which follow one another along the rows."""

    def __init__(self, parts: list[list[Any]]) -> None:
        self.parts, first = parts, parts[0][0]
        self.every = [part for expert in parts for part in expert]
        if odd := next((x for x in self.every if x.shape != first.shape or len(x.shape) != 2), None):
            raise Error(
                f"`{odd.key}` has shape {odd.shape}, unlike its fellow experts: fetch the checkpoint again"
            )
        self.shape = (len(parts), len(parts[0]) * first.shape[0], first.shape[1])
        self.device, self.is_quantized = first.device, any(part.is_quantized for part in self.every)

    def fill(self, out: Tensor) -> None:
        for part, place in self._places(out):
            part.fill(place)

    def check_scales(self) -> None:
        for part in self.every:
            part.check_scales()

    def kernel_block(self) -> Block | None:
        each, first = [part.kernel_blocks() for part in self.every], self.every[0]
        straddles = len(self.parts[0]) > 1 and first.shape[0] % SQUARE[0]
        common = [
            x for x in each[0] if all(x in blocks for blocks in each) and not (x == SQUARE and straddles)
        ]
        return common[0] if common and len({part.dtype for part in self.every}) == 1 else None

    def quantized(self, device: torch.device) -> tuple[Tensor, Tensor]:
        block = self.kernel_block()
        assert block
        codes = torch.empty(self.shape, dtype=self.every[0].dtype, device=device)
        counts = map(ceil_div, self.shape[1:], _sizes(block, self.shape))
        scale = torch.empty(
            (len(codes), *counts), dtype=E8M0 if block == MX else torch.float32, device=device
        )
        for (part, its_codes), (_, its_scales) in zip(self._places(codes), self._places(scale), strict=True):
            its_codes.copy_(part.codes())
            its_scales.copy_(part.scales(block))
        return codes, scale

    def narrow_form(self) -> Hashable:
        """Experts read one input, so none can have an order of its own."""
        forms = {part.narrow_form() for part in self.every}
        is_one = len(forms) == 1 and None not in forms
        return forms.pop() if is_one and all(part.layout.is_sorted for part in self.every) else None

    def narrow(self, device: torch.device) -> Codes:
        wholes: dict[str, Tensor] = {}
        for at, part in enumerate(self.every):
            codes = part.narrow(device)
            for name in ("q", "scale", "zero", "coarse"):
                if (x := getattr(codes, name)) is not None:
                    if name not in wholes:
                        shape = (len(self.every), part.shape[0], x.shape[-1] if x.ndim else 1)
                        wholes[name] = torch.zeros(shape, dtype=x.dtype, device=device)
                    wholes[name][at] = x
        return Codes(groups=codes.groups, **{name: x.view(*self.shape[:2], -1) for name, x in wholes.items()})

    def _places(self, whole: Tensor) -> Iterator[tuple[Any, Tensor]]:
        for expert, matrix in zip(self.parts, whole, strict=True):
            yield from zip(expert, matrix.chunk(len(expert)), strict=True)


def paired(tensors: Tensors, scheme: layouts.Scheme, wanted: Container[str]) -> dict[str, Entry]:
    """Each tensor that is no other's scale or zero point. The keys that the model has are never those."""
    narrow: dict[str, Entry] = {}
    forms, found, taken = dict(tensors.forms), {}, set()
    for layout in layouts.find(tensors, scheme, wanted):
        if layout.key in narrow or (layout.key in forms and layout.key not in layout.keys.values()):
            raise Error(f"the checkpoint holds `{layout.key}` in two forms: remove one")
        narrow[layout.key] = Narrow(layout, tensors.device(layout.keys["q"]), layout.turned)
        for key in layout.keys.values():
            del forms[key]
    for key in forms:
        if _SUB_BYTE.search(key) and key not in wanted:
            raise Error(
                f"`{key}` belongs to weights of fewer than 8 bits, in a format that nothing names: "
                "pass the folder with the config.json that has their `quantization_config`"
            )
        names = [key + suffix for suffix in _SCALE_SUFFIXES]
        if is_fp8(forms[key].dtype) and key.rpartition(".")[2] == "weight":
            names += [key.removesuffix("weight") + name for name in _SCALE_NAMES]
        scale = next((name for name in names if name in forms and name not in wanted), None)
        if forms[key].ndim < 2 or (forms[key].itemsize > 1 and key.rpartition(".")[2] != "weight"):
            scale = None
        zero = f"{key}_zero_point" if scale and f"{key}_zero_point" in forms else None
        found[key] = Stored(tensors, key, scale, zero, scheme.blocks)
        taken |= {scale, zero}
    return narrow | {key: value for key, value in found.items() if key not in taken}


def is_idle_bias(key: str, entries: dict[str, Entry]) -> bool:
    """AutoGPTQ gives every layer a bias, of zeros where the model has none."""
    bias, weight = entries[key], entries.get(key.removesuffix("bias") + "weight")
    return isinstance(weight, Narrow) and isinstance(bias, Stored) and not bias.codes().float().any()


def check(value: Entry, wanted: torch.dtype) -> None:
    """Refuses bytes that would be taken for something that they are not."""
    if isinstance(value, Narrow):
        return
    forms, key = value.tensors.forms, value.key
    if value.scale is None:
        if value.dtype != wanted and wanted.is_floating_point and is_fp8(value.dtype):
            raise Error(
                f"`{key}` is FP8 but has no scale: add `{key}_scale`, of 1 if the codes are the values"
            )
        if (
            value.dtype in (torch.int8, torch.uint8, E8M0)
            and value.dtype != wanted
            and wanted.is_floating_point
        ):
            raise Error(
                f"`{key}` is {value.dtype}, where the model has floats: use an FP8 or a float checkpoint"
            )
        return
    if not is_fp8(value.dtype):
        raise Error(f"`{key}` has scales, but is {value.dtype} and not FP8: use an FP8 or a float checkpoint")
    if forms[value.scale].dtype not in (
        torch.uint8,
        E8M0,
        torch.bfloat16,
        torch.half,
        torch.float,
        torch.double,
    ):
        raise Error(f"`{value.scale}` is {forms[value.scale].dtype}: a scale is a float, or e8m0 as uint8")
    if value.zero and forms[value.zero].shape != forms[value.scale].shape and forms[value.zero].numel() > 1:
        raise Error(f"`{value.zero}` and `{value.scale}` differ in shape: fetch the checkpoint again")


def _as_floats(scale: Tensor) -> Tensor:
    return (scale.view(E8M0) if scale.dtype == torch.uint8 else scale).float()


def _copy(x: Tensor, device: torch.device) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=device).copy_(x)


def _sizes(block: Block, shape: tuple[int, ...]) -> Block:
    return (1, max(shape[-1], 1)) if block == ROW else block


def _matrices(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape[:-2]))


def _repeated(grid: Tensor, have: Block, want: Block, shape: tuple[int, ...]) -> Tensor:
    """From one value a block of `have` to one a block of `want`."""
    for axis in (-2, -1):
        starts = torch.arange(0, shape[axis], want[axis], device=grid.device)
        grid = grid.index_select(axis, (starts // have[axis]).clamp(max=grid.shape[axis] - 1))
    return grid
