"""What a family of matmul schedules offers to `compile` and to the tuner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import s_tir
from tvm.target import Target

from ..match.matmul import Matmul


@dataclass(frozen=True)
class Family:
    """One schedule function, driven by one frozen config of integers and booleans."""

    name: str  # tuning records hold it
    config: type
    accepts: Callable[[Matmul, Target], bool]
    space: Callable[[Matmul, Target], list[Any]]  # every config that fits
    heuristic: Callable[[Matmul, Target], Any]
    # Schedules the matmul's blocks and its epilogue. Other blocks are left to the caller.
    apply: Callable[[s_tir.Schedule, Matmul, Any, Target], None]
    # Why a config cannot be built, or None. Without it, a tuning record must be in `space`.
    why_unfit: Callable[[Matmul, Any, Target], str | None] | None = None
    # A config's time, in any unit. The search starts where it is low.
    estimate: Callable[[Matmul, Any, Target], Any] | None = None
    # Fields that only refine a tiling. The search tries many tilings before it varies these.
    details: tuple[str, ...] = ("stages", "band", "unroll", "prefetch")
    # The heuristic's config for each of many M. Its `estimate` then takes arrays for M and for the fields.
    for_rows: Callable[[Matmul, Sequence[int], Target], list[Any]] | None = None

    def estimates(self, matmul: Matmul, configs: Sequence[Any], target: Target) -> np.ndarray:
        assert self.estimate is not None
        if self.for_rows is None:
            return np.array([self.estimate(matmul, config, target) for config in configs])
        return np.asarray(self.estimate(matmul, stacked(configs), target))


def stacked(configs: Sequence[Any], chosen: Any = slice(None)) -> Any:
    """One config whose fields are arrays, with an element for each of the chosen configs."""
    columns = np.array([[*vars(config).values()] for config in configs], "int64")[chosen].T
    return type(configs[0])(**dict(zip(vars(configs[0]), columns, strict=True)))
