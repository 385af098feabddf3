"""TVM's own block lowering, as far as tile kernels can use it."""

from typing import Any

import tvm
from tvm import s_tir

from ..guards import compact_buffers


def lower_blocks() -> Any:
    """Leaves loops, stores and tile-sized buffers. TVM's later memory and sync passes are unsafe here.

    for tile:                for tile:
      block sum_init:   ->     sum: [128, 128]
        sum = 0                sum = 0
    """
    t = s_tir.transform
    passes = [
        t.CanonicalizeLoop(),
        t.LowerInitBlock(),
        t.PlanAndUpdateBufferAllocationLocation(),
        t.ConvertBlocksToOpaque(),
        t.LiftThreadBinding(),
        compact_buffers(),
        t.UnifyThreadBinding(),
        t.LowerMatchBuffer(),
        t.LowerOpaqueBlock(),
    ]
    return tvm.transform.Sequential(passes, name="fp8.LowerBlocks")
