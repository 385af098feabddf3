"""Recognises what else can follow a matmul's tail in registers: a gate, and a quantizer."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from ..ir import static
from ..ir.blocks import Stage, is_private, is_temporary

QUANTIZER_BLOCK = 128
_MOST_PARTS = 2


@dataclass(frozen=True)
class Sequel:
    """`gate[i, j] = f(x[0, i, j], x[1, i, j])`, as in SwiGLU, and then a scale for each 1x128 block."""

    parts: int = 1  # the extent of the axis that the gate folds, which is the matmul's only batch axis
    gate: Stage | None = None
    peak: Stage | None = None  # the maximum over each block
    followers: tuple[Stage, ...] = ()  # what is computed from the peaks: scales, and quantized values


def recognize_sequel(func: tirx.PrimFunc, stages: list[Stage], first: Stage, last: Stage) -> Sequel:
    """`first` and `last` are the matmul's own stages."""
    early = [stage for stage in stages if stage.position < first.position]
    if last.guard is not None or not _are(last.store.indices, last.axes[: len(last.store.indices)]):
        return Sequel()
    gate = _gate(func, stages, last)
    source = gate or last
    peak, followers = _quantizer(func, stages, source) if len(source.output.shape) == 2 else (None, ())
    members = [last, *filter(None, (gate, peak)), *followers]
    late = [x for x in stages if x not in members and x not in early]
    if any(member.loads(other.output) for member in members[1:] for other in late):
        return Sequel()
    return Sequel(int(last.output.shape[0]) if gate else 1, gate, peak, followers)


def _gate(func: tirx.PrimFunc, stages: list[Stage], last: Stage) -> Stage | None:
    readers, shape = _readers(stages, last), last.output.shape
    if len(readers) != 1 or len(shape) != 3 or static(shape[0]) != _MOST_PARTS:
        return None
    (gate,) = readers
    loads = gate.loads(last.output)
    fits = (
        gate.is_map
        and _are(gate.store.indices, gate.axes)
        and _same_extents(gate, shape[1:])
        and all(_are(x.indices[1:], gate.axes) for x in loads)
        and {static(x.indices[0]) for x in loads} == set(range(_MOST_PARTS))
    )
    return gate if fits and is_private(func, last.output, [last, gate]) else None


def _quantizer(
    func: tirx.PrimFunc, stages: list[Stage], source: Stage
) -> tuple[Stage | None, tuple[Stage, ...]]:
    equal = tvm.sym.Analyzer().can_prove_equal
    rows, columns = source.output.shape
    peak = next((x for x in _readers(stages, source) if x.reduction_axes), None)
    if peak is None or len(peak.axes) != 3 or not isinstance(peak.store.value, tirx.Max):
        return None, ()
    i, block, within = peak.axes
    blocks = peak.extent(block)
    if not (
        _are(peak.store.indices, [i, block])
        and _same_extents(peak, [rows, blocks, QUANTIZER_BLOCK])
        and equal(blocks * QUANTIZER_BLOCK, columns)
        and all(_are(x.indices[:1], [i]) for x in peak.loads(source.output))
        and all(equal(x.indices[1], block * QUANTIZER_BLOCK + within) for x in peak.loads(source.output))
    ):
        return None, ()

    by_block, followers = [peak], []
    for stage in stages:
        scales = [x for other in by_block if other is not stage for x in stage.loads(other.output)]
        if not scales:
            continue
        values = stage.loads(source.output)
        if (
            stage.reduction_axes
            or len(stage.axes) != 2
            or not _same_extents(stage, [rows, columns if values else blocks])
        ):
            return None, ()
        i, j = stage.axes
        own = j // QUANTIZER_BLOCK if values else j
        if not all(_are(x.indices, [i, j]) for x in values):
            return None, ()
        if not all(_are(x.indices[:1], [i]) and equal(x.indices[1], own) for x in scales):
            return None, ()
        followers.append(stage)
        if not values and is_temporary(func, stage.output) and _are(stage.store.indices, stage.axes):
            by_block.append(stage)
    members = [source, peak, *followers]
    inside = all(is_private(func, x.output, members) for x in (source, *by_block))
    ends = not any(_readers(followers, x) for x in followers if x not in by_block)
    return (peak, tuple(followers)) if inside and ends else (None, ())


def _readers(stages: list[Stage], stage: Stage) -> list[Stage]:
    return [other for other in stages if other is not stage and other.loads(stage.output)]


def _are(indices: Any, axes: list[Any]) -> bool:
    return len(indices) == len(axes) and all(x.same_as(y) for x, y in zip(indices, axes, strict=True))


def _same_extents(stage: Stage, extents: Any) -> bool:
    equal = tvm.sym.Analyzer().can_prove_equal
    return len(extents) == len(stage.axes) and all(
        equal(stage.extent(axis), extent) for axis, extent in zip(stage.axes, extents, strict=True)
    )
