"""Plain functions on which TVM's own passes or code generators fail."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import tvm_fp8
from tests.support import differential


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cuda_takes_the_bits_of_a_value_that_becomes_a_literal(device):
    x, k = te.placeholder((8, 96), "float32"), te.reduce_axis((0, 128))

    def bits(i):
        return tirx.reinterpret("int32", tirx.if_then_else(k < 96, x[i, k], 1.0))

    func = te.create_prim_func([x, te.compute((8,), lambda i: te.max(bits(i), axis=k))])
    assert ".entry" in tvm_fp8.assembly(func, "sm_90a")
    values = np.linspace(0, 2, 8 * 96, dtype="float32").reshape(8, 96)
    arrays = [tvm.runtime.tensor(y, tvm.device(device)) for y in (values, np.full(8, -1, "int32"))]
    tvm_fp8.compile(func, "llvm" if device == "cpu" else None)(*arrays)
    np.testing.assert_array_equal(arrays[1].numpy().view("float32"), values.max(1).clip(min=1))


def test_a_matmul_into_a_flat_temporary_of_symbolic_size():
    differential.run(1181)


def test_nests_of_symbolic_size_that_make_tvm_divide_by_zero_are_scheduled_apart():
    differential.run(3293)
