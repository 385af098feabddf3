"""`compile` and `assembly`, which choose between Relax and TIR."""

from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from .. import tir
from ..hardware import targets
from ..records import lookup
from ..tir import Module


def compile(mod: Module, target: str | Target | None = None) -> tvm.runtime.Executable:
    """Builds a PrimFunc, or an IRModule of TIR or Relax. Functions that have no schedule are given one.

    A matmul's config comes from the user's tuning records, else the shipped ones, else the heuristic.
    """
    return _compiler(mod).compile(mod, targets.target(target))


def assembly(mod: Module, target: str | Target | None = None) -> str:
    """The same build as text: PTX, AMDGCN or host assembly. Needs no GPU."""
    return str(_compiler(mod).assembly(mod, targets.target(target)))


def decisions(mod: Module, target: Target) -> list[lookup.Decision]:
    """The functions with matmuls that `compile` would schedule, and the config that each would get."""
    with lookup.watch() as seen:
        _compiler(mod).scheduled(mod, target)
    return seen


def _compiler(mod: Module) -> Any:
    if all(isinstance(func, tirx.PrimFunc) for func in tir.as_module(mod).functions.values()):
        return tir
    from ..relax import pipeline  # only now, since Relax is slow to import

    return pipeline
