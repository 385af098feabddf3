"""Compiles a module of PrimFuncs: schedules what has no schedule, then builds."""

import warnings
from collections.abc import Callable
from typing import NoReturn, TypeAlias, TypeVar

import tvm
from tvm import tirx
from tvm.target import Target

from .codegen import build
from .errors import Error, summary
from .ir import Load, find
from .records import lookup
from .schedule.default import trying_out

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


def with_fallbacks(attempt: Callable[[lookup.Sources], T]) -> T:
    """Schedules and builds by `attempt`, which takes the records to use. Warns once of each fallback.

    A record may come from another release or another epilogue, and must never stop a build. Nor must the
    heuristic's config, while there is another one.
    """
    said: list[str] = []
    with lookup.watch() as decisions:
        try:
            result = attempt(lookup.sources)
        except Exception as error:  # TVM's own are of many classes
            made = [choice for _, choices in decisions for choice in choices if choice.config]
            if not made:
                _refuse(error)
            if recorded := [choice for choice in made if choice.source in ("user", "shipped")]:
                said.append(
                    f"used the heuristic, since a tuning record does not build ({recorded[0]}): {error}"
                )
            decisions.clear()
            try:
                with trying_out():
                    result = attempt(tuple)
            except Exception as again:
                _refuse(again)
    said += [choice.warning for _, choices in decisions for choice in choices if choice.warning]
    for message in dict.fromkeys(said):
        warnings.warn(message, RuntimeWarning, stacklevel=5)
    return result


def _refuse(error: Exception) -> NoReturn:
    if isinstance(error, Error | Warning | MemoryError):
        raise error
    cure = "check that it is well formed, or simplify it"
    raise Error(f"TVM cannot build this function ({summary(error)}): {cure}") from error


def _built(make: Callable[[tvm.IRModule, Target], T], mod: Module, target: Target) -> T:
    try:
        return with_fallbacks(lambda sources: make(scheduled_with_choices(mod, target, sources)[0], target))
    except Error as error:
        plain = [x for x in as_module(mod).functions.values() if not x.attrs.get("tirx.is_scheduled")]
        for loop in find([x.body for x in plain], tirx.For, lambda x: bool(find(x.extent, Load))):
            var, tensor = loop.loop_var.name, find(loop.extent, Load)[0].source.name
            raise Error(
                f"the extent of loop {var} is read from {tensor}, and data cannot size a grid or a buffer: "
                f"loop over the most that it can be, with its stores under `if {var} < {loop.extent}`. "
                f"The build stopped at: {summary(error.__cause__ or error)}"
            ) from error
        raise
