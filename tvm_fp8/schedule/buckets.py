"""The few values of M that kernels with a symbolic M are planned for. Each kernel is right for every M."""

BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def bucket(rows: int) -> int:
    return next((top for top in BUCKETS if rows <= top), BUCKETS[-1])
