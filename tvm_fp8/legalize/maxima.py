"""Starts a maximum at its format's lowest value.

TVM bug: `min_value` is 0 for the FNUZ formats and for e8m0, where that means NaN. `te.max`, `argmax` and max
pooling all start from it.
"""

from typing import Any

from tvm import s_tir, tirx

from ..hardware.formats import E8M0, Specials
from ..ir import Buffer, Expr, Load, find, rewrite
from .values import format_of, from_bits


def start_maxima_low(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if not find(func.body, tirx.FloatImm, _is_false_minimum):
        return func
    maxima, padded = _running_maxima(func), pool_paddings(func)

    def corrected(store: Any) -> Any:
        if store.buffer in padded or (store.buffer in maxima and not find(store.value, Load)):
            return tirx.BufferStore(store.buffer, rewrite(store.value, tirx.FloatImm, _lowest), store.indices)
        return store

    return func.with_body(rewrite(func.body, tirx.BufferStore, corrected))


def pool_paddings(func: tirx.PrimFunc) -> set[Buffer]:
    """The buffers that TVM's max pooling pads with that value. Only their name tells them from a user's."""
    pools = find(func.body, s_tir.SBlock, lambda x: "pool_max" in str(x.annotations.get("schedule_rule")))
    read = {load.source for load in find(pools, Load) if load.source.name.startswith("pad_temp")}
    stores = find(func.body, tirx.BufferStore, lambda x: x.buffer in read)
    return {store.buffer for store in stores if find(store.value, tirx.FloatImm, _is_false_minimum)}


def _is_false_minimum(literal: tirx.FloatImm) -> bool:
    """An FNUZ zero that was written in TVMScript has a place in its source, and may be meant."""
    fmt = format_of(literal)
    if fmt is None or literal.value != 0:
        return False
    return fmt is E8M0 or (fmt.specials is Specials.NEGATIVE_ZERO and literal.span is None)


def _lowest(literal: tirx.FloatImm) -> Expr:
    fmt = format_of(literal)
    if fmt is None or not _is_false_minimum(literal):
        return literal
    return from_bits(fmt.dtype, tirx.const(fmt.code(-fmt.max) if fmt.signed else 0, "uint8"))


def _running_maxima(func: tirx.PrimFunc) -> set[Buffer]:
    """The buffers that are updated by `x = max(x, y)`, or by argmax's `x = Select(x > y, x, y)`."""
    bound = {bind.var: bind.value for bind in find(func.body, tirx.Bind)}

    def keeps_the_larger(store: Any) -> bool:
        value = bound.get(store.value, store.value)
        if isinstance(value, tirx.Select) and isinstance(value.condition, tirx.GT):
            old = value.condition.a
        else:
            old = value.a if isinstance(value, tirx.Max) else None
        return isinstance(old, Load) and old.source.same_as(store.buffer)

    return {store.buffer for store in find(func.body, tirx.BufferStore, keeps_the_larger)}
