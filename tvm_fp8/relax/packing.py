"""Takes a function's parameters out of their tuple, as `param_mode="packed"` has them, and puts them back."""

import tvm
from tvm import relax

from ..ir import Expr, Var
from .dataflow import dtype_of, functions, static_shape


def parameters(function: relax.Function) -> list[Var]:
    """Those after its inputs."""
    return list(function.params)[int(function.attrs.get("num_input", len(function.params))) :]


def unpacked(mod: tvm.IRModule) -> tuple[tvm.IRModule, dict[tvm.ir.GlobalVar, str]]:
    """A copy with a parameter for each field, and the name of the tuple that each function has lost.

    A field is named as the variable that was bound to it. Relax's builder numbers the names of every function
    but the first, so functions that take one tuple all get the shortest.
    """
    called = {name for _, f in functions(mod) for name in relax.analysis.all_global_vars(f)}
    found = {name: f for name, f in functions(mod) if name not in called and _takes_a_tuple(f)}
    mod, tuples = mod.clone(), {}
    for name, function in found.items():
        pack = function.params[-1]
        spellings = [_names(f) for f in found.values() if _signature(f) == _signature(function)]
        names = min(spellings, key=lambda x: (sum(map(len, x)), x))
        fields = [Var(*pair) for pair in zip(names, pack.ty.fields, strict=True)]
        blocks = []
        for block in function.body.blocks:
            places = [(x, _index(x, pack)) for x in block.bindings]
            blocks.append(
                type(block)([x if at is None else relax.VarBinding(x.var, fields[at]) for x, at in places])
            )
        plain = _with(function, fields, blocks)
        if pack not in set(relax.analysis.free_vars(plain)):  # else it does more than index the tuple
            mod[name], tuples[name] = plain, pack.name
    return mod, tuples


def packed(function: relax.Function, name: str) -> relax.Function:
    """Every field is bound, read or not, since nothing else holds its name."""
    fields = parameters(function)
    pack = Var(name, relax.TupleType([x.ty for x in fields]))
    items = [relax.VarBinding(x, relax.TupleGetItem(pack, at)) for at, x in enumerate(fields)]
    return _with(function, [pack], [relax.BindingBlock(items), *function.body.blocks])


def _takes_a_tuple(function: relax.Function) -> bool:
    return [isinstance(x.ty, relax.TupleType) for x in parameters(function)] == [True]


def _signature(function: relax.Function) -> list[tuple[str, tuple[int, ...] | None]]:
    fields = [Var("field", ty) for ty in function.params[-1].ty.fields]
    return [(dtype_of(x), static_shape(x)) for x in fields]


def _names(function: relax.Function) -> list[str]:
    pack, bindings = function.params[-1], [x for block in function.body.blocks for x in block.bindings]
    names = {_index(x, pack): x.var.name for x in reversed(bindings)}
    return [names.get(at, f"{pack.name}_{at}") for at in range(len(pack.ty.fields))]


def _index(binding: relax.Binding, pack: Var) -> int | None:
    value = binding.value
    is_field = isinstance(value, relax.TupleGetItem) and value.tuple_value.same_as(pack)
    return int(value.index) if is_field and isinstance(binding, relax.VarBinding) else None


def _with(function: relax.Function, fields: list[Var], blocks: list[Expr]) -> relax.Function:
    inputs = list(function.params)[: int(function.attrs["num_input"])]
    body = relax.SeqExpr(blocks, function.body.body)
    return relax.Function([*inputs, *fields], body, function.ret_ty, function.is_pure, function.attrs)
