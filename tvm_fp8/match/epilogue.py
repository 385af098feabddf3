"""What can follow a matmul in registers: elementwise stages, a gate, and a quantizer."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from ..ir import Load, find, static, uses
from ..ir.blocks import Stage, is_temporary
from .effects import Effects, is_injective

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
    updates: bool = False  # it reads the elements that it replaces

    @property
    def stages(self) -> list[Stage]:
        return [*self.elementwise, *filter(None, (self.gate, self.amax)), *self.followers]


def recognize_epilogue(
    effects: Effects, first: Stage, total: Stage, is_decoded: bool, only_elementwise: bool
) -> Epilogue:
    """`first` multiplies, and `total` ends the sum. The kernel runs in the place of `total`."""
    elementwise, upright = _elementwise(effects, first, total)
    last = elementwise[-1] if elementwise else total
    plain = Epilogue(elementwise, updates=last.output in effects.sources(last))
    if only_elementwise or last.guard is not None or plain.updates or not upright:
        return plain
    part, row = first.store.indices[0], first.store.indices[-2]
    shares_a = not any(uses(x, part) and uses(x, row) for x in find(first.store.value.b, Load))
    gate = _gate(effects, last) if shares_a else None  # a stage has room for both parts of B alone
    source = gate or last
    amax, followers = _quantizer(effects, source) if len(source.output.shape) == 2 else (None, ())
    if is_decoded and not amax:  # the tiles of a gate alone may overhang its halves
        return plain
    whole = Epilogue(elementwise, int(last.output.shape[0]) if gate else 1, gate, amax, followers)
    members = [first, total, *whole.stages]
    for stage in whole.stages[len(elementwise) :]:
        others = [x for x in members if x is not stage]
        if stage is not amax and any(effects.may_alias(stage.output, x) for x in effects.sources(stage)):
            return plain
        if not (_can_join(effects, stage, total, members) and _is_apart(effects, stage, others)):
            return plain
    return whole


def _elementwise(effects: Effects, first: Stage, total: Stage) -> tuple[tuple[Stage, ...], bool]:
    """The longest run of elementwise consumers that ends in one buffer, and whether that is upright."""
    members, best, upright = [first, total], 2, True
    shape = list(total.output.shape)
    orders = {total.output: list(range(len(shape)))}  # which axis of the accumulator each dimension is
    for stage in effects.stages:
        loads = [load for buffer, loads in stage.inputs.items() if buffer in orders for load in loads]
        if stage.index <= total.index or not loads:
            continue
        if stage.reduction_axes or not all(stage.is_permutation(load.indices) for load in loads):
            break
        axes = [{v: at for v, at in zip(x.indices, orders[x.source], strict=True)} for x in loads]
        whole = all(
            tvm.sym.Analyzer().can_prove_equal(stage.extent(v), shape[at]) for v, at in axes[0].items()
        )
        steered = uses([stage.guard, stage.store.indices], *orders)  # the sums would decide what is stored
        if not whole or steered or any(other != axes[0] for other in axes):
            break
        if first is not total and not _has_edges(stage, shape[-2:]):
            break
        if not (_can_join(effects, stage, total, members) and _is_apart(effects, stage, [first, total])):
            break
        members.append(stage)
        if all(effects.is_private(buffer, members) for buffer in orders):
            best, upright = len(members), _are(stage.store.indices, sorted(axes[0], key=axes[0].__getitem__))
        if stage.output not in effects.inlinable:
            break
        orders[stage.output] = [axes[0][v] for v in stage.store.indices]
    return tuple(members[2:best]), upright


def _has_edges(stage: Stage, extents: list[Any]) -> bool:
    """Scaled sums are not padded, so a tile kernel needs their M and N to be extents of its output."""
    equal = tvm.sym.Analyzer().can_prove_equal
    return all(any(equal(extent, size) for size in stage.output.shape) for extent in extents)


def _can_join(effects: Effects, stage: Stage, total: Stage, members: list[Stage]) -> bool:
    """Whether the stage can run as early as `total`, and in any order of its elements."""
    if stage.loads(stage.output) and not (stage.reads_in_place and is_injective(stage)):
        return False
    return effects.can_move_up(stage, total, members)


def _is_apart(effects: Effects, stage: Stage, others: list[Stage]) -> bool:
    """Whether it writes nothing that they read: one tile is stored while another is still summed."""
    read = {buffer for other in others for buffer in effects.sources(other)} - {x.output for x in others}
    return effects.is_private(stage.output, [stage, *others]) or not any(
        effects.may_alias(stage.output, buffer) for buffer in read
    )


def _gate(effects: Effects, last: Stage) -> Stage | None:
    readers, shape = effects.readers(last), last.output.shape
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
    inlines = last.reduction_axes or last.output in effects.inlinable
    return gate if fits and inlines and effects.is_private(last.output, [last, gate]) else None


def _quantizer(effects: Effects, source: Stage) -> tuple[Stage | None, tuple[Stage, ...]]:
    equal = tvm.sym.Analyzer().can_prove_equal
    rows, columns = source.output.shape
    amax = next((x for x in effects.readers(source) if x.reduction_axes), None)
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
    for stage in effects.stages:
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
        if not values and is_temporary(effects.func, stage.output) and _are(stage.store.indices, stage.axes):
            by_block.append(stage)
    members = [source, amax, *followers]
    inside = all(effects.is_private(x.output, members) for x in (source, *by_block))
    ends = not any(y.loads(x.output) for x in followers if x not in by_block for y in followers)
    return (amax, tuple(followers)) if inside and ends else (None, ())


def _are(indices: Any, axes: list[Any]) -> bool:
    return len(indices) == len(axes) and all(x.same_as(y) for x, y in zip(indices, axes, strict=True))


def _same_extents(stage: Stage, extents: Any) -> bool:
    equal = tvm.sym.Analyzer().can_prove_equal
    return len(extents) == len(stage.axes) and all(
        equal(stage.extent(axis), extent) for axis, extent in zip(stage.axes, extents, strict=True)
    )
