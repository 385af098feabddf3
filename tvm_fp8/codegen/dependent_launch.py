"""Programmatic dependent launch: a kernel starts before its predecessor ends, and waits for it itself."""

from typing import Any

from tvm import tirx

from ..hardware.targets import Feature, architecture
from ..ir import find, rewrite, seq
from .tiles.ptx import ptx

WANTED = "fp8.dependent_launch"  # an attribute of a function whose kernels are not tile kernels
_PARAMETERS = "tirx.kernel_launch_params"
_FLAG = "tirx.use_programtic_dependent_launch"  # TVM's spelling


def _launches(func: Any, thread_tag: str) -> list[Any]:
    found = find(func.body, tirx.AttrStmt, lambda x: x.attr_key == "thread_extent")
    return [x for x in found if x.node.thread_tag == thread_tag]


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.AllowDependentLaunch")
def allow_for_tiles(func: Any, _mod: Any, _context: Any) -> Any:
    """TVM sets it for all of a function's kernels, and only tile kernels wait for their predecessor.

        T.launch_thread("clusterCtaIdx.x", 1)
    ->
        T.func_attr({..."tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]...})
    """
    all_wait = len(_launches(func, "blockIdx.x")) == len(_launches(func, "clusterCtaIdx.x"))
    return func.with_attr(_PARAMETERS, [_FLAG]) if all_wait else func


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.WaitForPredecessor")
def wait_for_predecessor(func: Any, _mod: Any, _context: Any) -> Any:
    """Where it is wanted, each kernel lets the next one start, and then waits for the previous one.

        T.func_attr({"fp8.dependent_launch": True, ...})
        T.launch_thread("threadIdx.x", 32)
    ->
        T.ptx.griddepcontrol("launch_dependents", "")
        T.ptx.griddepcontrol("wait", "")
        T.launch_thread("threadIdx.x", 32)
    """
    if not func.attrs.get(WANTED) or not architecture(func.attrs["target"]).has(Feature.TMA):
        return func
    launches = find(func.body, tirx.AttrStmt, lambda x: x.attr_key == "thread_extent")
    inner = set(find([x.body for x in launches], tirx.AttrStmt))
    outermost = {x.node.var for x in launches if x not in inner}
    start = [ptx("griddepcontrol.launch_dependents"), ptx("griddepcontrol.wait")]

    def waiting(x: Any) -> Any:
        if x.attr_key != "thread_extent" or x.node.var not in outermost:
            return x
        return tirx.AttrStmt(x.node, x.attr_key, x.value, seq(*start, x.body))

    return func.with_body(rewrite(func.body, tirx.AttrStmt, waiting)).with_attr(_PARAMETERS, [_FLAG])


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.KeepLoadsInOrder")
def keep_loads_in_order(func: Any, _mod: Any, _context: Any) -> Any:
    """A load through a `__restrict__` pointer may be moved above the wait for the previous kernel.

        T.func_attr({..."tirx.use_programtic_dependent_launch"], "tirx.noalias": True})
    ->
        T.func_attr({..."tirx.use_programtic_dependent_launch"], "tirx.noalias": False})
    """
    waits = _FLAG in map(str, func.attrs.get(_PARAMETERS, ()))
    return func.with_attr("tirx.noalias", False) if waits else func
