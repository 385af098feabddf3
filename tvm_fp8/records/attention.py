"""A launch of attention's kernel as a problem to tune: the tilings that it may have, and the one it gets."""

import json
import warnings
import zlib
from dataclasses import asdict, astuple, dataclass, field, make_dataclass, replace
from itertools import product
from typing import Any

from tvm.target import Target

from ..hardware.targets import Feature, architecture
from ..kernels.attention.spec import HEAD_SIZES, AttentionSpec, Tiling
from ..schedule.family import Family
from . import folders, shipped
from .record import Problem, Record, machine

CALL = "fp8.attention_call"  # the attribute of a function that stands for a `Call` in a search

# A `Tiling`, as the dataclass that records and the search take.
_FIELDS = Tiling.__annotations__.items()
Config: Any = make_dataclass(
    "Tiling", [(x, kind, field(default=Tiling._field_defaults.get(x, 0))) for x, kind in _FIELDS], frozen=True
)
_MOST_HELD = {1: 232, 2: 216, 3: 144}  # by warpgroups: the registers that a thread's fragments may take


@dataclass(frozen=True)
class Call:
    """To the search it looks like its first matmul, of `batches` × `rows` × `columns` × `depth`."""

    spec: AttentionSpec  # with the heuristic's tiling
    shapes: tuple[tuple[int, ...], ...]  # of the kernel's arguments
    batches: int
    rows: int  # of a sequence, on average
    columns: int  # its keys; in a cache, as many as its page table can name
    promotes = True

    @property
    def depth(self) -> int:
        return self.spec.d

    @property
    def is_split(self) -> bool:
        return self.shapes[-1][0] > 1

    def problem(self, target: Target) -> Problem:
        """A record serves all sizes up to the same power of two."""
        x, sizes = self.spec, {"batch": self.batches, "rows": self.rows, "keys": self.columns}
        traits = {
            **{name: getattr(x, name) for name in ("causal", "softcap", "token_scales", "ragged", "packed")},
            "split": self.is_split,
            f"window={x.window}": x.window,
            f"page={x.page_size}": x.page_size,
            f"ones={x.ones}": x.ones,
            f"score={zlib.crc32((x.score or '').encode()):x}": x.score,
        }
        words = [
            *(f"{name}={1 << max(size - 1, 0).bit_length()}" for name, size in sizes.items()),
            f"heads={x.heads}/{x.kv_heads} d={x.d}",
            *(name for name, present in traits.items() if present),
        ]
        return Problem(machine(target), " ".join(["attention", *words]), x.out_dtype + " lse" * x.lse)

    def recorded(self, target: Target, users: bool = True) -> tuple[str, Any]:
        """(source, config)"""
        problem = self.problem(target)
        sources = [
            ("user", folders.ranked(x for x in folders.read(folder) if x.record.problem == problem))
            for folder in folders.folders() * users
        ]
        for source, records in [*sources, ("shipped", shipped.read())]:
            if record := next((x for x in records if x.problem == problem), None):
                try:
                    return source, self.fitted(record, target)
                except ValueError as error:
                    warnings.warn(f"skipped the tuning record `{record}`: {error}", RuntimeWarning, 1)
        return "heuristic", FAMILY.heuristic(self, target)  # type: ignore[arg-type]

    def fitted(self, record: Record, target: Target) -> Any:
        if reason := _why_unfit(self, config := record.config(FAMILY), target):
            raise ValueError(reason)
        return config

    def tiled(self, config: Any) -> AttentionSpec:
        return replace(self.spec, tiling=Tiling(*astuple(config)))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Call":
        spec, shapes, *sizes = json.loads(text).values()
        spec = {name: tuple(x) if isinstance(x, list) else x for name, x in spec.items()}
        spec["tiling"] = Tiling(*spec["tiling"])
        return cls(AttentionSpec(**spec), tuple(map(tuple, shapes)), *sizes)


def _heuristic(call: Any, _target: Target) -> Any:
    return Config(*call.spec.tiling)


def _why_unfit(call: Any, x: Any, _target: Target) -> str | None:
    """Only what would compute something else. The compiler refuses what is too large."""
    if min(x.warpgroups, x.rows, x.keys, x.stages) < 1 or x.keys % 32:
        return "its sizes must be positive, and its keys a multiple of 32"
    return None if x.width in _widths(call.spec) else f"its width must be among {_widths(call.spec)}"


def _widths(spec: AttentionSpec) -> list[int]:
    return [x for x in HEAD_SIZES if x == spec.d or (x < spec.d and not spec.ones)]


def _space(call: Any, target: Target) -> list[Any]:
    """Those that roughly fit. One that then does not build costs a trial."""
    spec, arch, first = call.spec, architecture(target), _heuristic(call, target)
    if arch.has(Feature.MMA_SYNC):
        choices = {"warpgroups": (1, 2, 3), "keys": (32, 64, 128, 192, 256), "stages": (2, 3, 4, 6)}
        choices |= {"skew": (False, True)} if arch.has(Feature.WGMMA) else {}
    else:
        choices = {"rows": (8, 16, 32, 64), "keys": (32, 64, 128)}
    if call.is_split:  # the steps decide where the parts end, so no other could be checked against these
        del choices["keys"]

    def fits(x: Any) -> bool:
        shared = 2 * x.warpgroups * x.rows * spec.d + x.stages * x.keys * (2 * spec.d + spec.ones)
        held = (spec.d + x.keys + x.width) // 2 + spec.ones + x.keys // 8
        within = shared < arch.shared_memory and held <= _MOST_HELD[x.warpgroups]
        return bool(within and (x.width == spec.d or not x.skew)) or not arch.has(Feature.MMA_SYNC)

    configs = (
        replace(first, width=width, **dict(zip(choices, values, strict=True)))
        for width, *values in product(_widths(spec), *choices.values())
    )
    return [first, *filter(fits, configs)]


# Its kernel is written with its tiles, so it takes no matmul and has no schedule to apply.
FAMILY = Family("attention", Config, lambda *_: False, _space, _heuristic, lambda *_: None, _why_unfit)
