"""Compiles a module of PrimFuncs: schedules what has no schedule, then builds."""

import warnings
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import tvm
from tvm import tirx
from tvm.target import Target

from .codegen import build
from .errors import Error
from .records import lookup

Module: TypeAlias = tirx.PrimFunc | tvm.IRModule
T = TypeVar("T")


def compile(mod: Module, target: Target) -> tvm.runtime.Executable:
    return tvm.runtime.Executable(_built(build.build, mod, target).module)


def assembly(mod: Module, target: Target) -> str:
    return _built(build.assembly, mod, target)


def scheduled(mod: Module, target: Target) -> tvm.IRModule:
    return scheduled_with_choices(mod, target)[0]


def scheduled_with_choices(
    mod: Module, target: Target, sources: lookup.Sources = lookup.sources
) -> tuple[tvm.IRModule, list[lookup.Choice]]:
    mod, functions, choices = as_module(mod), {}, []
    for name, func in mod.functions.items():
        functions[name], made = lookup.schedule(func, target, sources)
        choices += made
    return tvm.IRModule(functions, attrs=mod.attrs), choices


def as_module(mod: Module) -> tvm.IRModule:
    if isinstance(mod, tirx.PrimFunc):
        name = mod.attrs.get("global_symbol", "main")
        return tvm.IRModule({name: mod.with_attr("global_symbol", name)})
    if not isinstance(mod, tvm.IRModule):
        raise Error(
            f"cannot compile a {type(mod).__name__}: pass a PrimFunc or an IRModule (a Schedule's `.mod`)"
        )
    return mod


def _built(make: Callable[[tvm.IRModule, Target], T], mod: Module, target: Target) -> T:
    """A record may come from another release or another epilogue, and must never stop a build."""
    module, choices = scheduled_with_choices(mod, target)
    try:
        return make(module, target)
    except Error as error:
        if not (recorded := [choice for choice in choices if choice.source in ("user", "shipped")]):
            raise
        result = make(scheduled_with_choices(mod, target, tuple)[0], target)
        message = f"used the heuristic, since a tuning record does not build ({recorded[0]}): {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        return result
