"""Float matmuls that our GEMM does not take still read their weight as it lies, and sum in float32."""

from typing import Any

from tvm import relax, te

from ..ir import Expr
from ..ops.operands import FLOATS
from .dataflow import Constant, Dataflow, dtype_of, shape_of


def read_weights_in_place(builder: relax.BlockBuilder, flow: Dataflow) -> None:
    """TVM would copy the weight on every call. A constant's copy is folded, so that one is left.

    matmul(x, astype(permute_dims(w)))     ->     y[..., j] = sum(x[..., k] * w[j, k])
    """
    for binding in flow.bindings:
        if call := flow.call(binding.var, "matmul"):
            x, (weight, transposed) = call.args[0], flow.stored(call.args[1])
            floats = all(dtype_of(y) in FLOATS and shape_of(y) for y in (x, weight, binding.var))
            if transposed and floats and not isinstance(weight, Constant):
                value = builder.call_te(_dense, x, weight, dtype_of(binding.var), primfunc_name_hint="dense")
                binding = relax.VarBinding(binding.var, builder.normalize(value))
        builder.emit_normalized(binding)


def _dense(x: te.Tensor, weight: te.Tensor, dtype: str) -> te.Tensor:
    k = te.reduce_axis((0, weight.shape[1]), "k")

    def total(*at: Any) -> Expr:
        return te.sum(x[(*at[:-1], k)].astype("float32") * weight[at[-1], k].astype("float32"), k)

    sums = te.compute((*x.shape[:-1], weight.shape[0]), total, "matmul")
    return sums if dtype == "float32" else te.compute(sums.shape, lambda *at: sums[at].astype(dtype), "out")
