"""Picks the schedule of a function that has none."""

import difflib
import warnings
from collections.abc import Callable
from typing import Any

from tvm import s_tir, tirx
from tvm.target import Target

from ..match.matmul import ACCUMULATE, EXPECTED_BATCH, EXPECTED_ROWS, Matmul, recognize
from ..match.normalize import normalize
from ..match.refusal import refuse_slow_matmuls
from ..match.widening import widen_operands
from . import blackwell, cpu, hopper, warp_family
from .elementwise import schedule_remaining
from .family import Family

# The first that accepts a matmul schedules it.
FAMILIES: tuple[Family, ...] = (
    hopper.FAMILY,
    blackwell.FAMILY,
    warp_family.FAMILY,
    cpu.FAMILY,
)

Chooser = Callable[[Family, Matmul, Target], Any]


def family_for(matmul: Matmul, target: Target) -> Family | None:
    return next((family for family in FAMILIES if family.accepts(matmul, target)), None)


def by_heuristic(family: Family, matmul: Matmul, target: Target) -> Any:
    return family.heuristic(matmul, target)


def prepared(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """With its matmuls in the form, and of the types, that the target's families take."""
    return widen_operands(normalize(func), lambda matmul: family_for(matmul, target))


def schedule_function(func: tirx.PrimFunc, target: Target, choose: Chooser = by_heuristic) -> tirx.PrimFunc:
    """Schedules each matmul with the config that `choose` gives, then the other blocks."""
    _warn_of_misspelt_attributes(func)
    func = prepared(func, target)
    sch = None  # one for all: a new one could not prove that ragged tiles cover what the next matmul reads
    while (matmul := recognize(func)) and (family := family_for(matmul, target)):
        sch = sch or s_tir.Schedule(func)
        family.apply(sch, matmul, choose(family, matmul, target), target)
        (func,) = sch.mod.functions.values()
    if target.kind.name != "llvm":
        refuse_slow_matmuls(func)
    return schedule_remaining(func, target)


def _warn_of_misspelt_attributes(func: tirx.PrimFunc) -> None:
    ours = ACCUMULATE, EXPECTED_ROWS, EXPECTED_BATCH
    for name in map(str, func.attrs.keys()):
        if name not in ours and (meant := difflib.get_close_matches(name, ours, 1, cutoff=0.8)):
            message = f"the function attribute {name} has no effect: did you mean {meant[0]}?"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
