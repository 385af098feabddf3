"""The definition of SwiGLU followed by 1x128 quantization, as the epilogue of a matmul."""

from tvm import te, tirx

from ..ir import Expr, Stmt, cast, ceil_div
from ..ir.blocks import make_nest, plain_stages, root_block, with_nests
from ..match.epilogue import QUANTIZER_BLOCK
from .scaling import ScalingSpec, magnitude_key, scale_of_amax


def quantized_swiglu(inputs: list[te.Tensor], halves: te.Tensor, dtype: str, pitch: int) -> tirx.PrimFunc:
    """`main(*inputs, out, scales)`, where `halves` is (2, M, H): the gate, then the up projection."""
    _, rows, columns = halves.shape
    blocks, spec = (
        columns // QUANTIZER_BLOCK,
        ScalingSpec(int(columns), (1, QUANTIZER_BLOCK), "float32", dtype),
    )

    def swiglu(i: Expr, j: Expr) -> Expr:
        gate, up = (halves[cast("int64", part), i, j].astype("float32") for part in (0, 1))
        return gate * tirx.sigmoid(gate) * up

    func = te.create_prim_func([*inputs, te.compute((rows, columns), swiglu, "gated")])
    *parameters, gated = func.params
    amax = tirx.decl_buffer((rows, blocks), "uint32", "amax")
    scale = tirx.decl_buffer((rows, blocks), "float32", "scale")
    out = tirx.decl_buffer((rows, columns), dtype, "out")
    scales = tirx.decl_buffer((blocks, ceil_div(rows, pitch) * pitch), "float32", "scales")

    def raise_amax(i: Expr, block: Expr, within: Expr) -> Stmt:
        key = magnitude_key(spec, gated[i, block * QUANTIZER_BLOCK + within])
        return tirx.BufferStore(amax, tirx.max(amax[i, block], key), [i, block])

    def quantize(i: Expr, j: Expr) -> Stmt:
        return tirx.BufferStore(
            out, (gated[i, j] * (1 / scale[i, j // QUANTIZER_BLOCK])).astype(dtype), [i, j]
        )

    nests = [
        *(stage.nest for stage in plain_stages(func)),
        make_nest("amax", (rows, blocks), [QUANTIZER_BLOCK], raise_amax),
        make_nest(
            "scale",
            (rows, blocks),
            (),
            lambda *at: tirx.BufferStore(scale, scale_of_amax(spec, amax[at]), at),
        ),
        make_nest("scales", (rows, blocks), (), lambda i, j: tirx.BufferStore(scales, scale[i, j], [j, i])),
        make_nest("out", (rows, columns), (), quantize),
    ]
    body = with_nests(func, nests, [*root_block(func).alloc_buffers, gated, amax, scale]).body
    return tirx.PrimFunc([*parameters, out, scales], body, attrs=func.attrs)
