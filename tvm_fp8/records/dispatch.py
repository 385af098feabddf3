"""Plans the few kernels that serve a symbolic M, and which of them each M gets."""

import numpy as np
from tvm import tirx
from tvm.target import Target

from ..schedule.buckets import STEPS
from . import lookup

Table = list[tuple[int, int]]  # (the most rows, the M that their kernel is planned for). The last has no end


def table(func: tirx.PrimFunc, target: Target, known: lookup.Sources, slack: float = 1.02) -> Table | None:
    """For the function's first matmul, or None if its family cannot compare values of M.

    An M takes another's kernel if that is estimated to need at most `slack` times as long as its own.
    """
    family, matmul = lookup.first_matmul(func, target) or (None, None)
    if family is None or matmul is None or family.for_rows is None:
        return None
    choices = lookup.recorded_for_rows(known(), family, matmul, STEPS, target)
    distinct, steps = list(dict.fromkeys(choices)), np.arange(len(STEPS))
    own = np.array([distinct.index(choice) for choice in choices])
    # A record keeps to its own M, so one of another family needs no estimate of its own.
    guess = (
        family.heuristic(matmul, target) if any(type(x) is not family.config for _, x in distinct) else None
    )
    configs = [config if type(config) is family.config else guess for _, config in distinct]
    times = family.estimates(matmul.with_rows(np.array(STEPS)[:, None]), configs, target)  # [step, config]
    guessed = np.array([source == "heuristic" for source, _ in distinct])
    serves = (times <= times[steps, own, None] * slack) & guessed & guessed[own, None]
    serves[steps, own] = True
    picks = np.where(serves & _cover(serves), times, np.inf).argmin(axis=1)
    ends = [*np.flatnonzero(np.diff(picks)), len(STEPS) - 1]
    return [(STEPS[at], STEPS[choices.index(distinct[picks[at]])]) for at in ends]


def _cover(serves: np.ndarray) -> np.ndarray:
    """Marks few columns that together serve every row."""
    chosen = np.zeros(serves.shape[1], bool)
    while (left := ~serves[:, chosen].any(axis=1)).any():
        chosen[serves[left].sum(axis=0).argmax()] = True
    return chosen
