"""The GPU's way to divide by a shared scale, run on the CPU against IEEE division."""

import numpy as np
import tvm
from tvm import te

import tvm_fp8
from tvm_fp8.codegen.division import SHARED_DIVISOR

ROWS, COLUMNS = 4096, 512


def test_quotients_are_ieees():
    x, scale = te.placeholder((ROWS, COLUMNS)), te.placeholder((ROWS,))
    func = te.create_prim_func([x, scale, te.compute(x.shape, lambda i, j: x[i, j] / scale[i])])
    built = tvm_fp8.compile(func.with_attr(SHARED_DIVISOR, True), "llvm")
    assert "fma" in built.mod.inspect_source("ll")

    random = np.random.default_rng(0)
    scales = (2 ** random.uniform(-126, 110, ROWS)).astype("float32")
    scales[::2] = (scales[::2].view("uint32") | 0x7FFFFF).view("float32")  # the hardest reciprocals
    sizes = 2 ** random.uniform(-20, 16, (ROWS, COLUMNS)) * scales[:, None]
    values = (sizes * random.choice([-1, 1], sizes.shape)).astype("float32")
    values[:, :5] = 0.0, -0.0, np.inf, -np.inf, np.nan
    tensors = [tvm.runtime.tensor(z) for z in (values, scales, np.zeros_like(values))]
    built["main"](*tensors)
    actual, wanted = tensors[-1].numpy(), values / scales[:, None]
    np.testing.assert_array_equal(actual, wanted)
    assert np.signbit(actual[:, 1]).all() and not np.signbit(actual[:, 0]).any()
