"""Cuts each matmul out of a function, with all that its kernel computes, and puts scheduled ones back.

TVM's schedule primitives want a pipeline in which each buffer is written once, and they act on
every reader of a buffer. A part is such a function, whatever surrounds it:

    G = x @ gate.T                      part 1(x, gate, G):        G = x @ gate.T
    U = x @ up.T                ->      part 2(x, up, G, y, y'):   U = x @ up.T
    y = y + silu(G) * U                                            y = y' + silu(G) * U

Here y' stands in for y until the part is put back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import tvm
from tvm import tirx

from ..ir import Buffer, Load, Stmt, Var, find, rewrite
from ..ir.blocks import Stage, plain_stages, root_block, top_nests, with_nests
from .effects import Effects, effects_of
from .matmul import Matmul, describe, is_view, recognize
from .untangle import restated, without_idle_stages

_SECTION = 16  # nests


@dataclass(frozen=True)
class Part:
    func: tirx.PrimFunc
    matmul: Matmul  # of `func`
    original: Matmul  # of the whole function
    stand_ins: dict[Buffer, Buffer]  # what each stands for

    def with_true_names(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        """What has become of the part, with no stand-ins in its body."""
        return func.with_body(_renamed(func.body, self.stand_ins))


def parts_of(func: tirx.PrimFunc) -> list[Part]:
    """One for each matmul that has no schedule yet, in their order."""
    parts, taken = [], set[int]()
    for stage in plain_stages(func):
        if stage.reduction_axes and stage.index not in taken and (matmul := describe(func, stage)):
            taken |= {member.index for member in matmul.stages}
            if part := _Cutter(effects_of(func), matmul, taken).part():
                parts.append(part)
    return parts


def with_parts(func: tirx.PrimFunc, new: Sequence[tuple[Part, tirx.PrimFunc]]) -> tirx.PrimFunc:
    """The function with what has become of some of its parts."""
    if not new:
        return func
    nests, allocated = [[nest] for nest in top_nests(func)], [*root_block(func).alloc_buffers]
    for part, result in new:
        for stage in part.original.stages:
            nests[stage.index] = []
        nests[part.original.total.index] = top_nests(part.with_true_names(result))
        allocated += root_block(result).alloc_buffers
    flat = [nest for group in nests for nest in group]
    return without_idle_stages(with_nests(func, flat, [*dict.fromkeys(allocated)]))


def in_sections(func: tirx.PrimFunc, schedule: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> tirx.PrimFunc:
    """Schedules a long function a few nests at a time, since each of TVM's primitives visits all of it."""
    if not root_block(func):
        return schedule(func)
    count = len(top_nests(func))
    try:
        return schedule(func) if count <= 2 * _SECTION else _sectioned(func, _starts(func), schedule)
    except tvm.error.InternalError:
        # TVM bug: to see whether a nest of symbolic size covers another's reads, it may divide by zero.
        return _sectioned(func, range(count), schedule)


def _starts(func: tirx.PrimFunc) -> list[int]:
    """Of sections that keep what can be inlined together with its readers."""
    effects = effects_of(func)
    spanned = {
        at
        for x, stage in effects.inlinable.items()
        for at in range(stage.index + 1, max(effects.users[x]) + 1)
    }
    starts = [0]
    for at in range(len(top_nests(func))):
        if at >= starts[-1] + _SECTION and at not in spanned:
            starts.append(at)
    return starts


def _sectioned(
    func: tirx.PrimFunc, starts: Sequence[int], schedule: Callable[[tirx.PrimFunc], tirx.PrimFunc]
) -> tirx.PrimFunc:
    effects, nests = effects_of(func), top_nests(func)
    done, allocated, attributes = [], [], dict[str, Any]()
    for start, end in pairwise([*starts, len(nests)]):
        used = [x for x in dict.fromkeys(find(nests[start:end], Var)) if x in effects.temporaries]
        own = [x for x in used if all(start <= at < end for at in effects.users[x])]
        shared = [x for x in used if x not in set(own)]
        body = with_nests(func, nests[start:end], own).body
        result = schedule(tirx.PrimFunc([*func.params, *shared], body, func.ret_type, func.attrs))
        done += top_nests(result)
        allocated += [*shared, *root_block(result).alloc_buffers]
        attributes |= dict(result.attrs)
    return with_nests(func, done, [*dict.fromkeys(allocated)]).with_attr(attributes)


