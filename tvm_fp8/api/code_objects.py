"""`save_code_object`: an AMD build as a file that HIP can load, and a description of how to launch it."""

import json
import os
import re
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from .. import ir
from ..codegen import overrides
from ..codegen.rocm import toolchain
from ..codegen.warp.kernel import launches
from ..errors import Error
from ..hardware import targets
from ..ir.blocks import root_block
from ..tir import Module, scheduled

_LINK = "tvm_callback_rocm_link"


def save_code_object(mod: Module, target: str | Target, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Writes the code object to `path` and its launch parameters to `path` + ".json", and returns those.

    docs/amd.md describes them. Needs a linker, but neither ROCm nor a card.
    """
    resolved = targets.target(target)
    arch = targets.architecture(resolved)
    if arch.kind != "rocm":
        raise Error(f"code objects are AMD's, and {arch.name} is not: name a target such as gfx1201")
    mod = with_distinct_names(scheduled(mod, resolved))
    description = {"architecture": arch.name, "functions": _describe(mod, resolved)}
    binary = _link(mod, resolved)
    try:
        Path(path).write_bytes(binary)
        Path(f"{os.fspath(path)}.json").write_text(json.dumps(description, indent=2) + "\n")
    except (OSError, TypeError, ValueError) as error:
        raise Error(f"cannot write {path!r} ({error}): choose another path") from error
    return description


def with_distinct_names(mod: tvm.IRModule) -> tvm.IRModule:
    """Launch parameters go by name, and te calls every unnamed input "placeholder"."""

    def renamed(func: tirx.PrimFunc) -> tirx.PrimFunc:
        root = root_block(func)
        buffers = [*func.params, *(root.alloc_buffers if root else ())]
        extents = ir.find([getattr(p, "shape", []) for p in func.params], ir.Var)
        names: dict[str, Any] = {}
        for var in dict.fromkeys([*extents, *buffers]):
            free = (name for at in count() if (name := f"{var.name}_{at}" if at else var.name) not in names)
            names[next(free)] = var
        for name, var in names.items():
            if name != var.name:
                new = ir.Var(name, var.ty)
                func = ir.rewrite(func, ir.Var, lambda x, old=var, new=new: new if x.same_as(old) else x)  # type: ignore[misc]
        return func

    return tvm.IRModule({name: renamed(func) for name, func in mod.functions.items()}, attrs=mod.attrs)


def _link(mod: tvm.IRModule, target: Target) -> bytes:
    """TVM's module gives its code out only as text, so we keep what the linker returns."""
    linked: list[bytes] = []
    with toolchain.callbacks(link=True), target:
        link = tvm_ffi.get_global_func(_LINK)

        def keep(code: bytes) -> bytes:
            linked.append(bytes(link(code)))
            return linked[-1]

        with overrides.callback(_LINK, keep):
            tirx.build(mod, target, "fp8")
    if len(linked) != 1:
        raise Error(f"the module makes {len(linked)} code objects, not one: give it kernels for one target")
    return linked[0]


def _describe(mod: tvm.IRModule, target: Target) -> dict[str, Any]:
    with target:
        lowered = tirx.get_tir_pipeline("fp8")[0](tirx.transform.BindTarget(target.with_host("llvm"))(mod))
    by_name = {name.name_hint: func for name, func in lowered.functions.items()}
    return {
        name.name_hint: _function(func, by_name[name.name_hint], by_name)
        for name, func in mod.functions.items()
    }


def _function(source: tirx.PrimFunc, host: tirx.PrimFunc, kernels: dict[str, Any]) -> dict[str, Any]:
    given = {var.name for var in ir.find([getattr(p, "shape", p) for p in source.params], ir.Var)}
    derived = {x.var.name: x.value for x in ir.find(host.body, tirx.Bind) if x.var.name not in given}

    def formula(expr: Any) -> int | str:
        """A number, or a Python expression in the function's symbolic extents."""
        while any(var.name in derived for var in ir.find(expr, ir.Var)):
            expr = ir.rewrite(expr, ir.Var, lambda var: derived.get(var.name, var))
        if (value := ir.static(expr)) is not None:
            return value
        text = re.sub(r"T\.u?int\d+\((-?\d+)\)", r"\1", str(expr).splitlines()[-1])
        return re.sub(r'T\.Cast\("\w+", ', "(", text).replace("T.", "")

    def argument(var: Any) -> dict[str, Any]:
        if isinstance(var.ty, tvm.ir.PointerType):
            return {"type": "pointer", "value": var.name.removesuffix("_ptr")}
        return {"type": ir.dtype_of(var), "value": formula(var)}

    def launch(name: str) -> dict[str, Any]:
        axes = launches(kernels[name].body)
        grid, block = (
            [formula(axes.get(f"{kind}Idx.{axis}", (None, tirx.const(1)))[1]) for axis in "xyz"]
            for kind in ("block", "thread")
        )
        return {
            "kernel": name,
            "grid": grid,
            "block": block,
            "arguments": [*map(argument, kernels[name].params)],
        }

    return {
        "buffers": {
            p.name: {"dtype": str(p.dtype), "shape": [*map(formula, p.shape)]}
            for p in source.params
            if hasattr(p, "shape")
        },
        "workspace_bytes": {
            x.buffer.name: formula(prod(x.buffer.shape) * ir.itemsize(x.buffer.dtype))
            for x in ir.find(host.body, tirx.AllocBuffer)
        },
        "launches": [
            launch(str(x.value))
            for x in ir.find(host.body, tvm.ir.StringImm)
            if "_kernel" in x.value and x.value in kernels
        ],
    }
