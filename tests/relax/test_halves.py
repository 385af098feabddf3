"""A 16-bit layer in Relax is one tensor-core kernel, whichever way its weight lies."""

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_fp8
from tests.support.gemm_oracle import assert_equal, integers, product

M, N, K = 200, 136, 96
each_layer = pytest.mark.parametrize(("dtype", "permuted"), [("bfloat16", True), ("float16", False)])


def layer(dtype, permuted):
    shapes = (M, K), (N, K) if permuted else (K, N)
    x, w = (relax.Var(name, relax.TensorType(shape, dtype)) for name, shape in zip("xw", shapes, strict=True))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, w]):
        with builder.dataflow():
            sums = relax.op.matmul(x, relax.op.permute_dims(w) if permuted else w)
            y = builder.emit_output(relax.op.nn.relu(sums))
        builder.emit_func_output(y)
    return builder.get()


@each_layer
def test_it_is_one_wgmma_kernel(dtype, permuted):
    ptx = tvm_fp8.assembly(layer(dtype, permuted), "sm_90a")
    assert ptx.count(".entry") == 1 and "wgmma.mma_async" in ptx


@each_layer
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_rounds_its_float32_sums_once(dtype, permuted, device):
    x, w, where = integers((M, K), dtype, 0), integers((N, K), dtype, 1), tvm.device(device)
    machine = relax.VirtualMachine(
        tvm_fp8.compile(layer(dtype, permuted), "llvm" if device == "cpu" else None), where
    )
    got = machine["main"](
        *(tvm.runtime.tensor(np.ascontiguousarray(y), where) for y in (x, w if permuted else w.T))
    )
    assert_equal(got.numpy(), product(x, w).clip(min=0), dtype)
