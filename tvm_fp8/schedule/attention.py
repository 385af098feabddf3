"""Chooses attention's tiles, and into how many parts a long context is split."""

import warnings
from typing import Any

from tvm.target import Target

from ..codegen.tiles import budget
from ..hardware.targets import Feature, architecture, multiprocessors
from ..ir import ceil_div
from ..tensor_intrin import wgmma

ONES = 8  # columns: the fewest by which an MMA can grow
_KEYS, _MOST_KEYS = 128, 192
_MOST_STAGES = 6
_MANY_ROWS, _VERY_MANY_ROWS = 1024, 8192  # the larger a tile, the more of the last one is wasted
_RESERVED = 20 * 1024  # bytes of shared memory: the slots of the stores, and barriers
_PLAIN = (1, 16, 32, 64, 2)  # without tensor cores: all of a tile's buffers fit in 48 KB
_CPU_TASKS = 16  # not its cores, so that the bits are the same on every machine
_SPLITS = ((16, 128), (64, 1024))  # so many need so many keys each: the merge takes longer for more
_FILLED = 0.85  # the share of the GPU that is worth no further split


def tiling(d: int, rows: int, token_scales: bool, scored: bool, target: Target) -> tuple[Any, ...]:
    """The fields of a `Tiling`, for sequences of this many rows. `scored` is with a `score` of the user's."""
    arch = architecture(target)
    if not arch.has(Feature.MMA_SYNC):
        if target.kind.name != "llvm":
            message = "attention gets tensor cores only on NVIDIA's GPUs from sm_80 on, and is slow here"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return _PLAIN
    if not arch.has(Feature.WGMMA):  # for mma.sync, in 99 KB, and with no registers from the spare warps
        return 1 if rows <= wgmma.M or d > 128 else 2, wgmma.M, _KEYS * 64 // d, 64, 3
    is_lean = not (token_scales or scored)  # else a thread holds a value for each of its columns
    # Narrow heads leave registers for longer steps, and for a third warpgroup in place of the skew.
    many_rows = _VERY_MANY_ROWS if is_lean else _MANY_ROWS
    warpgroups = 1 if rows <= wgmma.M else 3 if d == 64 and rows >= many_rows else 2
    is_long = d == 64 and rows >= _MANY_ROWS and is_lean
    skew = warpgroups == 2 and not scored and (d == 128 or (d == 64 and not token_scales))
    # A lone warpgroup waits for each of its own steps, so a second block works meanwhile.
    resident = 2 if warpgroups == 1 and d <= 128 else 1
    # Beside that block, or the sums of 256 columns, the registers hold fewer scores or narrower partial sums.
    keys = _MOST_KEYS if is_long else _KEYS // 2 if resident > 1 or (d > 128 and token_scales) else _KEYS
    width = 128 if d == 128 else 64
    queries, stage = 2 * warpgroups * wgmma.M * d, keys * (2 * d + ONES)  # the ones, or two scales
    room = budget.room_for(resident, arch.shared_memory) - _RESERVED // resident - queries
    return warpgroups, wgmma.M, keys, width, min(room // stage, _MOST_STAGES), skew, resident


def ones(d: int, tokens: int, target: Target) -> int:
    """Columns of ones in V spare an addition for each score. Few tokens wait for memory instead."""
    return ONES if architecture(target).has(Feature.WGMMA) and d <= 128 and tokens > _KEYS else 0


def splits(tiles: int, keys: int, resident: int, target: Target) -> int:
    """The fewest that keep most multiprocessors busy in the last round of tiles."""
    units = (multiprocessors(target) or _CPU_TASKS) * resident
    counts = range(1, max(1, *(min(most, keys // each) for most, each in _SPLITS)) + 1)
    filled = {count: tiles * count / (ceil_div(tiles * count, units) * units) for count in counts}
    return next((count for count in counts if filled[count] >= _FILLED), max(counts, key=filled.__getitem__))
