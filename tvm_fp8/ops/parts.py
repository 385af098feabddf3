"""Arguments that are made of several arrays: a packed weight, and NVFP4's pair of scales."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ..errors import Error
from ..kernels.weights import WeightSpec
from ..runtime.arrays import Array, Shape
from .plan import Plan
from .program import Operation, Result


class Scales(NamedTuple):
    """Two levels, which are multiplied."""

    blocks: Any
    tensor: Any


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """What `pack_weight` makes. Its layout may change with any release, so it cannot be stored."""

    shape: Shape
    spec: WeightSpec | None  # None if it is best left as it came: `arrays` are then `q` and its scales
    arrays: tuple[Any, ...]  # its words, the scales and zero points of its groups, and a coarser scale

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape})"

    def __reduce__(self) -> Any:
        raise Error(
            "a packed weight cannot be stored: store its `q` and `scale`, and pack them after loading"
        )

    def __deepcopy__(self, _memo: Any) -> "PackedWeight":
        return self  # nothing changes it


# As a planner gets them, each with an `Array` or None for every array.
Weight = Array | PackedWeight | None
Scale = Array | Scales | None

_COMPOUND = frozenset((tuple, list, Scales, PackedWeight))


def call(operation: Operation, arguments: Sequence[Any], options: tuple[Hashable, ...]) -> Any:
    """As `operation(arguments, options)`, where some arguments may have several arrays."""
    if _COMPOUND.isdisjoint(map(type, arguments)):
        return operation(arguments, options)
    arrays: list[Any] = []
    forms: list[Any] = []
    for name, x in zip(operation.names, arguments, strict=False):
        if type(x) not in _COMPOUND:
            arrays.append(x)
            forms.append(None)
        elif isinstance(x, PackedWeight) and name in ("b", "q"):
            arrays += x.arrays
            forms.append((x.shape, x.spec, len(x.arrays)))
        elif not isinstance(x, PackedWeight) and name.startswith("scale") and len(x) == len(Scales._fields):
            arrays += x
            forms.append(Scales)
        else:
            raise Error(f"`{name}` is a {type(x).__name__}: pass a NumPy, torch, TVM or other DLPack array")
    return _flattened(operation, tuple(forms))(arrays, options)


@functools.cache
def _flattened(operation: Operation, forms: tuple[Any, ...]) -> Operation:
    counts = [1 if x is None else len(Scales._fields) if x is Scales else x[-1] for x in forms]

    def planner(plan: Plan, *flat: Any) -> Result:
        rest = iter(flat)
        parts = [tuple(islice(rest, count)) for count in counts]
        arguments = [
            x[0] if form is None else Scales(*x) if form is Scales else PackedWeight(form[0], form[1], x)
            for form, x in zip(forms, parts, strict=True)
        ]
        return operation.planner(plan, *arguments, *rest)

    flat = Operation(planner)
    flat.names = [name for name, count in zip(operation.names, counts, strict=False) for _ in range(count)]
    return flat
