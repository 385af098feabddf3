"""The PTX of Hopper's tensor-core steps."""

from tvm import tirx

from ...ir import Stmt, seq
from ...tensor_intrin import wgmma
from ..tiles import ops
from ..tiles.kernel import registers
from ..tiles.ptx import Rules, TensorCores, ptx


class Wgmma(TensorCores):
    def rules(self) -> Rules:
        return {
            ops.Mma: self.mma,
            ops.MmaBegin: lambda _: ptx("wgmma.fence.sync.aligned"),
            ops.MmaCommit: lambda _: ptx("wgmma.commit_group.sync.aligned"),
            ops.MmaWait: lambda step: ptx("wgmma.wait_group.sync.aligned", step.in_flight),
        }

    def mma(self, step: ops.Mma) -> Stmt:
        row, piece, tiles = self.kernel.instruction, step.d.source, (step.rows, step.columns)
        layouts = [self.emitter.layouts[tile.source] for tile in tiles]
        descriptors = [
            self.emitter.descriptor(tile, layout.wgmma_descriptor(tile.source.shape))
            for tile, layout in zip(tiles, layouts, strict=True)
        ]
        views = []
        if "float" not in row.d.dtype:  # `T.ptx` takes integer sums only as unsigned words
            piece = registers(piece.name + "_words", int(piece.shape[0]), "uint32")
            views.append(tirx.DeclBuffer(piece, data=step.d.source.data))
        values = [piece[at] for at in range(int(piece.shape[0]))]
        flags = wgmma.immediates(row, *(layout.transposed for layout in layouts))
        return seq(*views, ptx(wgmma.mnemonic(row), *values, *descriptors, step.accumulate, *flags))
