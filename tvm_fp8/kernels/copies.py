"""The small kernels that bring an argument into the layout that another kernel wants."""

# mypy: disable-error-code="valid-type"

from tvm import tirx
from tvm.script import tirx as T

from ..ir import Buffer, Expr
from ..schedule.copies import tiled_copy

AXES = 3  # arrays of fewer share the kernels for these


def copy_func(dtype: str, on_gpu: bool, transposing: bool, axes: int = AXES) -> tirx.PrimFunc:
    """(source, destination), with any strides: see `tiled_copy`."""
    batch = [tirx.Var(f"batch{at}", "int64") for at in range(axes - 2)]
    source, destination = (_strided(name, batch, dtype) for name in ("source", "destination"))
    body = tiled_copy(source, destination, on_gpu, transposing)
    attributes = {"tirx.is_scheduled": True, "tirx.noalias": True, "s_tir": True}
    return tirx.PrimFunc([source, destination], body).with_attr(attributes)


def _strided(name: str, batch: list[Expr], dtype: str) -> Buffer:
    shape = *batch, tirx.Var(f"{name}_rows", "int64"), tirx.Var(f"{name}_columns", "int64")
    strides = [tirx.Var(f"{name}_stride{at}", "int64") for at in range(len(shape))]
    return tirx.decl_buffer(shape, dtype, name, strides=strides, data_alignment=1, layout=None)


def number_func(on_gpu: bool) -> tirx.PrimFunc:
    """(value, destination): stores one number. Unlike a copy from the host, a CUDA graph can hold this."""

    @T.prim_func(s_tir=True)
    def number(value: T.float32, destination: T.Buffer((1,), "float32")) -> None:
        T.func_attr({"tirx.is_scheduled": True})
        for i in T.thread_binding(1, thread="threadIdx.x") if on_gpu else T.serial(1):
            destination[i] = value

    return number
