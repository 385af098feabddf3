"""With no GPU: each form of GEMM, on random shapes in any bucket, assembles for Hopper."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_fp8
from tests.support.gemm_oracle import E4M3
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.schedule.buckets import BUCKETS

SCALES = [("none", "none"), ("tensor", "row"), ("row", "row"), ("1x128", "128x128"), ("1x128", "1x128")]


@pytest.mark.parametrize("form", ["plain", "batched", "contiguous", "masked", "swiglu"])
@settings(max_examples=3)
@given(
    rows=st.sampled_from(BUCKETS),
    n=st.integers(1, 600),
    k=st.integers(1, 80).map(lambda steps: 16 * steps),
    scales=st.sampled_from(SCALES),
    out=st.sampled_from(["bfloat16", "float32", E4M3]),
)
def test_it_reaches_the_tensor_cores(form, rows, n, k, scales, out):
    common = {"k": k, "scale_a": scales[0], "scale_b": scales[1], "expected_rows": rows}
    if form == "swiglu":
        spec = GemmSpec(n=256 * (n % 3 + 1), out_dtype=E4M3, swiglu=True, **common)
    else:
        spec = GemmSpec(n=n, out_dtype=out, grouping=form, groups=1 if form == "plain" else 4, **common)
    assert "wgmma.mma_async" in tvm_fp8.assembly(gemm_func(spec), "sm_90a")
