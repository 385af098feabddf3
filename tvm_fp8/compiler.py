"""`compile` and `assembly`: schedule what is unscheduled, then build."""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import tvm
from tvm import tirx
from tvm.target import Target

from . import targets
from .codegen import build
from .errors import Error
from .tuning import lookup

Module: TypeAlias = tirx.PrimFunc | tvm.IRModule
T = TypeVar("T")


def compile(mod: Module, target: str | Target | None = None) -> tvm.runtime.Executable:
    """Builds a PrimFunc, or an IRModule of TIR or Relax. Functions that have no schedule are given one.

    A matmul's config comes from the user's tuning records, else the shipped ones, else the heuristic.
    """
    if relax := _relax_pipeline(mod):
        return relax.compile(mod, targets.target(target))
    return tvm.runtime.Executable(_built(build.build, mod, targets.target(target)).module)


def assembly(mod: Module, target: str | Target | None = None) -> str:
    """The same build as text: PTX, AMDGCN or host assembly. Needs no GPU."""
    if relax := _relax_pipeline(mod):
        return str(relax.assembly(mod, targets.target(target)))
    return _built(build.assembly, mod, targets.target(target))


def _relax_pipeline(mod: Module) -> Any:
    """What builds the module, if it has Relax functions. It lies above us, and calls back for PrimFuncs."""
    if all(isinstance(func, tirx.PrimFunc) for func in as_module(mod).functions.values()):
        return None
    from .integrations.relax import pipeline

    return pipeline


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


def decisions(mod: Module, target: Target) -> list[lookup.Decision]:
    """The functions with matmuls that `compile` would schedule, and the config that each would get."""
    with lookup.watch() as seen:
        relax = _relax_pipeline(mod)
        (relax.lowered if relax else scheduled_with_choices)(mod, target, lookup.sources)
    return seen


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
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return result
