"""The values of M that kernels with a symbolic M are planned for. Each kernel is right for every M."""

BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)

_STEPS_A_DOUBLING = 16
_MOST_ROWS = 16384  # from here on, a ragged last tile costs under a percent


def bucket(rows: int) -> int:
    """Coarse: for an M that is only a guess, such as a typical group's. A record can serve its bucket."""
    return next((top for top in BUCKETS if rows <= top), BUCKETS[-1])


def step(rows: int) -> int:
    """Fine: M rounded up to a multiple of 16, or by at most a sixteenth. A record names its M so."""
    return _rounded(rows, 1)


def half_step(rows: int) -> int:
    """Finer, for the heuristic: tiles are multiples of 8 wide, and a few more rows can cost one of those."""
    return step(rows) if rows <= BUCKETS[4] else _rounded(rows, 2)


def _rounded(rows: int, parts: int) -> int:
    unit = max(BUCKETS[0], (1 << (rows - 1).bit_length()) // (2 * _STEPS_A_DOUBLING)) // parts
    return min(max(-(-rows // unit), 1) * unit, _MOST_ROWS)


STEPS = tuple(sorted({*map(half_step, range(8, _MOST_ROWS + 1, 8))}))
