"""The GPU's way to divide by a shared scale, run on the CPU against IEEE division."""

import numpy as np
import pytest
import tvm
from tvm import te

import tvm_fp8
from tests.support.narrow_floats import CPU, E4M3, E5M2, NATIVE, assert_same, backends, finite, narrowed
from tvm_fp8 import tir
from tvm_fp8.codegen.build import build
from tvm_fp8.codegen.division import NARROWED_QUOTIENTS, SHARED_DIVISOR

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


@backends(CPU, NATIVE)
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_narrowed_quotients_keep_their_bits_whatever_the_divisor(backend, dtype):
    random = np.random.default_rng(0)
    specials = [0.0, np.inf, np.nan, 2.0**-149, 2.0**-127, 2.0**-64, 2.0**64, 2.0**127, 3.4e38, 1.0]
    specials = np.array([*specials, *np.negative(specials)], "float32")
    scales = (2 ** random.uniform(-149, 128, 1024) * random.choice([-1, 1], 1024)).astype("float32")
    scales[: len(specials)] = specials
    levels = finite(dtype)
    ties = random.choice((levels[1:] + levels[:-1]) / 2, (1024, COLUMNS))
    with np.errstate(all="ignore"):
        values = (ties * scales[:, None]).astype("float32")
        values[:, : len(specials)] = specials
        values[:, -64:] = scales[-64:]
        expected = narrowed(values / scales[:, None], dtype)

    x, scale = te.placeholder(values.shape), te.placeholder(scales.shape)
    q = te.compute(x.shape, lambda i, j: (x[i, j] / scale[i]).astype(dtype))
    func = te.create_prim_func([x, scale, q]).with_attr(NARROWED_QUOTIENTS, True)
    assert "fma" in build(tir.scheduled(func, backend.target), backend.target).source
    assert_same(*backend.run(func, values, scales), expected)
