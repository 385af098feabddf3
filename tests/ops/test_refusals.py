"""Bad arguments get an Error that names the cause, before anything is compiled or written."""

import numpy as np
import pytest
import tvm

from tests.support.gemm_oracle import E4M3, integers, poison, product
from tests.support.places import Place
from tvm_fp8 import Error, explain, export, gemm, grouped_gemm, quantize, swiglu_gemm, target, warm

A, B = integers((5, 32)), integers((8, 32))
EXPERTS, OFFSETS = np.stack([B, B]), np.int32([0, 2, 5])
ONES = np.ones(8, "float32")

REFUSED = {
    r"cannot multiply float32 by float8_e4m3fn: `quantize`": lambda: gemm(A.astype("float32"), B),
    r"float32: `quantize` `a` and `b` first, and pass the scales too$": lambda: gemm(ONES[None], ONES[None]),
    r"the order is `a, b, scale_a, scale_b`": lambda: gemm(A, ONES[:5, None], B, ONES[:, None]),
    r"reshape `a` to": lambda: gemm(A[None], B),
    r"int8 by float8_e4m3fn: .* one of int8, uint8$": lambda: gemm(A.view("int8"), B),
    r"cannot multiply float8_e4m3fnuz by": lambda: gemm(A.view("float8_e4m3fnuz"), B),
    r"cannot multiply object by .* `a` must be one of": lambda: gemm(A.astype(object), B),
    r"\(5, 32\) and \(8, 16\), but must be \(M, K\) and \(N, K\)$": lambda: gemm(A, B[:, :16]),
    r"pass its transpose": lambda: gemm(A, B.T),
    r"shapes \(32,\) and": lambda: gemm(A[0], B),
    r"must be \(B, M, K\) and \(B, N, K\)": lambda: gemm(A[None], EXPERTS),
    r"`a` is a list": lambda: gemm([[1.0]], B),
    r"`a` must be a NumPy": lambda: gemm(None, B),
    r"`b` is None": lambda: gemm(A, None),
    r"`scale_b` is a str": lambda: gemm(A, B, 1, "1"),
    r"`scale_b` is float64: convert it to float32": lambda: gemm(A, B, None, np.ones(8)),
    r"`scale_b` is >f4": lambda: gemm(A, B, None, ONES.astype(">f4")),
    r"`scale_a` has shape \(8,\).*\(5, 1\) for rows": lambda: gemm(A, B, ONES),
    r"`scale_b` has shape \(1, 8\)": lambda: gemm(A, B, None, ONES[None]),
    r"`bias` has shape \(5,\), but must have shape \(8,\)": lambda: gemm(A, B, bias=ONES[:5]),
    r"`bias` is int32": lambda: gemm(A, B, bias=ONES.astype("int32")),
    r"must be 'precise' or 'fast'": lambda: gemm(A, B, accumulate="exact"),
    r"should be plain strings": lambda: gemm(A, B, accumulate=["fast"]),
    r"the result cannot be int32": lambda: gemm(A, B, out_dtype="int32"),
    r"the result cannot be bf16": lambda: gemm(A, B, out_dtype="bf16"),
    r"the result cannot be float64": lambda: gemm(A, B, out=np.empty((5, 8))),
    r"`out` is float32: convert it to bfloat16": lambda: gemm(A, B, out_dtype="bfloat16", out=poison((5, 8))),
    r"`out` has shape \(8, 5\)": lambda: gemm(A, B, out=poison((8, 5))),
    r"`out` is read-only": lambda: gemm(A, B, out=np.frombuffer(bytes(160), "float32").reshape(5, 8)),
    r"`out` is .* broadcast": lambda: gemm(A, B, out=np.ndarray((5, 8), "f", bytearray(32), 0, (0, 4))),
    r"pass either `offsets`": lambda: grouped_gemm(A, EXPERTS),
    r"either `offsets`, .* or `counts`": lambda: grouped_gemm(A, EXPERTS, offsets=OFFSETS, counts=OFFSETS),
    r"must be \(G, M, K\) and \(G, N, K\)": lambda: grouped_gemm(A, EXPERTS, counts=OFFSETS[1:]),
    r"`offsets` is int64": lambda: grouped_gemm(A, EXPERTS, offsets=OFFSETS.astype("int64")),
    r"must have shape \(3,\)": lambda: grouped_gemm(A, EXPERTS, offsets=OFFSETS[1:]),
    r"must not fall": lambda: grouped_gemm(A, EXPERTS, offsets=OFFSETS[::-1]),
    r"between 0 and M = 8": lambda: grouped_gemm(EXPERTS, EXPERTS, counts=np.int32([1, 9])),
    r"`expected_rows` is -1": lambda: grouped_gemm(A, EXPERTS, offsets=OFFSETS, expected_rows=-1),
    r"`b` has 8 rows: pad": lambda: swiglu_gemm(A, B),
    r"`out_dtype` is bfloat16": lambda: swiglu_gemm(A, B, out_dtype="bfloat16"),
    r"the function to warm": lambda: warm(A, B),
    r"a target cannot be a ndarray": lambda: explain(A, B),
    r"Target is for metal, which is not supported": lambda: target(tvm.target.Target("metal")),
    r"`path` is a NoneType": lambda: export(tvm.IRModule(), None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_the_message_names_the_cause(message):
    with pytest.raises(Error, match=message):
        REFUSED[message]()


def test_overlap_is_checked_on_every_call_and_to_the_byte():
    memory = np.zeros(3 * 256, E4M3)
    a, b = memory[256:512].reshape(16, 16), integers((16, 16))
    a[...] = integers((16, 16), seed=1)
    for start in (0, 1, 16, 256, 496, 511, 512):
        out = memory[start : start + 256].reshape(16, 16)
        if start in (0, 512):
            np.testing.assert_array_equal(gemm(a, b, out=out), product(a, b).astype(E4M3))
        else:
            with pytest.raises(Error, match="`out` overlaps `a`"):
                gemm(a, b, out=out)


def test_torch_tensors_with_no_memory():
    a, b = map(Place("torch", "cpu").put, (A, B))
    with pytest.raises(Error, match="`a` is on meta"):
        gemm(a.to("meta"), b)
    with pytest.raises(Error, match="dense"):
        gemm(a.float().to_sparse(), b)


def test_a_torch_view_whose_memory_holds_the_opposite_values():
    torch = pytest.importorskip("torch")
    z = torch.ones(4, 8, dtype=torch.complex64)
    plain = z.real
    for _ in range(3):  # so that calls of this form take the quick way
        quantize(plain)
    with pytest.raises(Error, match="resolve_neg"):
        quantize(torch._neg_view(plain))
    with pytest.raises(Error, match="resolve_neg"):
        quantize(z.conj().imag)


@pytest.mark.gpu
def test_arguments_on_two_devices():
    with pytest.raises(Error, match="`a` is on cuda:0 and `b` is on cpu"):
        gemm(Place("tvm", "cuda").put(A), B)
