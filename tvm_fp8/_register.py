"""What importing the package adds to TVM: our ops, the "fp8" pipeline, and a call for RPC servers."""

from typing import Any

RUN_TRIAL = "tvm_fp8.run_trial.v1"  # what the tuner calls on an RPC server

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
    tvm.register_global_func(RUN_TRIAL, _run_trial)
    tvm.register_global_func(ops.ENCODE_FP6_MAP, _encode_fp6_map)


def _encode_fp6_map(*arguments: Any) -> int:
    from .codegen.sm100.fp6_maps import encode

    return encode(*arguments)


def _pipeline() -> Any:
    import tvm

    from .codegen.pipeline import pipeline
    from .records.lookup import expand_configs

    lower, *finalizers = pipeline()
    return tvm.transform.Sequential([expand_configs, lower]), *finalizers


def _run_trial(*args: Any) -> str:
    from .tuning.farm import serve

    return serve(*args)
