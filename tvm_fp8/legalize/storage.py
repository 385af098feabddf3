"""Storage legalization: narrow floats become unsigned integers, and their casts the software converter."""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import PointerType, PrimType

from ..errors import Error
from ..ir import Call, Expr, Load, Var, dtype_of, find, op_name, rewrite
from . import software
from .buffers import declare_views, retyped
from .compute import BINARY, constant_bits
from .values import (
    REINTERPRET,
    container,
    convert,
    dtype_in,
    element_of,
    from_bits,
    is_opaque,
    split_dtype,
    to_bits,
    vector,
)

_DTYPE_ARGUMENT = {"tirx.tvm_stack_make_array": 4}  # a literal that only names a tensor's dtype


def legalize_storage(func: tirx.PrimFunc, emulated: set[str]) -> tirx.PrimFunc:
    """Buffer parameters keep their types, so that callers are still checked; the body uses views of them."""

    def unsigned(dtype: str) -> str:
        element, lanes = split_dtype(dtype)
        return vector(container(element), lanes) if element in emulated else dtype

    body = rewrite(func.body, tirx.Cast, lambda cast: _software_cast(cast, emulated))
    return replace_types(func.with_body(body), unsigned, retyped)


def _software_cast(cast: tirx.Cast, emulated: set[str]) -> Expr:
    source, element, value = element_of(cast.value), element_of(cast), cast.value
    if source in emulated:
        value = software.decode(source, to_bits(value))
    if element in emulated:
        return from_bits(element, software.encode(element, convert("float32", value)))
    return convert(element, value) if source in emulated else cast


def replace_types(
    func: tirx.PrimFunc, new_dtype: Callable[[str], str], new_buffer: Callable[[Any, str], Any]
) -> tirx.PrimFunc:
    """Changes the dtypes of variables, buffers and pointers, and of all that is made of them."""

    def changes(ty: Any) -> bool:
        return new_dtype(dtype_in(ty)) != dtype_in(ty)

    def new_type(ty: Any) -> Any:
        dtype = PrimType(new_dtype(dtype_in(ty)))
        return PointerType(dtype, ty.storage_scope) if isinstance(ty, PointerType) else dtype

    def new_var(var: Any) -> Any:
        if isinstance(var.ty, tirx.BufferType):
            return new_buffer(var, new_dtype(dtype_in(var.ty)))
        return Var(var.name, new_type(var.ty))

    variables = {var: new_var(var) for var in set(find(func, Var)) if changes(var.ty)}

    def call(node: Any, mutator: Any) -> Expr:
        name = op_name(node)
        kept = _DTYPE_ARGUMENT.get(name)
        args = [arg if i == kept else mutator.mutate(arg) for i, arg in enumerate(node.args)]
        if not changes(node.ty) and all(new.same_as(old) for new, old in zip(args, node.args, strict=True)):
            return node
        ty = new_type(node.ty) if changes(node.ty) else node.ty
        if name == REINTERPRET and ty == args[0].ty and not is_opaque(node):
            return args[0]
        return Call(node.op, args, node.attrs, node.ty_args, ret_ty=ty)

    def rebuilt(make: Callable[[Any, Callable[[Any], Any]], Expr]) -> Callable[[Any, Any], Expr]:
        return lambda node, mutator: (
            make(node, mutator.mutate) if changes(node.ty) else mutator.default_mutate(node)
        )

    def refuse(node: Any, mutator: Any) -> Expr:
        if changes(node.a.ty):
            raise Error(
                f"`{node}` computes in {dtype_of(node.a)}: run ComputeLegalize before StorageLegalize"
            )
        return mutator.default_mutate(node)

    rules = [
        (Var, lambda var, _: variables.get(var, var)),
        (Call, call),
        (tirx.FloatImm, rebuilt(lambda n, _: constant_bits(n))),
        (Load, rebuilt(lambda n, go: tirx.BufferLoad(go(n.source), go(n.indices)))),
        (
            tirx.Select,
            rebuilt(lambda n, go: tirx.Select(go(n.condition), go(n.true_value), go(n.false_value))),
        ),
        (tirx.Broadcast, rebuilt(lambda n, go: tirx.Broadcast(go(n.value), n.lanes))),
        (tirx.Shuffle, rebuilt(lambda n, go: tirx.Shuffle(go(n.vectors), n.indices))),
        (tirx.Let, rebuilt(lambda n, go: tirx.Let(go(n.var), go(n.value), go(n.body)))),
        (BINARY, refuse),
    ]
    body = tvm_ffi.structural_mutate(func.body, rules)
    tensors = [p for p in func.params if p in variables and isinstance(p.ty, tirx.BufferType)]
    params = [p if p in set(tensors) else variables.get(p, p) for p in func.params]
    ret_type = new_type(func.ret_type) if changes(func.ret_type) else func.ret_type
    func = tirx.PrimFunc(params, body, ret_type, func.attrs, func.span)
    return declare_views(func, [(p, variables[p]) for p in tensors])
