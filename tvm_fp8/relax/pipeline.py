"""Builds a Relax module: TVM's own pipeline for the target, with our pass before it and our rule in it."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax import vm_build
from tvm.relax.backend import cpu_generic, cuda, rocm
from tvm.s_tir import dlight
from tvm.target import Target

from .. import tir
from ..codegen import build, dependent_launch
from ..ir.blocks import plain_stages
from ..legalize.maxima import pool_paddings
from ..legalize.values import formats_in
from ..match.matmul import recognize
from ..match.normalize import normalize
from ..match.refusal import slow_matmuls
from ..records import lookup
from ..schedule.reductions import schedule_reductions
from .fusion import fuse
from .narrow_ops import allocate_bytes
from .views import views_as_reshapes

_STOCK = {"llvm": cpu_generic.pipeline, "cuda": cuda.pipeline, "rocm": rocm.pipeline}


class DlightRule(dlight.ScheduleRule):
    """Schedules the matmuls that tensor cores take, and elementwise work on narrow floats. List it first."""

    def __init__(self) -> None:
        self._sources: lookup.Sources = lookup.sources

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        matmul = recognize(normalize(func))
        on_gpu = target.kind.name != "llvm"
        bits = sorted(tvm.DataType(x.dtype).bits for x in (matmul.a, matmul.b)) if matmul else []
        # No tensor core takes float32 by a half, and dlight tiles that better than our plain loops.
        ours = bits and bits[0] <= 16 and not (on_gpu and bits == [16, 32])
        if not ours and (not formats_in(func) or (on_gpu and _needs_dlight(func) and not slow_matmuls(func))):
            if on_gpu:
                lookup.announce_slow_matmuls(func)
            return None
        (done,) = tir.scheduled_with_choices(func, target, self._sources)[0].functions.values()
        symbol = func.attrs.get("global_symbol")
        done = done if symbol else done.without_attr("global_symbol")
        return s_tir.Schedule(tvm.IRModule({"main": done}), enable_check=False)


def _needs_dlight(func: tirx.PrimFunc) -> bool:
    """It tiles the reductions that we leave to a thread for each output. But it inlines a pool's padding."""
    left = plain_stages(schedule_reductions(func))
    return any(stage.reduction_axes for stage in left) and not pool_paddings(func)


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.LaunchEarly")
def _launch_early(func: Any, _mod: Any, _context: Any) -> Any:
    """Asks for a dependent launch of every kernel.

        T.func_attr({"op_pattern": 0, ...})
    ->
        T.func_attr({"fp8.dependent_launch": True, "op_pattern": 0, ...})
    """
    return func.with_attr(dependent_launch.WANTED, True)


def scheduled(mod: tvm.IRModule, target: Target, sources: lookup.Sources = lookup.sources) -> tvm.IRModule:
    """Ready for the VM's code generator."""
    t, stock = relax.transform, _STOCK[target.kind.name]
    rule = DlightRule()
    rule._sources = sources
    passes = [
        *stock.library_dispatch_passes(target),
        *(t.LegalizeOps(), t.AnnotateTIROpPattern(), t.FuseOps(), t.FuseTIR()),
        dlight.ApplyDefaultSchedule(rule),
        *(stock.legalize_passes(target)[-1:] if target.kind.name != "llvm" else []),  # dlight's own rules
        _launch_early,
        views_as_reshapes,
        *(
            t.RewriteDataflowReshape(),
            t.DeadCodeElimination(),
        ),  # a reshape that became a view needs no kernel
        *stock.dataflow_lower_passes(target),
        allocate_bytes,
        *stock.finalize_passes(target),
    ]
    with target:
        return tvm.transform.Sequential(passes)(fuse(t.DecomposeOpsForInference()(mod), target, sources))


def compile(mod: tvm.IRModule, target: Target) -> relax.VMExecutable:
    program, built = _built(build.build, mod, target)
    attributes = dict(mod.attrs or {})
    external, constants = attributes.get("external_mods", []), attributes.get("const_name_to_constant", {})
    library = built.module if built else None
    return relax.VMExecutable(relax._ffi_api.VMLink(program, target, library, external, dict(constants)))


def assembly(mod: tvm.IRModule, target: Target) -> str:
    return _built(build.assembly, mod, target)[1] or ""


def _built(make: Callable[[tvm.IRModule, Target], Any], mod: tvm.IRModule, target: Target) -> tuple[Any, Any]:
    """The VM's program, and its kernels. `relax.build` would not have the device compiler check them."""

    def attempt(sources: lookup.Sources) -> tuple[Any, Any]:
        program = relax.ExecBuilder()
        kernels = vm_build._filter_tir(vm_build._vmcodegen(program, scheduled(mod, target, sources)))
        return program, None if kernels is None else make(kernels, target)

    return tir.with_fallbacks(attempt)
