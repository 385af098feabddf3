"""Small matmuls for the tuner's tests, and records written without measuring."""

import numpy as np
import tvm

import tvm_fp8
from tests.support import gemm_oracle
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.records import folders
from tvm_fp8.records.record import Record
from tvm_fp8.tuning import session

SMALL = GemmSpec(64, 128, out_dtype="float32", expected_rows=32)


def task_of(spec, target):
    (task,) = session.tasks([gemm_func(spec)], tvm_fp8.target(target))
    return task


def write(folder, task, *trials):
    """Each trial is (config, seconds), and then perhaps a failure and a time of winning."""
    space = task.space
    with session.Session(space.target, folder) as run:
        for config, *outcome in trials:
            record = config if isinstance(config, Record) else Record.of(space.problem, space.family, config)
            run._store(task, folders.Trial(record, *outcome))


def assert_multiplies(kernel, m=20, spec=SMALL):
    (a, b, *_), wide = gemm_oracle.problem((m, spec.k), (spec.n, spec.k))
    tensors = [tvm.runtime.tensor(x) for x in (a, b, gemm_oracle.poison((m, spec.n)))]
    kernel(*tensors)
    np.testing.assert_array_equal(tensors[-1].numpy(), gemm_oracle.product(*wide))
