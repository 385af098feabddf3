"""Finds FP8 matmuls in a dataflow block, with what can be fused before and after them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax

from ..hardware.formats import FORMATS
from ..ir import Expr, Var, static
from ..kernels.gemm import BLOCK
from ..ops.operands import FLOATS, FNUZ, FP8, HALVES, OPERAND_FAMILIES
from ..schedule.reductions import MOST_ELEMENTS
from .dataflow import Constant, Dataflow, constant, dtype_of, is_constant, same_shape, shape_of, static_shape
from .linears import linear_arguments

NARROW = (*FP8, *FNUZ)
_ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "abs", "square", "clip"),
    *("astype", "exp", "erf", "sqrt", "rsqrt", "sigmoid", "tanh", "power"),
    *("nn.relu", "nn.relu6", "nn.leakyrelu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.softplus"),
)
# Ops along the last axis: the attribute that names it, and the same op on a matrix.
ROW_OPS: dict[str, tuple[str, Callable[..., Expr]]] = {
    "sum": ("axis", lambda attrs, x: relax.op.sum(x, -1, keepdims=True)),
    "mean": ("axis", lambda attrs, x: relax.op.mean(x, -1, keepdims=True)),
    "max": ("axis", lambda attrs, x: relax.op.max(x, -1, keepdims=True)),
    "variance": ("axis", lambda attrs, x: relax.op.variance(x, -1, keepdims=True)),
    "nn.rms_norm": ("axes", lambda attrs, *args: relax.op.nn.rms_norm(*args, -1, attrs.epsilon)),
    "nn.layer_norm": (
        "axes",
        lambda attrs, *args: relax.op.nn.layer_norm(*args, -1, attrs.epsilon, attrs.center, attrs.scale),
    ),
}


@dataclass(frozen=True)
class Broadcast:
    """A tensor that meets the (rows, columns) result of a matmul, and whether it varies along each."""

    expr: Expr
    down: bool
    across: bool


@dataclass(frozen=True)
class Factor:
    """An operand of a matmul, with its dequantization peeled off."""

    data: Expr
    transposed: bool = False  # K is its first axis
    scales: tuple[Broadcast, ...] = ()


@dataclass(frozen=True)
class Gated:
    """`silu(gate) * up`, where both come from one `linear` with these arguments."""

    arguments: list[Expr]
    interior: list[Var]  # from the linear layer to the product


def factors(flow: Dataflow, var: Var) -> tuple[Factor, Factor] | None:
    """If `var` is a matmul by an FP8 or 16-bit matrix of static shape."""
    call = flow.call(var, "matmul")
    if call is None or dtype_of(var) not in FLOATS:
        return None
    left, right = call.args
    shape, weight = shape_of(left), static_shape(right)
    if not (shape and weight and len(weight) == 2 and all(weight) and static(shape[-1]) == weight[0]):
        return None
    a, b = _peeled(flow, left, False) or Factor(left), _peeled(flow, right, True)
    if b is None and dtype_of(left) == dtype_of(right) in HALVES:
        source = flow.transposed(right)
        a, b = Factor(left), Factor(right, True) if source is None else Factor(source)
    if b and any(dtype_of(a.data) in x and dtype_of(b.data) in y for x, y in OPERAND_FAMILIES):
        return a, b
    return None


def _peeled(flow: Dataflow, expr: Expr, is_weight: bool, transposed: bool | None = None) -> Factor | None:
    transposed = is_weight if transposed is None else transposed
    if is_weight and (source := flow.transposed(expr)) is not None:
        return _peeled(flow, source, is_weight, not transposed)
    if dtype_of(expr) in NARROW:
        return Factor(expr, transposed)
    if dtype_of(expr) not in FLOATS:
        return None
    if call := flow.call(expr, "astype"):
        return _peeled(flow, call.args[0], is_weight, transposed)
    shape: Any = shape_of(expr)
    choices = []  # the values, their scale, and the shape in which that is broadcast
    if call := flow.call(expr, "multiply"):
        choices = [(x, scale, shape_of(scale)) for x, scale in (list(call.args), list(call.args)[::-1])]
    elif (call := flow.call(expr, "dequantize")) and is_constant(call.args[2], 0):
        later_axes = [1] * (len(shape) - 1 - int(call.attrs.axis) % len(shape))
        if (extents := shape_of(call.args[1])) is not None:
            choices = [(call.args[0], call.args[1], extents + later_axes)]
    for values, scale, extents in choices:
        if extents is None or not same_shape(shape_of(values), shape):
            continue
        order = slice(None, None, -1 if transposed else 1)
        sides = _varies([*[1] * (len(shape) - len(extents)), *extents][order], shape[order])
        if sides and not sides[1] and (inner := _peeled(flow, values, is_weight, transposed)):
            placed = Broadcast(scale, sides[0] and not is_weight, sides[0] and is_weight)
            return Factor(inner.data, inner.transposed, (*inner.scales, placed))
    return None


def _varies(extents: list[Expr] | None, shape: list[Expr]) -> tuple[bool, bool] | None:
    """Along the leading axes, and along the last. None if it varies along only some of the former."""
    if extents is None or len(extents) > len(shape):
        return None
    padded: list[Expr] = [*[1] * (len(shape) - len(extents)), *extents]
    lead, last = padded[:-1], padded[-1]
    down = any(static(extent) != 1 for extent in lead)
    if down and not same_shape([relax.prim_value(x) for x in lead], shape[:-1]):
        return None
    return down, static(last) != 1


def epilogue(flow: Dataflow, root: Var, taken: set[Var]) -> tuple[list[Var], list[Broadcast]]:
    """The longest run of elementwise work from `root` that ends in one value, and its other inputs.

    A reshape that keeps the last axis does not end it: the kernel sees the other axes as one anyway.
    """
    members, inputs = [root], list[Broadcast]()
    best = [root], list[Broadcast]()
    for var in flow.values:
        call, known = flow.call(var, "reshape", *_ELEMENTWISE), set(members)
        if call is None or var in taken or known.isdisjoint(call.args):
            continue
        if not (shape := shape_of(var)) or not same_shape(shape[-1:], root.ty.shape.values[-1:]):
            break
        if not flow.call(var, "reshape"):
            others = [x for x in call.args if dtype_of(x) and x not in known]
            sides = [_varies(shape_of(x), shape) for x in others]
            broadcasts = not all(same_shape(shape_of(x), shape) for x in known.intersection(call.args))
            bounds = [x for x in call.args if not dtype_of(x)]  # of `clip`
            if None in sides or broadcasts or not all(map(_is_number, bounds)):
                break
            others = [_narrowest(flow, x, taken) for x in others]
            inputs += [Broadcast(x, *side) for x, side in zip(others, sides, strict=True) if side]
        members.append(var)
        if all(set(flow.users[member]) <= {var, *known} for member in known):
            best = [*members], [*inputs]
    return best


def prologue(flow: Dataflow, x: Expr, taken: set[Var]) -> tuple[list[Var], list[Broadcast]]:
    """The work on single rows, such as a norm, that gives `x` for linear layers alone; and its inputs."""
    shape = shape_of(x) or []
    quantized = all(user is not None and linear_arguments(flow, user) for user in flow.users[x])
    if not quantized or len(shape) < 2 or not 1 < (static(shape[-1]) or 0) <= MOST_ELEMENTS:
        return [], []

    def placed(y: Expr) -> Broadcast | None:
        sides, extents = _varies(shape_of(y), shape), shape_of(y) or []
        if (
            sides is None
            or dtype_of(y) not in FLOATS
            or (sides[1] and not same_shape(extents[-1:], shape[-1:]))
        ):
            return None
        return Broadcast(y, same_shape(extents[:-1], shape[:-1]), sides[1])  # a single row counts as down

    members, inputs = list[Var](), {x: placed(x)}
    for var in reversed(flow.values):
        place = inputs.get(var)
        if not (place and place.down) or var in taken or not _keeps_to_rows(flow, var):
            continue
        args = flow.values[var].args
        found = {y: placed(y) for y in args if not _is_number(y)}
        by_row = any(y and y.down for y in found.values())
        if by_row and all(found.values()) and (var.same_as(x) or set(flow.users[var]) <= set(members)):
            members.append(var)
            inputs = {y: at for y, at in (inputs | found).items() if not y.same_as(var)}
    return members[::-1], [
        Broadcast(_narrowest(flow, y, taken), at.down, at.across) for y, at in inputs.items() if at
    ]


def _narrowest(flow: Dataflow, x: Expr, taken: set[Var]) -> Expr:
    """A kernel widens its inputs itself, unless another group has that cast."""
    return x if x in taken or (half := flow.widened(x)) is None else half


def _keeps_to_rows(flow: Dataflow, var: Var) -> bool:
    for name, (attribute, _) in ROW_OPS.items():
        if call := flow.call(var, name):
            rank = call.args[0].ty.ndim
            axes = [int(axis) % rank for axis in getattr(call.attrs, attribute) or ()]
            return axes == [rank - 1] and var.ty.ndim == rank
    return flow.call(var, *_ELEMENTWISE) is not None


def _is_number(expr: Expr) -> bool:
    return isinstance(getattr(expr, "value", None), int | float)


def swiglu(flow: Dataflow, expr: Expr) -> Gated | None:
    """If `expr` is such a product, and nothing else needs its parts."""
    interior: list[Var] = []

    def uncast(x: Expr) -> Expr:
        """The kernel stays in float32 throughout."""
        interior.append(x)
        cast = flow.call(x, "astype")
        return uncast(cast.args[0]) if cast and dtype_of(cast.args[0]) in FLOATS else x

    product = flow.call(uncast(expr), "multiply")
    if product is None:
        return None
    up, activation = sorted(map(uncast, product.args), key=lambda x: flow.call(x, "nn.silu") is not None)
    if (silu := flow.call(activation, "nn.silu")) is None:
        return None
    gate, shape = uncast(silu.args[0]), shape_of(expr)
    if any(len(flow.users[x]) != 1 for x in interior) or not shape:
        return None
    width = static(shape[-1])
    if not width or width % BLOCK or not all(same_shape(shape_of(x), shape) for x in (gate, up)):
        return None
    if (whole := _split_in_halves(flow, gate, up)) is not None:
        arguments, interior = linear_arguments(flow, whole), [whole, *interior]
    else:
        arguments = _joined(flow, gate, up)
    return Gated(arguments, interior) if arguments else None


def _split_in_halves(flow: Dataflow, gate: Var, up: Var) -> Var | None:
    items = [flow.values.get(x) for x in (gate, up)]
    if not all(isinstance(x, relax.TupleGetItem) and x.index == at for at, x in enumerate(items)):
        return None
    parts, others = (x.tuple_value for x in items)  # type: ignore[union-attr]
    split = flow.call(parts, "split")
    if split is None or not parts.same_as(others) or len(parts.ty.fields) != 2:
        return None
    (whole,) = split.args
    along_last = int(split.attrs.axis) in (-1, whole.ty.ndim - 1)
    alone = len(flow.users[whole]) == 1 and len(flow.users[parts]) == 2
    return whole if along_last and alone else None


def _joined(flow: Dataflow, gate: Var, up: Var) -> list[Expr] | None:
    """Two weights can be joined only if they are constants."""
    first, second = (linear_arguments(flow, x) for x in (gate, up))
    if not (first and second and first[0].same_as(second[0])):
        return None
    pairs = list(zip(first[1:], second[1:], strict=True))
    if not all(isinstance(x, Constant) and isinstance(y, Constant) and x.ty == y.ty for x, y in pairs):
        return None
    values, scales = ([x.value.numpy() for x in pair] for pair in pairs)
    if scales[0].size == 1:
        scales = [np.full(len(values[0]), x.item(), "float32") for x in scales]
    return [first[0], constant(np.concatenate(values)), constant(np.concatenate(scales))]


def row_quantizer(flow: Dataflow, var: Var) -> tuple[Expr, Var] | None:
    """x and the scale, if `var` is `astype(x / scale)` and the scale is each row's amax over the format's."""
    cast, dtype = flow.call(var, "astype"), dtype_of(var)
    if cast is None or dtype not in NARROW:
        return None
    quotient, largest = cast.args[0], FORMATS[dtype].max
    clip = flow.call(quotient, "clip")
    if clip and [getattr(x, "value", 0) for x in clip.args[1:]] == [-largest, largest]:
        quotient = clip.args[0]  # the cast saturates anyway
    if (division := flow.call(quotient, "divide")) is None:
        return None
    x, scale = division.args
    ratio, shape = flow.call(scale, "divide"), shape_of(x)
    if not (ratio and shape and dtype_of(x) == "float32" and is_constant(ratio.args[1], largest)):
        return None
    if not (_is_row_amax(flow, ratio.args[0], x) and same_shape(shape_of(scale), shape_of(ratio.args[0]))):
        return None
    if not 0 < (static(shape[-1]) or 0) <= MOST_ELEMENTS:
        return None
    widening = flow.call(x, "astype")
    return (widening.args[0] if widening and dtype_of(widening.args[0]) in FLOATS else x), scale


def _is_row_amax(flow: Dataflow, expr: Expr, x: Expr) -> bool:
    amax, rank = flow.call(expr, "max"), x.ty.ndim
    if amax is None or (magnitude := flow.call(amax.args[0], "abs")) is None:
        return False
    axes = [int(axis) % rank for axis in amax.attrs.axis or ()]
    return bool(magnitude.args[0].same_as(x) and axes == [rank - 1] and amax.attrs.keepdims)
