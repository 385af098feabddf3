"""Every tensor-core instruction that we can emit, by name."""

from . import tcgen05, warp, wgmma

INSTRUCTIONS = {row.name: row for row in (*wgmma.ROWS, *wgmma.REGISTER_ROWS, *tcgen05.ROWS, *warp.WARP_ROWS)}
