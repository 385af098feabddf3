"""ONNX's conversions of narrow floats in Relax ops. TVM's importer refuses them, or drops attributes."""

from collections.abc import Callable
from typing import Any

from tvm import relax, te
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, get_constant, get_type

from ..errors import Error
from ..hardware.formats import E8M0, FORMATS
from ..ir import Expr
from ..legalize.unsaturated import unsaturated_cast
from .dataflow import dtype_of, is_constant, shape_of, static_shape

Attributes = dict[str, Any]


class Importer(ONNXGraphImporter):
    def _convert_operator(self, op_name: str, inputs: Any, attrs: Attributes, opset: int) -> Expr:
        convert: Callable[[Any, Attributes], Expr | None] | None = {
            "Cast": self._cast,
            "CastLike": self._cast,
            "QuantizeLinear": self._quantize,
            "DequantizeLinear": self._dequantize,
        }.get(op_name)
        value = convert(inputs, attrs) if convert else None
        if value is None:
            return super()._convert_operator(op_name, inputs, attrs, opset)
        return self.bb.normalize(value)

    def _cast(self, inputs: Any, attrs: Attributes) -> Expr | None:
        dtype = get_type(attrs["to"]) if "to" in attrs else dtype_of(inputs[1])
        return self._narrowed(inputs[0], dtype, attrs) if dtype in FORMATS else None

    def _quantize(self, inputs: Any, attrs: Attributes) -> Expr | None:
        x, scale, zero = inputs[:3]
        dtype = _named(attrs, "output_dtype") or (dtype_of(zero) if zero is not None else "uint8")
        if dtype not in FORMATS:
            return None
        precision = _named(attrs, "precision") or _float_of(scale)
        value = self._as(x, precision) / self._spread(self._as(scale, precision), x, attrs)
        if (offset := self._offset(zero, x, attrs)) is not None:
            value = self._as(value, "float32") + offset
        return self._narrowed(value, dtype, attrs)

    def _dequantize(self, inputs: Any, attrs: Attributes) -> Expr | None:
        q, scale, zero = inputs[:3]
        if dtype_of(q) not in FORMATS:
            return None
        value = self._as(q, "float32")
        if (offset := self._offset(zero, q, attrs)) is not None:
            value = value - offset
        value = value * self._spread(self._as(scale, "float32"), q, attrs)
        return self._as(value, _named(attrs, "output_dtype") or _float_of(scale))

    def _offset(self, zero: Expr | None, x: Expr, attrs: Attributes) -> Expr | None:
        """A stored zero point becomes a constant, since only one of 0 leaves a matmul to tensor cores."""
        if zero is None or is_constant(zero := get_constant(zero, [self._nodes, self._params]), 0):
            return None
        return self._spread(self._as(zero, "float32"), x, attrs)

    def _spread(self, values: Expr, x: Expr, attrs: Attributes) -> Expr:
        """A scale or a zero point, in a shape that broadcasts to that of `x`."""
        if static_shape(values) in ((), (1,)):
            return values if values.ty.ndim == 0 else relax.op.reshape(values, [])
        if not (shape := shape_of(x)):
            raise Error("a tensor with several scales has no known shape: pass `shape_dict`")
        axis = attrs.get("axis", 1) % len(shape)
        if block := attrs.get("block_size", 0):
            return relax.op.strided_slice(relax.op.repeat(values, block, axis), [axis], [0], [shape[axis]])
        return relax.op.reshape(values, [shape[axis], *[1] * (len(shape) - 1 - axis)])

    def _narrowed(self, x: Expr, dtype: str, attrs: Attributes) -> Expr:
        if dtype == E8M0.dtype:
            return self._power_of_two(self._as(x, "float32"), attrs)
        if attrs.get("saturate", 1):
            return self._as(x, dtype)

        def overflowing(y: te.Tensor) -> te.Tensor:
            return te.compute(y.shape, lambda *at: unsaturated_cast(dtype, y(*at)), "cast")

        return self.bb.emit_te(overflowing, self.bb.normalize(x), primfunc_name_hint="unsaturated_cast")

    def _power_of_two(self, x: Expr, attrs: Attributes) -> Expr:
        """Our own cast rounds to nearest, and makes NaN of zero."""
        where, mode = relax.op.where, attrs.get("round_mode", b"up").decode()
        for beyond, limit in ((relax.op.less, E8M0.magnitude(0)), (relax.op.greater, E8M0.max)):
            instead = limit if attrs.get("saturate", 1) else float("nan")
            x = self.bb.emit(where(beyond(x, relax.const(limit)), relax.const(instead), x))
        if mode not in ("up", "down", "nearest"):
            raise Error(f"a cast has the round_mode {mode!r}: use up, down or nearest")
        if mode != "nearest":
            near = self._as(self._as(x, E8M0.dtype), "float32")
            missed, factor = (near < x, 2.0) if mode == "up" else (near > x, 0.5)
            x = where(missed, near * relax.const(factor), near)
        return self._as(x, E8M0.dtype)

    def _as(self, x: Expr, dtype: str) -> Expr:
        x = self.bb.normalize(x)
        if isinstance(x.ty, relax.ShapeType):
            x = self.bb.emit(relax.op.shape_to_tensor(x))
        return x if dtype_of(x) == dtype else self.bb.emit(x.astype(dtype))


def _named(attrs: Attributes, name: str) -> str | None:
    return get_type(attrs[name]) if attrs.get(name) else None


def _float_of(scale: Expr) -> str:
    """A scale may itself be narrow, as in the MX formats."""
    return "float32" if dtype_of(scale) in FORMATS else dtype_of(scale)
