"""What a family of matmul schedules offers to `compile` and to the tuner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import s_tir
from tvm.target import Target

from .matmul import Matmul


@dataclass(frozen=True)
class Family:
    """One schedule function, driven by one frozen config of integers and booleans."""

    name: str  # tuning records hold it
    config: type
    accepts: Callable[[Matmul, Target], bool]
    space: Callable[[Matmul, Target], list[Any]]  # every config that fits
    heuristic: Callable[[Matmul, Target], Any]
    # Schedules the matmul's blocks and its tail. Other blocks are left to the caller.
    apply: Callable[[s_tir.Schedule, Matmul, Any, Target], None]
    # Why a config cannot be built, or None. Without it, a tuning record must be in `space`.
    objection: Callable[[Matmul, Any, Target], str | None] | None = None
    # A config's time, in any unit. The search starts where it is low.
    estimate: Callable[[Matmul, Any, Target], float] | None = None
    # Fields that only refine a tiling. The search tries many tilings before it varies these.
    details: tuple[str, ...] = ("stages", "band", "unroll", "prefetch")
