"""Every tensor-core instruction that we can emit, by name."""

from . import warp, wgmma

INSTRUCTIONS = {row.name: row for rows in (wgmma.ROWS, warp.ROWS) for row in rows}