class _Cutter:
    """The operands, the block scales and the epilogue each get inputs that are theirs alone."""

    def __init__(self, effects: Effects, matmul: Matmul, taken: set[int]) -> None:
        self.effects, self.matmul, self.taken = effects, matmul, taken
        self.results = {stage.output for stage in matmul.stages}
        self.own = [x for x in self.results if effects.is_private(x, matmul.stages) and self._is_read(x)]
        self.nests: list[tuple[int, Stmt]] = []
        self.inputs: list[Buffer] = []
        self.stand_ins: dict[Buffer, Buffer] = {}

    def part(self) -> Part | None:
        matmul, whole = self.matmul, self.effects.func
        decoded = [matmul.product.block.reads[x.read_index].source for x in (matmul.a, matmul.b) if x.decode]
        for buffer in decoded:
            decoded += self.effects.inlinable[buffer].inputs if buffer in self.effects.inlinable else ()
        self._add([matmul.product], lambda stage: is_view(whole, stage) or stage.output in set(decoded))
        self._add([matmul.total] if matmul.scale_block else [], lambda _: True)
        self._add(matmul.epilogue.stages, lambda _: True)
        outputs = [stage.output for stage in matmul.stages if stage.output not in set(self.own)]
        params = [*dict.fromkeys((*whole.params, *self.inputs, *outputs))]
        ordered = sorted(self.nests, key=lambda pair: pair[0])
        written = {store.buffer: None for _, nest in ordered for store in find(nest, tirx.BufferStore)}
        body = with_nests(
            whole, [nest for _, nest in ordered], [x for x in written if x in set(self.own)]
        ).body
        func = tirx.PrimFunc(params, body, whole.ret_type, whole.attrs).with_attr("tirx.noalias", True)
        found = recognize(func)
        return Part(func, found, matmul, self.stand_ins) if found else None

    def _is_read(self, buffer: Buffer) -> bool:
        return len(self.effects.users[buffer]) > 1

    def _add(self, members: list[Stage], inlines: Callable[[Stage], bool]) -> None:
        """Adds the stages, and the producers that a schedule will inline into them."""
        stages, inputs = [*members], dict[Buffer, None]()
        for stage in stages:
            for buffer in stage.inputs:
                producer = self.effects.inlinable.get(buffer)
                if buffer in set(self.own) and buffer in self.results:
                    continue
                if producer is None or producer.index in self.taken or not inlines(producer):
                    if not (stage.reduction_axes and buffer.same_as(stage.output)):
                        inputs[buffer] = None
                elif producer not in stages:
                    stages.append(producer)
        copied = [x.output for x in stages[len(members) :]]
        shared = [x for x in inputs if x in self.results or x in set(self.inputs)]
        names = {buffer: Var(buffer.name, buffer.ty) for buffer in (*copied, *shared)}
        self.own += [names[buffer] for buffer in copied]
        self.inputs += [names.get(buffer, buffer) for buffer in inputs]
        self.stand_ins |= {names[buffer]: buffer for buffer in shared}
        epilogue = self.matmul.epilogue
        for stage in stages:
            if stage in (epilogue.gate, epilogue.amax, *epilogue.followers):  # their axes are as they must be
                self.nests.append((stage.index, _renamed(stage.nest, names)))
            else:
                self.nests.append((stage.index, _restated(stage, names, stage.output in set(copied))))


def _restated(stage: Stage, names: dict[Buffer, Buffer], is_copy: bool) -> Stmt:
    """With new loops, in the order of its store, and exact regions. An update in place keeps its output."""
    if stage.reduction_axes:
        return restated(stage, _renamed(stage.store, names), stage.block.init.value)

    def load(node: Any) -> Any:
        return tirx.BufferLoad(names.get(node.source, node.source), node.indices)

    body = rewrite(stage.block.body, Load, load)
    return restated(stage, _renamed(body, {stage.output: names[stage.output]}) if is_copy else body)


def _renamed(node: Any, names: dict[Buffer, Buffer]) -> Any:
    return rewrite(node, Var, lambda var: names.get(var, var)) if names else node
