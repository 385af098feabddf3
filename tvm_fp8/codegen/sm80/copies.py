"""Where there is no TMA, the spare warp makes its copies."""

from tvm import tirx

from ...hardware.targets import Feature
from ...ir import Expr, Stmt, all_of, bits, cast, ceil_div, itemsize, rewrite, seq, when
from ..layouts.shared import CHUNK, SharedLayout
from ..tiles import ops
from ..tiles.kernel import FETCH, PRODUCERS, WARP, Kernel, in_role, registers, role_of, unrolled
from ..tiles.verify import require


def copy_by_lanes(kernel: Kernel) -> Kernel:
    """Its lanes take the chunks of a box in turn. What lies beyond the tensor becomes zeros.

    load:               ->   fetch:; for i:
      load_tile(k, K)          copy_word(k, corner, K)
    """
    if kernel.architecture.has(Feature.TMA):
        return kernel
    analyzer, corners = kernel.analyzer(), []
    require(kernel.cluster == 1, (), f"{kernel.architecture.name} has no clusters")

    def by_chunks(step: ops.LoadTile) -> Stmt:
        tensor, layout = step.source.source, kernel.storage_of(step.to.source).layout or SharedLayout()
        each = CHUNK * 8 // bits(tensor.dtype)
        whole = itemsize(tensor.dtype) and analyzer.can_prove(tensor.shape[-1] % each == 0)
        require(whole, (), f"without TMA, a row of {tensor.name} is whole chunks of {CHUNK} bytes, of no FP4")
        chunks = step.columns // each
        count, rank = step.rows * chunks, len(tensor.shape)
        # In registers, or TVM's simplifier would work through a page's lookup for each use of it.
        corners.append(corner := registers("corner", rank, "int32"))
        fill = [tirx.BufferStore(corner, cast("int32", x), [at]) for at, x in enumerate(step.source.indices)]

        def copy(turn: Expr) -> Stmt:
            at = turn * WARP + kernel.thread % WARP
            row, chunk = at // chunks, at % chunks
            source = _moved(tensor[tuple(corner[x] for x in range(rank))], row, chunk * each)
            to = _moved(step.to, *layout.oriented(row, chunk * (CHUNK // itemsize(step.to.source.dtype))))
            inside = zip(source.indices, tensor.shape, strict=True)
            valid = all_of(cast("uint32", x) < cast("uint32", n) for x, n in inside)
            return when(at < count if count % WARP else None, ops.CopyWord(to, source, valid, CHUNK))

        return seq(*fill, unrolled("turn", ceil_div(count, WARP), copy))

    def on_role(stmt: Stmt) -> Stmt:
        if role_of(stmt) not in PRODUCERS:
            return stmt
        body = ops.PrefetchTile.rewrite(stmt.body, lambda _: seq())
        return in_role(FETCH, ops.LoadTile.rewrite(body, by_chunks))

    return kernel.changed(rewrite(kernel.body, tirx.AttrStmt, on_role), corners)


def _moved(place: Expr, rows: Expr, columns: Expr) -> Expr:
    """A vector has no rows."""
    *outer, column = (cast("int32", x) for x in place.indices)
    return place.source[(*outer[:-1], *(x + rows for x in outer[-1:]), column + columns)]
