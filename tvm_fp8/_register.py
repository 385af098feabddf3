"""What importing the package adds to TVM: our ops and the "fp8" pipeline."""

from typing import Any

_registered = False


def register() -> None:
    """Runs on `import tvm_fp8`, and on `import tvm` through the `tvm.backends` entry point."""
    global _registered
    import tvm  # may come back here through the entry point

    if _registered:
        return
    _registered = True
    from .tensor_intrin import ops

    ops.register()
    tvm.tirx.register_tir_pipeline("fp8", _pipeline)


def _pipeline() -> Any:
    from .codegen.pipeline import pipeline

    return pipeline()
