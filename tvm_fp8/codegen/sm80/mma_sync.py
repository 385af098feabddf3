"""A wgmma as the mma.sync of its four warps, whose sums and first operand lie in the same registers."""

from tvm import tirx

from ...ir import Buffer, Expr, Stmt, cast, itemsize, like, seq, when
from ...tensor_intrin import warp, wgmma
from ...tensor_intrin.asynchronous import SHARED
from ...tensor_intrin.instruction import MatrixInstruction, Operand
from ...tensor_intrin.table import INSTRUCTIONS
from ..layouts.shared import CHUNK, CORE_ROWS
from ..tiles import ops
from ..tiles.kernel import COLUMN_GROUP, GROUP_VALUES, registers, unrolled
from ..tiles.panels import WARP_ROWS
from ..tiles.ptx import Rules, TensorCores, ptx
from ..warp.kernel import Place
from ..warp.nvidia import Nvidia
from ..warp.widen import widen

_CHUNKS = wgmma.K_BYTES // CHUNK  # along K; a lane gets one word of each, for each 8 rows


class MmaSync(TensorCores):
    def rules(self) -> Rules:
        """Each MMA has ended before the next step, so nothing is left to order."""
        nothing = dict.fromkeys((ops.MmaBegin, ops.MmaCommit, ops.MmaWait, ops.Pin), lambda _: seq())
        return {**nothing, ops.Mma: self.mma}

    def mma(self, step: ops.Mma) -> Stmt:
        whole, sums, count = INSTRUCTIONS[step.instruction], step.d.source, int(step.d.source.shape[0])
        row, a = self.row_for(whole), step.rows.source
        zero = unrolled("v", count, lambda v: tirx.BufferStore(sums, like(step.d, 0), [v]))
        steps = [when(tirx.Not(step.accumulate), zero)]
        if "float" not in row.d.dtype:  # `T.ptx` takes integer sums only as unsigned words
            sums = registers(sums.name + "_words", count, "uint32")
            steps.append(tirx.DeclBuffer(sums, data=step.d.source.data))
        if a.scope() == SHARED:
            a, top = registers("a", 2 * _CHUNKS, "uint32"), self.emitter.warp * WARP_ROWS
            steps += [tirx.AllocBuffer(a), self.load(a, step.rows, top, 2)]
        groups = 2 if whole.shape.n % (2 * COLUMN_GROUP) == 0 else 1
        b = registers("b", groups * _CHUNKS, "uint32")

        def columns(at: Expr) -> Stmt:
            products = [
                self.multiply(row, sums, (at * groups + x) * GROUP_VALUES, a, [b[x], b[groups + x]])
                for x in range(groups)
            ]
            load = self.load(b, step.columns, at * groups * COLUMN_GROUP, groups)
            return seq(tirx.AllocBuffer(b), load, *products)

        return seq(*steps, unrolled("n", whole.shape.n // (groups * COLUMN_GROUP), columns))

    def row_for(self, whole: MatrixInstruction) -> MatrixInstruction:
        types = whole.a.register_dtype, whole.b.dtype
        rows = (x for x in warp.UNSCALED_ROWS if self.kernel.architecture.has(x.needs))
        return next(x for x in rows if (x.a.dtype, x.b.dtype) == types)

    def load(self, words: Buffer, tile: Expr, top: Expr, groups: int) -> Stmt:
        """Matrices of 8 rows by a chunk go down, then along K. Eight lanes point at each one's rows."""
        layout, lane, size = self.emitter.layouts[tile.source], self.emitter.lane, itemsize(tile.source.dtype)
        *outer, row, column = (cast("int32", x) for x in tile.indices)
        row += top + lane // CORE_ROWS % groups * CORE_ROWS
        column += lane // (CORE_ROWS * groups) % _CHUNKS * (CHUNK // size)
        line, along = layout.oriented(row, column)
        address = self.emitter.swizzled(
            tile.source[(*outer, *layout.oriented(line + lane % CORE_ROWS, along))]
        )
        text = f"ldmatrix.sync.aligned.m8n8.x{groups * _CHUNKS}{'.trans' * layout.transposed}.shared.b16"
        return seq(ptx(text, *[words[at] for at in range(groups * _CHUNKS)], address))

    def multiply(self, row: MatrixInstruction, sums: Buffer, first: Expr, a: Buffer, b: list[Expr]) -> Stmt:
        vendor, d = Nvidia(self.kernel.architecture), [Place(sums, (first + x,)) for x in range(GROUP_VALUES)]
        if not row.a.widened_to:
            return vendor.multiply(row, d, [Place(a, (x,)) for x in range(2 * _CHUNKS)], [*map(Place.of, b)])
        steps: list[Stmt] = []

        def widened(operand: Operand, *words: Expr) -> list[Place]:
            wide = registers("wide", 2 * len(words), "uint32")
            values = [widen(x, half, operand, vendor.arch) for half in range(2) for x in words]
            steps.extend(
                [tirx.AllocBuffer(wide), *(tirx.BufferStore(wide, x, [at]) for at, x in enumerate(values))]
            )
            return [Place(wide, (at,)) for at in range(len(values))]

        for k in range(_CHUNKS):
            operands = widened(row.a, a[2 * k], a[2 * k + 1]), widened(row.b, b[k])
            steps.append(vendor.multiply(row, d, *operands))
        return seq(*steps)
