"""The "fp8" pipeline: `tvm.compile(mod, target, tir_pipeline="fp8")`."""

import warnings
from typing import Any

import tvm
from tvm import tirx

from ..errors import Error
from ..hardware.targets import Feature, architecture
from ..ir import Call, Load, find
from ..ir.blocks import host_accesses
from ..tensor_intrin.ops import MMA_ASYNC
from . import synchronous
from .tiles.products import marks_products
from .workspace import allocate_in_stream_order


def pipeline() -> tuple[Any, Any, Any]:
    """TVM's (lowering, host finalization, device finalization) triple."""
    _, finalize_host, finalize_device = tirx.get_tir_pipeline("s_tir")
    return (
        _lower,
        lambda: tvm.transform.Sequential([finalize_host(), allocate_in_stream_order]),
        finalize_device,
    )


@tvm.transform.module_pass(opt_level=0, name="fp8.Lower")
def _lower(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
    """Each function takes one of two routes.

        def squares(x: T.Buffer((10,), "float8_e4m3fn"), ...):
    ->
        def squares(self_handle: T.handle, args: T.handle, ...) -> T.int32:
    """
    if not any(_lacks_wgmma(x) and _has(x, Feature.MMA_SYNC) for x in mod.functions.values()):
        return _by_route(_lower_plain_tiles(mod))
    try:
        return _by_route(mod)
    except Error as error:
        lowered = _by_route(_lower_plain_tiles(mod))
        warnings.warn(f'the products marked "fp8.mma" get no tensor cores: {error}', RuntimeWarning, 1)
        return lowered


def _by_route(mod: tvm.IRModule) -> tvm.IRModule:
    mod = _verify_threads(mod)
    tiled = {name: func for name, func in mod.functions.items() if _is_tiled(func)}
    if not tiled:
        return synchronous.lower()(mod)
    from .asynchronous import lower

    lowered = lower()(tvm.IRModule(tiled, attrs=mod.attrs))
    if others := {name: func for name, func in mod.functions.items() if name not in tiled}:
        lowered.update(synchronous.lower()(tvm.IRModule(others, attrs=mod.attrs)))
    return lowered


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.LowerPlainTiles")
def _lower_plain_tiles(func: Any, _mod: Any, _context: Any) -> Any:
    """A tile kernel that marks its products runs on any target.

        for _tile in T.serial(1, annotations={"fp8.tile": 1}):
            for i in T.serial(16, annotations={"fp8.mma": 1}):
    ->
        for task in T.parallel(1):
            for i, k, j in T.grid(16, 32, 8):
    """
    if not _lacks_wgmma(func):
        return func
    from .plain_tiles import lower_plain_tiles

    return lower_plain_tiles(func)


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.VerifyThreads")
def _verify_threads(func: Any, _mod: Any, _context: Any) -> Any:
    """TVM bug: its `VerifyMemory` lets the host use a GPU's memory, which crashes when it runs.

        x[0] = T.float32(1.0)
    ->
        Error: x is written outside any GPU thread
    """
    target = func.attrs.get("target")
    if target is None or target.host is None or target.kind.name not in ("cuda", "rocm"):
        return func
    for access in host_accesses(func):
        what = (
            f"{access.source.name} is read"
            if isinstance(access, Load)
            else f"{access.buffer.name} is written"
        )
        raise Error(
            f"{what} outside any GPU thread: move that inside loops that are bound to threads, or into a "
            "`T.sblock` whose schedule you leave to `tvm_fp8.compile`"
        )
    return func


def _has(func: Any, feature: Feature) -> bool:
    return architecture(func.attrs["target"]).has(feature)


def _lacks_wgmma(func: Any) -> bool:
    """For the products that it marks."""
    return isinstance(func, tirx.PrimFunc) and marks_products(func) and not _has(func, Feature.WGMMA)


def _is_tiled(func: Any) -> bool:
    return isinstance(func, tirx.PrimFunc) and bool(
        find(func.body, Call, MMA_ASYNC.matches) or marks_products(func)
    )
