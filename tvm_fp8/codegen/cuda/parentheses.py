"""Gets finished conversions past TVM's last passes and its CUDA generator unharmed."""

from tvm import tirx

from ...ir import Call, Expr, Load, op_name, rewrite
from ...legalize.values import REINTERPRET, element_of, is_opaque, lanes_of


def parenthesize(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Passes values through the function with no name, which prints as a pair of parentheses.

    TVM takes the call to have an effect, and so does not substitute it for its variable over and over.
    """

    def rule(call: Call) -> Expr:
        if op_name(call) != REINTERPRET or not element_of(value := call.args[0]) or lanes_of(value) > 1:
            return call
        wrapped = tirx.call_extern(value.ty, "", value)
        if is_opaque(call):
            return wrapped
        # TVM bug: its CUDA takes the address of what it reinterprets, even of a literal.
        return call if isinstance(value, Load) else Call(REINTERPRET, [wrapped], ret_ty=call.ty)

    return func.with_body(rewrite(func.body, Call, rule))
