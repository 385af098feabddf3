"""The descriptors of global tensors that the copy engine reads. The host encodes them at each launch."""

from tvm import tirx
from tvm.script import tirx as T

from ...hardware.formats import E2M1
from ...ir import Buffer, Expr, Stmt, bits, cast, seq, unpacked_size
from ...tensor_intrin.ops import ENCODE_FP6_MAP
from ..layouts.shared import SharedLayout

_L2_PROMOTION = 2  # 128 bytes
_BY_BITS = {4: E2M1.dtype, 8: "uint8", 16: "uint16", 32: "uint32"}  # the engine only moves bits, and pads FP4


class TensorMaps:
    def __init__(self, dense: bool) -> None:
        self._dense = dense
        self._maps: dict[tuple[Buffer, int, int, bool], Expr] = {}

    def joined(self, buffer: Buffer) -> int:
        """The values in an element of its maps: FP4 that stays packed is copied as bytes."""
        return 2 if self._dense and bits(buffer.dtype) == E2M1.bits else 1

    def get(self, buffer: Buffer, rows: int, columns: int, last: bool = False) -> Expr:
        """The address of the map for boxes of this shape. A box of several rows is swizzled by its width.

        The `last` box has only the rows that whole boxes leave over.
        """
        key = buffer, rows, columns, last
        if key not in self._maps:
            self._maps[key] = tirx.Var(buffer.name + "_map", T.handle("tensormap").ty)
        return T.address_of(self._maps[key])

    def addresses(self) -> list[Expr]:
        return [T.address_of(var) for var in self._maps.values()]

    def encode(self) -> Stmt:
        steps = []
        for (buffer, rows, columns, last), var in self._maps.items():
            width, rank = bits(buffer.dtype), len(buffer.shape)
            # A map cannot be empty. Where K is 0, nothing is fetched through it.
            shape = [tirx.max(cast("int64", extent), cast("int64", 1)) for extent in list(buffer.shape)[::-1]]
            size = unpacked_size(buffer.dtype)
            strides, stride = [], cast("int64", size)
            for axis in range(rank - 1, 0, -1):
                stride *= cast("int64", buffer.shape[axis])
                if buffer.strides:
                    stride = cast("int64", buffer.strides[axis - 1]) * size
                strides.append(stride if width >= 8 else stride * width // 8)
            joined = self.joined(buffer)
            shape[0], columns, width = shape[0] // joined, columns // joined, width * joined
            height = tirx.max(cast("int32", buffer.shape[-2] % rows), 1) if last else rows
            box = [columns, height, *[1] * rank][:rank]
            steps.append(tirx.Bind(var, T.tvm_stack_alloca("tensormap", 1)))
            if width not in _BY_BITS:
                steps.append(tirx.call_packed(ENCODE_FP6_MAP, var, buffer.data, rank, *shape, *strides, *box))
                continue
            encode = tirx.op.tensormap_encode_tiled(
                var,
                buffer.data,
                *shape,
                *strides,
                *box,
                *[1] * rank,
                descriptor_dtype=_BY_BITS[width],
                rank=rank,
                swizzle=SharedLayout(columns * size).mode if rows > 1 else 0,
                l2_promotion=_L2_PROMOTION,
            )
            steps.append(encode)
        return seq(*steps)
