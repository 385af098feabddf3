"""A process that has run CPU kernels can fork."""

import os
import subprocess
import sys

SCRIPT = """
import multiprocessing, numpy as np, tvm_fp8

a = np.random.default_rng(0).integers(-2, 3, (256, 64)).astype("float8_e4m3fn")

def is_right():
    return np.array_equal(tvm_fp8.gemm(a, a, out_dtype="float32"), a.astype("d") @ a.astype("d").T)

assert is_right()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(is_right).get(60)
"""


def test_a_forked_worker_does_not_wait_for_its_parents_threads():
    subprocess.run([sys.executable, "-c", SCRIPT], env={**os.environ, "TVM_NUM_THREADS": "2"}, check=True)
