"""Operands that are transposed, or slices of wider matrices: which are copied, and that all are right."""

import numpy as np
import pytest

import tvm_fp8
from tests.support.gemm_oracle import E4M3, assert_equal, integers, poison, product
from tests.support.places import with_views
from tvm_fp8.kernels.copies import copy_func
from tvm_fp8.ops.gemm import _gemm
from tvm_fp8.runtime.arrays import Array, Device

VIEWS = {  # from (rows, K) to the shape that is stored, and from that to the operand
    "compact": (lambda r, k: (r, k), lambda x, r, k: x),
    "sliced": (lambda r, k: (r, k + 48), lambda x, r, k: x[:, 16 : 16 + k]),
    "transposed": (lambda r, k: (k, r), lambda x, r, k: x.T),
    "transposed slice": (lambda r, k: (k, r + 24), lambda x, r, k: x[:, :r].T),
}


def described(slot, dtype, view, rows, k=128):
    stored, take = VIEWS[view]
    x = take(np.empty(stored(rows, k), "uint8"), rows, k)
    return Array("ab"[slot], dtype, x.shape, x.strides, Device("cuda"), slot=slot)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize(
    ("dtype", "a", "b", "m", "copies"),
    [
        ("bfloat16", "transposed", "transposed slice", 256, 0),
        ("bfloat16", "transposed", "compact", 250, 1),  # its stored rows are not a multiple of 16 bytes
        (E4M3, "sliced", "sliced", 250, 0),
        (E4M3, "transposed", "transposed", 256, 2),
    ],
)
def test_only_what_tma_cannot_read_is_copied(target, dtype, a, b, m, copies):
    arrays = [described(0, dtype, a, m), described(1, dtype, b, 136), *[None] * 5]
    plan, _ = _gemm.plan(arrays, (None, "precise", None), tvm_fp8.target(target))
    *before, kernel = plan.kernels
    assert [x.define for x in before] == [copy_func] * copies
    assert tvm_fp8.assembly(kernel.func(), target).count(".entry") == 1


@with_views
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", ["bfloat16", E4M3])
@pytest.mark.parametrize(
    "views", [("sliced", "transposed"), ("transposed", "sliced"), ("transposed slice", "transposed slice")]
)
def test_each_order_is_exact(place, dtype, views):
    for m in (8, 203, 1000):
        pairs = []
        for seed, (view, rows) in enumerate(zip(views, (m, 264), strict=True)):
            stored, take = VIEWS[view]
            x = integers(stored(rows, 208), dtype, seed)
            pairs.append((take(x, rows, 208), take(place.put(x), rows, 208)))
        (a, given_a), (b, given_b) = pairs
        got = tvm_fp8.gemm(given_a, given_b, out=place.put(poison((m, 264))))
        assert_equal(place.get(got), product(a, b))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "must be None or one of relu, gelu"),
        ({"residual": np.zeros((4, 4), "float32")}, r"`residual` has shape \(4, 4\).*\(4, 8\)"),
        ({"residual": np.zeros((4, 8), "int8")}, "`residual` is int8: convert it"),
        ({"activation": "relu", "out_dtype": "int32"}, "choose a float `out_dtype`"),
    ],
)
def test_a_wrong_epilogue_is_refused(options, message):
    with pytest.raises(tvm_fp8.Error, match=message):
        tvm_fp8.gemm(np.ones((4, 16), "int8"), np.ones((8, 16), "int8"), **options)
