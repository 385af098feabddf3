"""The definition of SwiGLU followed by 1x128 quantization, as the epilogue of a matmul."""

from tvm import te, tirx

from ..ir import Expr, Stmt, cast, ceil_div
from ..ir.blocks import make_nest, plain_stages, root_block, with_nests
from ..match.epilogue import QUANTIZER_BLOCK as BLOCK
from .scaling import Quantizer, ScalingSpec


def swiglu_func(dtype: str, width: int, out_dtype: str, pitch: int) -> tirx.PrimFunc:
    """`main(x, out, scales)`, after no matmul. A row of `x` holds `width` gates, then as many ups."""
    rows, columns = te.var("rows", "int64"), cast("int64", width)
    x = te.placeholder((rows, 2 * columns), dtype, "x")
    halves = te.compute((cast("int64", 2), rows, columns), lambda h, i, j: x[i, h * columns + j], "halves")
    return quantized_swiglu([x], halves, out_dtype, pitch)


def quantized_swiglu(inputs: list[te.Tensor], halves: te.Tensor, dtype: str, pitch: int) -> tirx.PrimFunc:
    """`main(*inputs, out, scales)`, where `halves` is (2, M, H): the gate, then the up projection."""
    _, rows, columns = halves.shape
    blocks = columns // BLOCK

    def swiglu(i: Expr, j: Expr) -> Expr:
        gate, up = (halves[cast("int64", part), i, j].astype("float32") for part in (0, 1))
        return gate * tirx.sigmoid(gate) * up

    func = te.create_prim_func([*inputs, te.compute((rows, columns), swiglu, "gated")])
    *parameters, gated = func.params
    out = tirx.decl_buffer((rows, columns), dtype, "out")
    scales = tirx.decl_buffer((blocks, ceil_div(rows, pitch) * pitch), "float32", "out_scales")
    quantizer = Quantizer(ScalingSpec(int(columns), (1, BLOCK), "float32", dtype), (rows, blocks))
    scale = quantizer.scale(lambda i, block, within: gated[i, block * BLOCK + within])

    def quantize(i: Expr, j: Expr) -> Stmt:
        code = quantizer.quotient(gated[i, j], scale[i, j // BLOCK], by_reciprocal=True)
        return tirx.BufferStore(out, code, [i, j])

    nests = [
        *(stage.nest for stage in plain_stages(func)),
        *quantizer.nests,
        make_nest("scales", (rows, blocks), (), lambda i, j: tirx.BufferStore(scales, scale[i, j], [j, i])),
        make_nest("out", (rows, columns), (), quantize),
    ]
    body = with_nests(func, nests, [*root_block(func).alloc_buffers, gated, *quantizer.allocated]).body
    return tirx.PrimFunc([*parameters, out, scales], body, attrs=func.attrs)
