"""Maxima start from the lowest value, though TVM's `min_value` of some formats is 0."""

import numpy as np
import pytest
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from tvm import te, topi
from tvm.script import tirx as T

from tests.support.narrow_floats import CPU, E4M3_FNUZ, E5M2_FNUZ, E8M0, finite, wide
from tests.support.reduction_cases import on_simulated_and_real_gpu


def pool(x, padding):
    return topi.nn.pool1d(x, [2], [1], [1], [padding] * 2, "max")


def pooled(x, fill):
    return sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=fill), 2, -1).max(-1)


def lowest_values(dtype):
    return np.random.default_rng(0).permutation(finite(dtype)[:24]).reshape(1, 3, 8).astype(dtype)


@on_simulated_and_real_gpu
def test_a_pool_whose_padding_a_gpu_inlines(backend):
    x, values = te.placeholder((1, 3, 8), E4M3_FNUZ), lowest_values(E4M3_FNUZ)
    built = backend.compile(te.create_prim_func([x, pool(x, 1)]))
    (result,) = backend.call(built, [values], [((1, 3, 9), E4M3_FNUZ)])
    np.testing.assert_array_equal(wide(result), pooled(wide(values), -np.inf))


@pytest.mark.parametrize("dtype", [E4M3_FNUZ, E5M2_FNUZ, E8M0])
def test_tvms_own_operators(dtype):
    x, values = te.placeholder((1, 3, 8), dtype), lowest_values(dtype)
    func = te.create_prim_func([x, topi.max(x, 2), topi.argmax(x, 2), pool(x, 1)])
    exact = wide(values)
    expected = exact.max(2), exact.argmax(2), pooled(exact, -np.inf)
    for result, reference in zip(CPU.run(func, values), expected, strict=True):
        np.testing.assert_array_equal(wide(result), reference)


def test_a_zero_that_is_meant_stays():
    @T.prim_func(s_tir=True)
    def at_least_zero(A: T.Buffer((1, 3, 8), E4M3_FNUZ), B: T.Buffer((3,), E4M3_FNUZ)):
        for i, k in T.grid(3, 8):
            with T.sblock("max"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    B[vi] = T.float8_e4m3fnuz(0)
                B[vi] = T.max(B[vi], A[0, vi, vk])

    x, values = te.placeholder((1, 3, 8), E4M3_FNUZ), lowest_values(E4M3_FNUZ)
    assert not wide(CPU.run(at_least_zero, values)[0]).any()

    floor = topi.maximum(topi.max(x, 2), tvm.tirx.const(0, E4M3_FNUZ))
    func = te.create_prim_func([x, floor, pool(topi.nn.pad(x, [0, 0, 1]), 0)])
    floored, padded = map(wide, CPU.run(func, values))
    assert not floored.any()
    np.testing.assert_array_equal(padded, pooled(wide(values), 0))
