"""The last step of a mixture of experts."""

import math

from tvm import s_tir, te, tirx

from ..ir import Expr, cast

_LANES = 4  # TVM's CUDA has no wider vector of float32
_THREADS = 128


def mixing_func(dtype: str, factor_dtype: str, chosen: int, width: int, on_gpu: bool) -> tirx.PrimFunc:
    """`main(rows, places, factors, out)`: `out[t]` is the sum over j of `rows[places[t, j]] * factors[t, j]`.

    The sum is written out, so that the kernel is elementwise. Every place must be a row of `rows`.
    """
    tokens, chosen_, width_ = te.var("tokens", "int64"), cast("int64", chosen), cast("int64", width)
    rows = te.placeholder((te.var("m", "int64"), width_), dtype, "rows")
    places = te.placeholder((tokens, chosen_), "int64", "places")
    factors = te.placeholder((tokens, chosen_), factor_dtype, "factors")

    def total(token: Expr, column: Expr) -> Expr:
        first, *rest = (
            rows[places[token, at], column].astype("float32") * factors[token, at].astype("float32")
            for at in (cast("int64", j) for j in range(chosen))
        )
        return sum(rest, first).astype(dtype)

    out = te.compute((tokens, width_), total, "out")
    func = te.create_prim_func([rows, places, factors, out]).with_attr("global_symbol", "main")
    return _in_vectors(func, math.gcd(width, _LANES)) if on_gpu else func


def _in_vectors(func: tirx.PrimFunc, lanes: int) -> tirx.PrimFunc:
    """The default schedule moves gathered rows an element at a time."""
    sch = s_tir.Schedule(func)
    token, column = sch.get_loops(sch.get_sblock("out"))
    vectors, lane = sch.split(column, [None, lanes])
    block, thread = sch.split(sch.fuse(token, vectors), [None, _THREADS])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    return sch.mod["main"].with_attr("tirx.is_scheduled", True)
