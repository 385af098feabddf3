"""`compile` and `assembly`: schedule what is unscheduled, then build."""

import tvm
from tvm import tirx
from tvm.target import Target

from . import targets
from .codegen import build
from .errors import Error
from .schedule.default import schedule_function

Module = tirx.PrimFunc | tvm.IRModule


def compile(mod: Module, target: str | Target | None = None) -> tvm.runtime.Executable:
    """Builds a PrimFunc or an IRModule. Functions that have no schedule are given one."""
    resolved = targets.target(target)
    return tvm.runtime.Executable(build.build(scheduled(mod, resolved), resolved).module)


def assembly(mod: Module, target: str | Target | None = None) -> str:
    """The same build as text: PTX, AMDGCN or host assembly. Needs no GPU."""
    resolved = targets.target(target)
    return build.assembly(scheduled(mod, resolved), resolved)


def scheduled(mod: Module, target: Target) -> tvm.IRModule:
    if isinstance(mod, tirx.PrimFunc):
        name = mod.attrs.get("global_symbol", "main")
        mod = tvm.IRModule({name: mod.with_attr("global_symbol", name)})
    if not isinstance(mod, tvm.IRModule):
        raise Error(
            f"cannot compile a {type(mod).__name__}: pass a PrimFunc or an IRModule (a Schedule's `.mod`)"
        )
    functions = {name: schedule_function(func, target) for name, func in mod.functions.items()}
    return tvm.IRModule(functions, attrs=mod.attrs)
