"""The PTX of Hopper's tensor-core steps."""

from tvm import tirx

from ...ir import Stmt, seq
from ...tensor_intrin import wgmma
from ...tensor_intrin.asynchronous import SHARED
from ...tensor_intrin.table import INSTRUCTIONS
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
        row, piece = INSTRUCTIONS[step.instruction], step.d.source
        tiles = [x for x in (step.rows, step.columns) if x.source.scope() == SHARED]
        words = (
            [] if len(tiles) == 2 else [step.rows.source[at] for at in range(int(step.rows.source.shape[0]))]
        )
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
        return seq(*views, ptx(wgmma.mnemonic(row), *values, *words, *descriptors, step.accumulate, *flags))
