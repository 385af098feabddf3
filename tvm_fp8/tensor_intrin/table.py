"""Every tensor-core instruction that we can emit, by name."""

from . import wgmma

INSTRUCTIONS = {row.name: row for rows in (wgmma.ROWS,) for row in rows}
