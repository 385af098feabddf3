"""The checks on ptxas's report can fail, and fail again when a source is compiled a second time."""

import pytest
from tvm import te

import tvm_fp8
from tvm_fp8.codegen.cuda import nvrtc

# A thread has 32 registers here, and holds 64 values across a barrier.
SPILLS = """
extern "C" __global__ void __launch_bounds__(1024, 2) spills(volatile float* x) {
  float held[64];
  #pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = x[i * 1024 + threadIdx.x];
  __syncthreads();
  #pragma unroll
  for (int i = 0; i < 64; ++i) x[i * 1024 + threadIdx.x] = held[63 - i];
}
"""
# With no launch bounds, ptxas cannot tell how many registers there are to begin with.
IGNORED = 'extern "C" __global__ void ignored() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }'

# NVRTC has a cache only where there is a driver.
with_and_without_a_driver = pytest.mark.parametrize("_", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])


@with_and_without_a_driver
def test_each_compilation_of_a_source_has_its_report(_):
    for _ in range(2):
        assert nvrtc.compile_source.__wrapped__(SPILLS, "sm_90a").spilled_bytes > 0
        assert "setmaxnreg" in nvrtc.compile_source.__wrapped__(IGNORED, "sm_90a").lost_performance[0]


def test_a_build_that_lost_performance_is_refused(monkeypatch):
    compile_source = nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda source, arch: compile_source(source + IGNORED, arch))
    x = te.placeholder((32,), "float32")
    with pytest.raises(tvm_fp8.Error, match="C75"):
        tvm_fp8.compile(te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] + 1)]), "sm_90a")
