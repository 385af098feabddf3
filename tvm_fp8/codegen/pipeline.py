"""The "fp8" pipeline: `tvm.compile(mod, target, tir_pipeline="fp8")`."""

from typing import Any

import tvm


def pipeline() -> tuple[Any, Any, Any]:
    """TVM's (lowering, host finalization, device finalization) triple."""
    return tvm.tirx.get_tir_pipeline("s_tir")
