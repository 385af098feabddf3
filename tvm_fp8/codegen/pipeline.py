"""The "fp8" pipeline: `tvm.compile(mod, target, tir_pipeline="fp8")`."""

from typing import Any

import tvm

from . import synchronous


def pipeline() -> tuple[Any, Any, Any]:
    """TVM's (lowering, host finalization, device finalization) triple."""
    _, finalize_host, finalize_device = tvm.tirx.get_tir_pipeline("s_tir")
    return synchronous.lower(), finalize_host, finalize_device
