"""Every tensor-core instruction that we can emit, by name."""

from . import tcgen05, warp, wgmma

INSTRUCTIONS = {row.name: row for rows in (wgmma.ROWS, tcgen05.ROWS, warp.WARP_ROWS) for row in rows}
