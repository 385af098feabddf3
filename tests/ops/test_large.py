"""Tensors of over 2^31 elements, where a 32-bit index would wrap."""

import numpy as np
import pytest

from tests.support.gemm_oracle import E4M3, assert_equal, integers, product
from tests.support.places import on_each_device
from tvm_fp8 import gemm

pytestmark = on_each_device
PAST = 2**31 + 2**20


def sparse(rows, k):
    """Zeros, which the host need not back with memory, but for the first and the last rows."""
    x, marked = np.zeros((rows, k), "uint8").view(E4M3), np.r_[:70, rows - 70 : rows]
    x[marked] = integers((len(marked), k))
    return x, marked


@pytest.mark.parametrize("operand", ["a", "b"])
def test_a_large_operand(place, operand):
    (large, marked), small = sparse(PAST // 4096, 4096), integers((8, 4096), seed=1)
    if operand == "a":
        got = place.call(gemm, large, small, out_dtype="float32")
    else:
        got = place.call(gemm, small, large, out_dtype="float32").T
    assert_equal(got[marked], product(large[marked], small))
    assert not got[70:-70].any()


def test_a_large_result(place):
    (a, marked), b = sparse(PAST // 4096, 16), integers((4096, 16), seed=1)
    got = place.call(gemm, a, b, out_dtype=E4M3)
    assert_equal(got[marked], product(a[marked], b), E4M3)
    assert not (np.bitwise_or.reduce(got[70:-70].view("uint8"), axis=0) & 0x7F).any()
