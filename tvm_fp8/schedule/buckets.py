"""The values of M that kernels with a symbolic M are planned for. Each kernel is right for every M."""

BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)

_STEPS_A_DOUBLING = 16
_MOST_ROWS = 16384  # from here on, a ragged last tile costs under a percent


def bucket(rows: int) -> int:
    """Coarse: for an M that is only a guess, such as a typical group's. A record can serve its bucket."""
    return next((top for top in BUCKETS if rows <= top), BUCKETS[-1])


def step(rows: int) -> int:
    """Fine: M rounded up to a multiple of 16, or by at most a sixteenth."""
    unit = max(BUCKETS[0], (1 << (rows - 1).bit_length()) // (2 * _STEPS_A_DOUBLING))
    return min(max(-(-rows // unit), 1) * unit, _MOST_ROWS)


STEPS = tuple(sorted({*map(step, range(BUCKETS[0], _MOST_ROWS + 1, BUCKETS[0]))}))
