"""What can follow a matmul in registers: elementwise stages, a gate, and a quantizer."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from ..ir import static
from ..ir.blocks import Stage, is_private, is_temporary

QUANTIZER_BLOCK = 128
_MOST_PARTS = 2


@dataclass(frozen=True)
class Epilogue:
    """Elementwise stages; then `gate[i, j] = f(x[0, i, j], x[1, i, j])`, as in SwiGLU; then 1x128 scales.

    Every schedule fuses the elementwise stages, and only tile kernels fuse the rest.
    """

    elementwise: tuple[Stage, ...] = ()  # only the last one's output is needed elsewhere
    parts: int = 1  # the extent of the axis that the gate folds, which is the matmul's only batch axis
    gate: Stage | None = None
    amax: Stage | None = None  # the maximum over each block
    followers: tuple[Stage, ...] = ()  # what is computed from the maxima: scales, and quantized values


def recognize_epilogue(func: tirx.PrimFunc, stages: list[Stage], first: Stage, total: Stage) -> Epilogue:
    """`first` multiplies, and `total` ends the sum."""
    elementwise = _elementwise(func, stages, total)
    last = elementwise[-1] if elementwise else total
    early = [stage for stage in stages if stage.position < first.position]
    if last.guard is not None or not _are(last.store.indices, last.axes[: len(last.store.indices)]):
        return Epilogue(elementwise)
    gate = _gate(func, stages, last)
    source = gate or last
    amax, followers = _quantizer(func, stages, source) if len(source.output.shape) == 2 else (None, ())
    members = [last, *filter(None, (gate, amax)), *followers]
    late = [x for x in stages if x not in members and x not in early]
    if any(member.loads(other.output) for member in members[1:] for other in late):
        return Epilogue(elementwise)
    return Epilogue(elementwise, int(last.output.shape[0]) if gate else 1, gate, amax, followers)


def _elementwise(func: tirx.PrimFunc, stages: list[Stage], total: Stage) -> tuple[Stage, ...]:
    """The longest run of elementwise consumers that ends in one buffer."""
    members, best = [total], 1
    shape = list(total.output.shape)
    orders = {total.output: list(range(len(shape)))}  # which axis of the accumulator each dimension is
    for stage in stages:
        loads = [load for member in members for load in stage.loads(member.output)]
        if stage.position <= total.position or not loads:
            continue
        if stage.loads(stage.output):  # TVM cannot move an update in place
            break
        if stage.reduction_axes or not all(stage.is_permutation(load.indices) for load in loads):
            break
        axes = [{v: at for v, at in zip(x.indices, orders[x.source], strict=True)} for x in loads]
        whole = all(
            tvm.sym.Analyzer().can_prove_equal(stage.extent(v), shape[at]) for v, at in axes[0].items()
        )
        if (
            not whole
            or any(other != axes[0] for other in axes)
            or not _is_ready(func, stages, stage, members)
        ):
            break
        members.append(stage)
        if all(is_private(func, member.output, members) for member in members[:-1]):
            best = len(members)
        if not stage.is_map:
            break
        orders[stage.output] = [axes[0][v] for v in stage.store.indices]
    return tuple(members[1:best])


def _is_ready(func: tirx.PrimFunc, stages: list[Stage], stage: Stage, members: list[Stage]) -> bool:
    """Whether the stage's other inputs exist by the time the matmul runs, or can be inlined."""
    return all(
        other in members
        or (other.is_map and is_temporary(func, other.output) and _is_ready(func, stages, other, members[:1]))
        for other in stages
        if members[0].position < other.position < stage.position and stage.loads(other.output)
    )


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
    amax = next((x for x in _readers(stages, source) if x.reduction_axes), None)
    if amax is None or len(amax.axes) != 3 or not isinstance(amax.store.value, tirx.Max):
        return None, ()
    i, block, within = amax.axes
    blocks = amax.extent(block)
    if not (
        _are(amax.store.indices, [i, block])
        and _same_extents(amax, [rows, blocks, QUANTIZER_BLOCK])
        and equal(blocks * QUANTIZER_BLOCK, columns)
        and all(_are(x.indices[:1], [i]) for x in amax.loads(source.output))
        and all(equal(x.indices[1], block * QUANTIZER_BLOCK + within) for x in amax.loads(source.output))
    ):
        return None, ()

    by_block, followers = [amax], []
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
    members = [source, amax, *followers]
    inside = all(is_private(func, x.output, members) for x in (source, *by_block))
    ends = not any(_readers(followers, x) for x in followers if x not in by_block)
    return (amax, tuple(followers)) if inside and ends else (None, ())


def _readers(stages: list[Stage], stage: Stage) -> list[Stage]:
    return [other for other in stages if other is not stage and other.loads(stage.output)]


def _are(indices: Any, axes: list[Any]) -> bool:
    return len(indices) == len(axes) and all(x.same_as(y) for x, y in zip(indices, axes, strict=True))


def _same_extents(stage: Stage, extents: Any) -> bool:
    equal = tvm.sym.Analyzer().can_prove_equal
    return len(extents) == len(stage.axes) and all(
        equal(stage.extent(axis), extent) for axis, extent in zip(stage.axes, extents, strict=True)
    )
