"""A matmul's schedule as a `Schedule`, to read, to change or to store."""

import contextlib
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from ..errors import Error, summary
from ..hardware import targets
from ..match.effects import effects_of
from ..match.matmul import Matmul
from ..match.normalize import normalize
from ..match.parts import parts_of, with_parts
from .default import FAMILIES, family_for
from .tile_config import TileConfig


def schedule_matmul(
    func: tirx.PrimFunc, target: str | Target | None = None, config: Any = None, *, tensorize: bool = True
) -> s_tir.Schedule:
    """Schedules the function's first matmul, and what can be fused after it. `compile` takes its `.mod`.

    With no `config`, the heuristic picks one. With `tensorize=False`, a `TileConfig`'s schedule keeps its
    loops, and compiles for "llvm" as its own reference.
    """
    if not isinstance(func, tirx.PrimFunc):
        raise Error(f"cannot schedule a {type(func).__name__}: pass a PrimFunc")
    resolved, func = targets.target(target), normalize(func.with_attr("global_symbol", _name(func)))
    part = next(iter(parts_of(func)), None)
    family = part and family_for(part.matmul, resolved)
    name = targets.architecture(resolved).name
    if part is None or not family:
        raise Error(f"the function has no unscheduled matmul that {name} can take: see docs/spellings.md")
    config = family.heuristic(part.matmul, resolved) if config is None else config
    family = next(
        (x for x in FAMILIES if type(config) is x.config and x.accepts(part.matmul, resolved)), family
    )
    if type(config) is not family.config:
        raise Error(f"on {name} this matmul takes a {family.config.__name__}, not a {type(config).__name__}")
    if not (tensorize or isinstance(config, TileConfig)):
        raise Error(f"a {family.config.__name__}'s schedule has no untensorized form: leave `tensorize` out")

    def applied(to: tirx.PrimFunc, matmul: Matmul) -> s_tir.Schedule:
        sch = _schedule_of(to)
        family.apply(sch, matmul, config, resolved, *[] if tensorize else [False])
        return sch

    effects = effects_of(func)
    maps = {stage.output for stage in effects.stages if stage.is_map} & effects.temporaries
    if maps <= effects.inlinable.keys():
        with contextlib.suppress(s_tir.ScheduleError, KeyError):  # so that a trace replays on the whole
            return applied(func, part.original)
    try:
        return _schedule_of(with_parts(func, [(part, applied(part.func, part.matmul).mod[_name(func)])]))
    except s_tir.ScheduleError as error:
        raise Error(f"{config} cannot schedule this matmul ({summary(error)}): try another config") from error


def _schedule_of(func: tirx.PrimFunc) -> s_tir.Schedule:
    sch = s_tir.Schedule(tvm.IRModule({_name(func): func}))
    sch.work_on(_name(func))
    return sch


def _name(func: tirx.PrimFunc) -> str:
    return str(func.attrs.get("global_symbol", "main"))
