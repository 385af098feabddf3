"""RMSNorm, as plain TIR."""

from tvm import te, tirx

from ..ir import Expr, cast


def rms_norm_func(dtype: str, width: int, epsilon: float) -> tirx.PrimFunc:
    """`main(x, weight, y)`. As in Llama, a row is rounded to its dtype before the weight multiplies it."""
    shape = te.var("rows", "int64"), cast("int64", width)
    x, weight = te.placeholder(shape, dtype, "x"), te.placeholder(shape[1:], dtype, "weight")
    column = te.reduce_axis((cast("int64", 0), shape[1]), "column")

    def wide(i: Expr, j: Expr) -> Expr:
        return x[i, j].astype("float32")

    squares = te.compute(shape[:1], lambda i: te.sum(wide(i, column) * wide(i, column), column), "squares")
    factor = te.compute(shape[:1], lambda i: tirx.rsqrt(squares[i] * (1 / width) + epsilon), "factor")
    y = te.compute(shape, lambda i, j: (wide(i, j) * factor[i]).astype(dtype) * weight[j], "y")
    return te.create_prim_func([x, weight, y]).with_attr("global_symbol", "main")
