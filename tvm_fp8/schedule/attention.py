"""Chooses attention's tiles, and into how many parts a long context is split."""

import warnings

from tvm.target import Target

from ..hardware.targets import Feature, architecture, multiprocessors
from ..ir import ceil_div
from ..tensor_intrin import wgmma

_KEYS = 128
_MOST_STAGES = 6
_RESERVED = 20 * 1024  # bytes of shared memory: the slots of the stores, and barriers
_PLAIN = (1, 16, 32, 64, 2)  # without tensor cores: all of a tile's buffers fit in 48 KB
_FEWEST_STEPS = 2  # of a split
_CPU_TASKS = 16  # not its cores, so that the bits are the same on every machine
_MOST_SPLITS = 64
_FILLED = 0.85  # the share of the GPU that is worth no further split


def tiling(d: int, rows: int, token_scales: bool, target: Target) -> tuple[int, int, int, int, int]:
    """(warpgroups, the rows of each, keys, width, stages), for sequences of this many rows."""
    arch = architecture(target)
    if not arch.has(Feature.WGMMA):
        if target.kind.name != "llvm":
            message = "attention gets tensor cores only on Hopper, and is slow here"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return _PLAIN
    warpgroups = 1 if rows <= wgmma.M else 2
    # Beside the sums of 256 columns, the registers hold only a narrow partial sum, and few scales.
    keys, width = _KEYS // 2 if d > 128 and token_scales else _KEYS, 128 if d == 128 else 64
    queries, stage = 2 * warpgroups * wgmma.M * d, 2 * keys * (d + 4)
    stages = min((arch.shared_memory - _RESERVED - queries) // stage, _MOST_STAGES)
    return warpgroups, wgmma.M, keys, width, stages


def splits(tiles: int, keys: int, target: Target) -> int:
    """The fewest that keep most multiprocessors busy in the last round of tiles."""
    units = multiprocessors(target) or _CPU_TASKS
    counts = range(1, max(min(keys // (_FEWEST_STEPS * _KEYS), _MOST_SPLITS), 1) + 1)
    filled = {count: tiles * count / (ceil_div(tiles * count, units) * units) for count in counts}
    return next((count for count in counts if filled[count] >= _FILLED), max(counts, key=filled.__getitem__))
