"""The PTX of Hopper's tensor-core steps."""

from ...ir import Expr
from ...tensor_intrin import wgmma
from ..tiles import ops
from ..tiles.ptx import Rules, TensorCores, ptx


class Wgmma(TensorCores):
    def rules(self) -> Rules:
        return {
            ops.Mma: self.mma,
            ops.MmaBegin: lambda _: ptx("wgmma.fence.sync.aligned"),
            ops.MmaCommit: lambda _: ptx("wgmma.commit_group.sync.aligned"),
            ops.MmaWait: lambda step: ptx("wgmma.wait_group.sync.aligned", step.in_flight),
        }

    def mma(self, step: ops.Mma) -> Expr:
        row, piece, tiles = self.kernel.instruction, step.d.source, (step.rows, step.columns)
        layouts = [self.emitter.layouts[tile.source] for tile in tiles]
        descriptors = [
            self.emitter.descriptor(tile, layout.wgmma_descriptor(tile.source.shape))
            for tile, layout in zip(tiles, layouts, strict=True)
        ]
        values = [piece[at] for at in range(int(piece.shape[0]))]
        flags = wgmma.immediates(row, *(layout.transposed for layout in layouts))
        return ptx(wgmma.mnemonic(row), *values, *descriptors, step.accumulate, *flags)
