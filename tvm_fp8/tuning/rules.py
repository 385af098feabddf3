"""MetaSchedule's rule, postprocessor and mutator for every family of matmul schedules."""

import contextlib
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Instruction
from tvm.target import Target

from ..errors import Error
from ..hardware import targets
from ..ir.blocks import Stage, plain_stages
from ..match.matmul import Matmul, describe
from ..match.normalize import normalize
from ..records import annotations, lookup
from ..records.folders import CONFIG
from ..records.record import Record
from ..schedule import stages
from ..schedule.tile_config import TileConfig
from .space import Space, spaces

_OUR_SHARE_OF_MUTATIONS = 1.0  # beside TVM's, which add up to 1


def spaces_of(context: ms.TuneContext) -> dict[str, Space]:
    """By annotation key."""
    (func,) = context.mod.functions.values()
    with contextlib.suppress(Error):  # a matmul that we refuse is left to TVM's rules
        return {f"{CONFIG}{at}": space for at, space in enumerate(spaces(func, context.target))}
    return {}


def is_narrow(matmul: Matmul) -> bool:
    return min(tvm.DataType(x.dtype).bits for x in (matmul.a, matmul.b)) <= 16


@derived_object
class MatmulRule(ms.schedule_rule.PyScheduleRule):
    """Samples a config for each matmul with an operand of 16 bits or fewer, and keeps later rules off it.

    It must come first among the rules, and needs `MatmulPostproc`.
    """

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._spaces = {key: space for key, space in spaces_of(context).items() if is_narrow(space.matmul)}

    def apply(self, sch: s_tir.Schedule, block: Any) -> list[s_tir.Schedule]:
        func = stages.function(sch)
        if not self._spaces or annotations.configs(func):
            return [sch]
        root = stages.root(sch)
        children = sch.get_child_blocks(root)
        # A trace cannot say which blocks `normalize` will replace, and a tile kernel's function can have no
        # other shared memory, which TVM's rules would use.
        tiled = any(isinstance(space.configs[0], TileConfig) for space in self._spaces.values())
        own = range(len(children)) if tiled or normalize(func) is not func else _own_positions(func)
        for reserved in [children[at] for at in sorted(own)] + ([root] if len(own) == len(children) else []):
            sch.annotate(reserved, annotations.RESERVED, 1)
            sch.annotate(reserved, annotations.NO_RULE, "None")
        for key, space in self._spaces.items():
            sample(sch, root, key, space)
        return [sch]

    def clone(self) -> ms.ScheduleRule:
        return MatmulRule()


def sample(sch: s_tir.Schedule, root: Any, key: str, space: Space) -> None:
    """Only among the seeds, since a trace lists its candidates. Mutation reaches the other configs."""
    weights = 1 / np.arange(4, 4 + len(space.seeds))
    weights[0] += weights.sum() / 4  # so that even a small population has the heuristic's
    sch.annotate(root, key, sch.sample_categorical(space.seeds, (weights / weights.sum()).tolist()))


def _own_positions(func: tirx.PrimFunc) -> set[int]:
    """The stages that our schedules fuse, and the elementwise ones before them, which TVM would inline."""
    plain = plain_stages(func)
    own: dict[int, Stage] = {}
    for matmul in filter(None, (describe(func, stage) for stage in plain)):
        epilogue = matmul.epilogue
        members = [
            matmul.product,
            matmul.total,
            *matmul.epilogue.elementwise,
            epilogue.gate,
            epilogue.amax,
            *epilogue.followers,
        ]
        own |= {stage.position: stage for stage in filter(None, members) if is_narrow(matmul)}
    for stage in reversed(plain):
        if stage.is_map and any(member.loads(stage.output) for member in own.values()):
            own[stage.position] = stage
    return set(own)


@derived_object
class MatmulPostproc(ms.postproc.PyPostproc):
    """Spells out each sampled config, and rejects one that cannot fit before it is built.

    `others` are TVM's postprocessors. They run only if the function has blocks that are not ours.
    """

    def __init__(self, others: Sequence[ms.Postproc] = ()) -> None:
        self._others = list(others)

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._spaces = spaces_of(context)
        for other in self._others:
            other._initialize_with_tune_context(context)

    def apply(self, sch: s_tir.Schedule) -> bool:
        func = stages.function(sch)
        for key, value in annotations.configs(func).items():
            space = self._spaces.get(key)
            if space is None or not _fits(space, value):
                return False
            if not isinstance(value, str):
                root = stages.root(sch)
                sch.unannotate(root, key)
                sch.annotate(root, key, str(space.record(int(value))))
        if annotations.is_wholly_reserved(func):
            return True
        return not annotations.is_entangled(func) and all(other.apply(sch) for other in self._others)

    def clone(self) -> ms.Postproc:
        return MatmulPostproc([other.clone() for other in self._others])


def _fits(space: Space, value: Any) -> bool:
    if not isinstance(value, str):
        return int(value) < len(space)
    try:
        record = Record.parse(str(value))
        if space.index(record) is None:
            lookup.fitted(record, space.family, space.matmul, space.target)
    except ValueError:
        return False
    return record.problem == space.problem


@derived_object
class MatmulMutator(ms.mutator.PyMutator):
    """Changes one field of one matmul's config, and as few others as it takes to fit."""

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._spaces = spaces_of(context)
        self._random = np.random.default_rng(abs(int(context.rand_state)))

    def apply(self, trace: s_tir.Trace, _: Any) -> s_tir.Trace | None:
        notes = [x for x in trace.insts if x.kind.name == "Annotate" and str(x.attrs[0]) in self._spaces]
        if not notes:
            return None
        key = str(notes[self._random.integers(len(notes))].attrs[0])
        mine, space = [x for x in notes if x.attrs[0] == key], self._spaces[key]
        first, text = mine[0], mine[-1].inputs[1]  # the last is the postprocessor's
        index = space.index(Record.parse(str(text))) if isinstance(text, str) else None
        record = space.record(space.neighbour(index or 0, self._random))
        changed = Instruction(first.kind, [first.inputs[0], str(record)], first.attrs, [])
        instructions = [changed if x.same_as(first) else x for x in trace.insts]
        return s_tir.Trace(instructions, trace.decisions).simplified(remove_postproc=True)

    def clone(self) -> ms.Mutator:
        return MatmulMutator()


def space_generator(target: str | Target | None = None) -> ms.SpaceGenerator:
    """Our rule, postprocessor and mutator ahead of TVM's own for the target, which keep the other blocks."""
    kind = {"llvm": "llvm", "cuda": "cuda-tensorcore"}.get(targets.target(target).kind.name, "cuda")
    if kind == "cuda-tensorcore":
        import_module("tvm.s_tir.tensor_intrin")  # its rules name these
    return with_stock_rules(kind)


def with_stock_rules(kind: str) -> ms.SpaceGenerator:
    mutators = {mutator: float(share) for mutator, share in ms.Mutator.create(kind).items()}
    return ms.space_generator.PostOrderApply(
        sch_rules=[MatmulRule(), *ms.ScheduleRule.create(kind)],
        postprocs=[MatmulPostproc(ms.Postproc.create(kind))],
        mutator_probs={MatmulMutator(): _OUR_SHARE_OF_MUTATIONS, **mutators},
    )
