"""A matmul's schedule as a `Schedule`, to read, to change or to store."""

from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from ..errors import Error
from ..hardware import targets
from ..match.matmul import recognize
from ..match.normalize import normalize
from .default import family_for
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
    matmul = recognize(func)
    family = matmul and family_for(matmul, resolved)
    name = targets.architecture(resolved).name
    if matmul is None or not family:
        raise Error(f"the function has no unscheduled matmul that {name} can take: see docs/spellings.md")
    config = family.heuristic(matmul, resolved) if config is None else config
    if type(config) is not family.config:
        raise Error(f"on {name} this matmul takes a {family.config.__name__}, not a {type(config).__name__}")
    if not (tensorize or isinstance(config, TileConfig)):
        raise Error(f"a {family.config.__name__}'s schedule has no untensorized form: leave `tensorize` out")
    sch = s_tir.Schedule(tvm.IRModule({_name(func): func}))
    sch.work_on(_name(func))
    family.apply(sch, matmul, config, resolved, *[] if tensorize else [False])
    return sch


def _name(func: tirx.PrimFunc) -> str:
    return str(func.attrs.get("global_symbol", "main"))
