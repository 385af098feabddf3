"""Which formats a target converts in hardware, and which types a function needs emulated."""

from tvm import s_tir, tirx
from tvm.target import Target

from ..hardware import formats, targets
from ..hardware.formats import Format
from ..hardware.targets import Feature
from ..ir import find
from .values import dtype_in, element_of, elements_in, formats_in

# e8m0 is in no row: its `cvt` cannot round to nearest, and widening it is a shift.
_CONVERTED = {
    Feature.CVT_FP8: (formats.E4M3, formats.E5M2),
    Feature.CVT_FNUZ: (formats.E4M3_FNUZ, formats.E5M2_FNUZ),
    Feature.CVT_FP6_FP4: (formats.E3M2, formats.E2M3, formats.E2M1),
}
_FORCED_KEY = "fp8-legalize"  # a key, because a kernel inherits its function's target but not its attributes


def forced(target: str | Target | None = None) -> Target:
    """The same target, but with every narrow float legalized even where the hardware converts it."""
    resolved = targets.target(target)
    return Target({**resolved.export(), "keys": [*map(str, resolved.keys), _FORCED_KEY]})


def native_formats(target: Target) -> set[Format]:
    if _FORCED_KEY in map(str, target.keys):
        return set()
    arch = targets.architecture(target)
    return {fmt for feature, row in _CONVERTED.items() if arch.has(feature) for fmt in row}


def target_of(func: tirx.PrimFunc) -> Target:
    """The target that a function is bound to; else the current one; else any CPU."""
    return func.attrs.get("target") or Target.current(allow_none=True) or Target("llvm")


def emulated_types(func: tirx.PrimFunc) -> set[str]:
    """A function's narrow floats. Where the target has no bfloat16, that too: beside them, on AMD, or if the
    function goes on with a value that it has rounded to it.

    TVM bug: its bfloat16 legalization does not round intermediate values, and can turn NaN into −0.
    It also widens temporaries to float32, though matrix instructions read their bits.
    """
    narrow = {fmt.dtype for fmt in formats_in(func)}
    on_amd = target_of(func).kind.name == "rocm"
    wanted = narrow or ("bfloat16" in elements_in(func) and (on_amd or _rereads_bfloat16(func)))
    return narrow | {"bfloat16"} if wanted and _lacks_bfloat16(func) else narrow


def stored_types(func: tirx.PrimFunc) -> set[str]:
    """The same for a kernel, which may have been cut from such a function with only its bfloat16 part."""
    if emulated := emulated_types(func):
        return emulated
    if "bfloat16" not in elements_in(func) or not _lacks_bfloat16(func):
        return set()
    nodes = find(func, (tirx.Cast, tirx.FloatImm, tirx.Select, tirx.Broadcast))
    values = [*nodes, *(node.value for node in nodes if isinstance(node, tirx.Cast))]
    return {"bfloat16"} & set(map(element_of, values))  # TVM's legalization would have left none of these


def _rereads_bfloat16(func: tirx.PrimFunc) -> bool:
    """Whether it has such a temporary, or such a cast that is not stored at once."""
    allocated = [x.buffer for x in find(func.body, tirx.AllocBuffer)]
    allocated += [x for block in find(func.body, s_tir.SBlock) for x in block.alloc_buffers]
    stored = {store.value for store in find(func.body, tirx.BufferStore)}
    casts = find(func.body, tirx.Cast, lambda x: element_of(x) == "bfloat16" and x not in stored)
    return bool(casts) or any(dtype_in(x.ty) == "bfloat16" for x in allocated)


def _lacks_bfloat16(func: tirx.PrimFunc) -> bool:
    target = target_of(func)
    return target.kind.name != "cuda" or not targets.architecture(target).has(Feature.MMA_SYNC)
