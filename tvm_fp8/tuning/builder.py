"""Builds candidates in parallel, in workers that import TVM once."""

import tempfile
import weakref
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..codegen import build
from ..hardware import cuda_runtime
from ..kernels.attention.kernel import attention_func
from ..match.normalize import normalize
from ..records import annotations, attention, lookup
from ..runtime import archive, cache
from ..runtime.workers import Failure, Pool
from .signature import Signature

# The files of an artifact's folder. Without a reference, the candidate is only timed.
CANDIDATE, REFERENCE, SIGNATURE = "candidate.zip", "reference.zip", "signature.json"
TIMEOUT = 120.0


class BuilderPool(Pool):
    def __init__(self, workers: int | None = None, timeout: float = TIMEOUT) -> None:
        super().__init__(workers, timeout)

    def build(self, func: tirx.PrimFunc, target: Target) -> Future[bytes]:
        return self.submit(_build, func, str(target))

    def signature(self, func: tirx.PrimFunc, target: Target) -> Future[str]:
        return self.submit(_signature, func, str(target))


@derived_object
class Builder(ms.builder.PyBuilder):
    """MetaSchedule's builder for the "fp8" pipeline. Its artifacts are for our `Runner`.

    `workers` is one a core by default. A build that crashes or takes over `timeout` seconds fails its trial.
    """

    def __init__(self, workers: int | None = None, timeout: float = TIMEOUT) -> None:
        self._pool = BuilderPool(workers, timeout)
        self._references: dict[tuple[int, str], dict[str, Future[Any]]] = {}
        weakref.finalize(self, self._pool.close)

    def build(self, build_inputs: list[ms.builder.BuilderInput]) -> list[ms.builder.BuilderResult]:
        earlier, self._references, jobs = self._references, {}, []
        for job in build_inputs:
            (func,) = s_tir.transform.RemoveWeightLayoutRewriteBlock(True)(job.mod).functions.values()
            plain = annotations.erase(func)
            key = tvm_ffi.structural_hash(plain), str(job.target)
            if key not in self._references:
                self._references[key] = earlier.get(key) or self._reference(func, plain, job.target)
            jobs.append({CANDIDATE: self._pool.build(func, job.target), **self._references[key]})
        return [_artifact(files) for files in jobs]

    def _reference(self, func: Any, plain: Any, target: Target) -> dict[str, Future[Any]]:
        """The same function with the heuristic's configs, if it has any of ours."""
        files: dict[str, Future[Any]] = {SIGNATURE: self._pool.signature(plain, target)}
        return files | {REFERENCE: self._pool.build(plain, target)} if annotations.configs(func) else files


def _artifact(files: dict[str, Future[Any]]) -> ms.builder.BuilderResult:
    try:
        contents = {name: future.result() for name, future in files.items()}
    except Failure as failure:
        return ms.builder.BuilderResult(None, str(failure))
    folder = Path(tempfile.mkdtemp())  # MetaSchedule removes it
    for name, data in contents.items():
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return ms.builder.BuilderResult(str(folder / CANDIDATE), None)


def _build(func: tirx.PrimFunc, target_text: str) -> bytes:
    cuda_runtime.load()  # without it, TVM keeps CUDA source in place of the binary
    target = Target(target_text)
    if text := func.attrs.get(attention.CALL):
        (record,), call = annotations.records(func), attention.Call.from_json(str(text))
        return cache.compile_entry(
            cache.Kernel(attention_func, (call.tiled(call.fitted(record, target)),)), target
        )
    scheduled, _ = lookup.schedule(func.with_attr("global_symbol", archive.ENTRY_POINT), target, tuple)
    return archive.pack(build.build(tvm.IRModule({archive.ENTRY_POINT: scheduled}), target).module)


def _signature(func: tirx.PrimFunc, target_text: str) -> str:
    func, target = normalize(func), Target(target_text)
    matmuls = [matmul for _, matmul in lookup.matmuls(func, target)]
    return Signature.of(func, matmuls, target.kind.name).to_json()
