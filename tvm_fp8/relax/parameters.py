"""`convert_parameters`: a model's float weights as the arguments of its Relax functions."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..errors import Error, summary
from ..ir import Var, static
from ..ops import weights
from ..ops.operands import FLOATS, FNUZ, FP8
from ..ops.quantize import quantize
from . import packing
from .dataflow import dtype_of, functions, in_dataflow, shape_of, static_shape


def convert_parameters(
    mod: tvm.IRModule,
    values: Mapping[str, Any] | Sequence[Any],
    device: tvm.runtime.Device | None = None,
    *,
    function: str | None = None,
) -> list[Any]:
    """The arguments that follow a function's inputs, quantized where `QuantizeLinears` has asked for it.

    `values` holds the float model's arrays, by name or in order. The results lie on `device`, by default the
    CPU. `function` names the one to serve, where the module's functions take different parameters.
    """
    if not isinstance(mod, tvm.IRModule):
        raise Error(f"`mod` is a {type(mod).__name__}: pass the IRModule that `QuantizeLinears` returned")
    mod, tuples = packing.unpacked(mod)
    name = _chosen(mod, function, set(tuples))
    wanted = packing.parameters(mod[name])
    scales = {w: s for w, s in pairwise(wanted) if _is_pair(w, s)}
    given = _by_parameter(mod, wanted, set(scales.values()), values)

    def converted(var: Var) -> list[Any]:
        """Its tensor, and then its scale's if it is quantized now."""
        array = _as_numpy(var, values[given[var]])
        if var in scales and str(array.dtype) in (*FLOATS, "float64"):
            shape = static_shape(scales[var]) or ()
            floats = array if str(array.dtype) in FLOATS else array.astype("float32")
            q, scale = quantize(floats, dtype_of(var), weights.block_of(array.shape, shape))
            arrays = [q, np.reshape(scale, shape)]
        else:
            arrays = [_cast(var, array)]
        return [tvm.runtime.tensor(np.asarray(x, order="C"), device or tvm.cpu()) for x in arrays]

    results: list[Any] = []
    done: dict[tuple[Any, str], list[Any]] = {}  # tied parameters share their memory
    while len(results) < len(wanted):
        if (var := wanted[len(results)]) not in given:
            raise Error(f"there is no value for the parameter `{var.name}`: add it, under that name")
        if (key := (given[var], dtype_of(var))) not in done:
            done[key] = converted(var)
        results += done[key]
    return [results] if name in tuples else results


def _chosen(mod: tvm.IRModule, function: str | None, packed: set[Any]) -> Any:
    found = {name.name_hint: name for name, f in functions(mod) if packing.parameters(f)}
    if not found:
        raise Error('no function has parameters: put them last, and set the attribute "num_input"')
    signatures = {
        (name in packed, *((x.name, dtype_of(x), static_shape(x)) for x in packing.parameters(mod[name])))
        for name in found.values()
    }
    if function is None and len(signatures) == 1:
        return next(iter(found.values()))
    if function not in found:
        raise Error(f"`function` is {function!r}: say whose parameters you want, of {', '.join(found)}")
    return found[function]


def _is_pair(weight: Var, scale: Var) -> bool:
    return dtype_of(weight) in (*FP8, *FNUZ) and scale.name == f"{weight.name}_scale"


def _by_parameter(mod: tvm.IRModule, wanted: list[Var], scales: set[Var], values: Any) -> dict[Var, Any]:
    """Each parameter's key in `values`, if it has one."""
    floats = [x for x in wanted if x not in scales]
    if not isinstance(values, Mapping):
        if not isinstance(values, Sequence) or len(values) != len(floats):
            raise Error(f"`values` must hold {len(floats)} arrays in order: or pass a dict of them by name")
        return {x: at for at, x in enumerate(floats)}
    keys: dict[str, list[str]] = {}
    for key in values:
        keys.setdefault(_plain(str(key)), []).append(key)
    given, exact = {}, set(values)
    for x in wanted:
        fitting = keys.get(_plain(x.name)) or keys.get(_plain(x.name).removeprefix("p_"), [])
        if x.name in exact or len(fitting) == 1:
            given[x] = x.name if x.name in exact else fitting[0]
        elif fitting:
            raise Error(f"{' and '.join(fitting)} both fit the parameter `{x.name}`: give one that very name")
    return given | {
        x: given[twin] for x in floats if x not in given and (twin := _twin(mod, floats, x)) in given
    }


def _plain(name: str) -> str:
    """Relax's builder and `torch.export` both respell dotted names."""
    return re.sub(r"\W", "_", name).lower()


def _twin(mod: tvm.IRModule, floats: list[Var], var: Var) -> Var | None:
    """A file holds a tied weight once. Importers give it two parameters, and read only one of them."""
    others = [x for x in floats if static_shape(x) == static_shape(var) and not x.same_as(var)]
    if len(others) != 1:
        return None
    read = {x.name for _, f in functions(in_dataflow(mod)) for x in relax.analysis.free_vars(f.body)}
    return others[0] if (var.name in read) != (others[0].name in read) else None


def _as_numpy(var: Var, value: Any) -> np.ndarray:
    try:
        if hasattr(value, "detach"):  # torch's, which NumPy cannot take in bfloat16
            value = tvm.runtime.from_dlpack(value.detach().cpu().clone().contiguous())
        array = value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.asarray(value)
    except Exception as error:
        raise Error(f"cannot read the value of `{var.name}` ({summary(error)}): pass an array") from error
    shape = shape_of(var)
    if shape is None:
        raise Error(f"the parameter `{var.name}` is no tensor of known shape: move it among the inputs")
    if len(shape) != array.ndim or any(
        static(x) not in (None, n) for x, n in zip(shape, array.shape, strict=True)
    ):
        raise Error(
            f"the value of `{var.name}` has shape {array.shape}: pass one of shape {var.ty.shape.values}"
        )
    return array


def _cast(var: Var, array: np.ndarray) -> np.ndarray:
    """Only among floats that have no scale."""
    dtype = dtype_of(var)
    if str(array.dtype) != dtype and not {str(array.dtype), dtype} <= {*FLOATS, "float64"}:
        raise Error(f"the value of `{var.name}` is {array.dtype}: pass it as {dtype}")
    return array.astype(dtype, copy=False)
