"""Registers TensorIntrins by name, when they are first asked for.

An intrinsic's name is a row's name, then an underscore and a variant, if it has one.
"""

import json
import re
import threading
from collections.abc import Callable
from typing import Any

from tvm import s_tir, tirx

from ..errors import Error
from . import asynchronous, synchronous
from .instruction import MatrixInstruction
from .table import INSTRUCTIONS

# (row, variant) -> (description, implementation), or None if it does not know that variant.
Factory = Callable[[MatrixInstruction, str], tuple[tirx.PrimFunc, tirx.PrimFunc] | None]

_FACTORIES: tuple[Factory, ...] = (asynchronous.make, synchronous.make)
_LOCK = threading.Lock()


def get_intrin(name: str) -> str:
    """Registers the intrinsic if it is new, and returns its name, for `Schedule.tensorize`."""
    if not _register(name):
        raise Error(
            f"there is no intrinsic {name!r}: a name starts with a key of "
            "tvm_fp8.tensor_intrin.INSTRUCTIONS, such as 'wgmma_m64n128k32_e4m3_e4m3'"
        )
    return name


def register_trace(trace: Any) -> None:
    """Registers our intrinsics that a stored trace names, so that TVM can replay it. Takes its JSON."""
    text = trace if isinstance(trace, str) else json.dumps(trace, default=str)
    for name in set(re.findall(r"\w+_m\d+n\d+k\d+\w+", text)):
        _register(name)


def _register(name: str) -> bool:
    with _LOCK:
        if s_tir.TensorIntrin.get(name, allow_missing=True) is not None:
            return True
        words = name.split("_")
        for cut in range(len(words), 0, -1):
            row = INSTRUCTIONS.get("_".join(words[:cut]))
            for factory in _FACTORIES if row else ():
                if row and (pair := factory(row, "_".join(words[cut:]))):
                    s_tir.TensorIntrin.register(name, *pair)
                    return True
        return False
