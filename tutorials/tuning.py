"""Tuning a matmul of your own with MetaSchedule, and using what it finds.

It tunes for the GPU if there is one, else briefly for the CPU. It needs the `tune` extra.
"""

import os
import tempfile

import numpy as np
import tvm
from tvm import te

import tvm_fp8

target = tvm_fp8.target()
on_gpu = target.kind.name != "llvm"
M, N, K, TRIALS = (128, 4096, 4096, 32) if on_gpu else (64, 256, 256, 10)

# A plain FP8 matmul and a ReLU. M is symbolic, so one kernel serves any number of rows. The attribute says
# which M it should be fastest for.
m, k = te.var("m", "int64"), te.reduce_axis((0, K), "k")
a, b = te.placeholder((m, K), "float8_e4m3fn", "a"), te.placeholder((N, K), "float8_e4m3fn", "b")
total = te.compute((m, N), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k))
out = te.compute((m, N), lambda i, j: te.max(total[i, j], 0.0), "out")
func = te.create_prim_func([a, b, out]).with_attr("fp8.expected_rows", M)
print("Before:", *tvm_fp8.explain(func, target))

with tempfile.TemporaryDirectory() as folder:
    # Each trial builds a config, checks its output and times it. Without `work_dir`, the records would go to
    # your own folder, where `compile` and `gemm` find them from then on.
    database = tvm_fp8.tune(func, target, work_dir=folder, trials=TRIALS)

    # It is MetaSchedule's database. Within it, `compile` takes the winner.
    with database:
        (choice,) = tvm_fp8.explain(func, target)
        kernel = tvm_fp8.compile(func, target)
    print("After:", choice)
    assert choice.source == "user"

    # `trials` counts those in the folder. So a run that was stopped resumes, and this one has nothing to do.
    again = tvm_fp8.tune(func, target, work_dir=folder, trials=TRIALS, quiet=True)
    assert len(again) == len(database) == TRIALS

    # Records describe the product, not the function, so `gemm` can use them too.
    os.environ["TVM_FP8_RECORDS"] = folder
    random, device = np.random.default_rng(0), tvm.cuda() if on_gpu else tvm.cpu()
    x, weight = (random.integers(-2, 3, (rows, K)).astype("float8_e4m3fn") for rows in (M - 3, N))
    operands = [tvm.runtime.tensor(array, device) for array in (x, weight)]
    print("gemm:", *tvm_fp8.explain(tvm_fp8.gemm, *operands))

# Tuning changes the speed and nothing else. Sums of small integers are exact, so we can check every element.
result = tvm.runtime.empty((M - 3, N), "float32", device)
kernel(*operands, result)
np.testing.assert_array_equal(result.numpy(), np.maximum(x.astype("float64") @ weight.astype("float64").T, 0))
print("The tuned kernel is exact.")
