"""The host crashes if it touches a GPU's memory. So such loads and stores get threads, or are refused."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_fp8
from tests.support import differential
from tvm_fp8 import tir
from tvm_fp8.ir.blocks import host_accesses
from tvm_fp8.schedule.as_written import in_blocks

ROWS, ONE = T.Buffer((64, 4), "int32"), T.Buffer((1,), "int32")
X = np.arange(256, dtype="int32").reshape(64, 4)


@T.prim_func(s_tir=True)
def bare_loops(x: ROWS, n: ONE):
    for i, j in T.grid(64, 4):
        x[i, j] = x[i, j] * n[0]


@T.prim_func(s_tir=True)
def bare_sum_into_a_temporary(x: ROWS, n: ONE):
    sums = T.sblock_alloc_buffer((64,), "int32")
    for i in range(64):
        sums[i] = n[0]
        for j in range(4):
            sums[i] = sums[i] + x[i, j]
    for at in T.grid(64, 4):
        with T.sblock("spread"):
            i, j = T.axis.remap("SS", at)
            x[i, j] = sums[i]


@T.prim_func(s_tir=True)
def last_turn_wins(x: ROWS, n: ONE):
    for i in range(64):
        n[0] = x[i, 1]
    x[0, 0] = n[0]


@T.prim_func(s_tir=True)
def branch_around_a_block(x: ROWS, n: ONE):
    if n[0] > 0:
        for at in T.grid(64, 4):
            with T.sblock("fill"):
                i, j = T.axis.remap("SS", at)
                x[i, j] = i


MOVED = [
    (bare_loops, X * 3),
    (bare_sum_into_a_temporary, X.sum(1, keepdims=True) + 3 + 0 * X),
    (last_turn_wins, np.where(X, X, X[-1, 1])),
    (branch_around_a_block, X // 4),
]


@pytest.mark.parametrize(("func", "_"), MOVED)
def test_they_move_into_kernels(func, _):
    assert host_accesses(func)
    (scheduled,) = tir.scheduled(func, tvm_fp8.target("sm_90a")).functions.values()
    assert not host_accesses(scheduled) and "st.global" in tvm_fp8.assembly(scheduled, "sm_90a")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("func", "expected"), MOVED)
def test_they_keep_their_meaning(func, expected, device):
    x, n = (tvm.runtime.tensor(y, tvm.device(device)) for y in (X, np.int32([3])))
    tvm_fp8.compile(*((in_blocks(func), "llvm") if device == "cpu" else (func,)))(x, n)
    np.testing.assert_array_equal(x.numpy(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [89, 251, 2224])
def test_a_bare_matmul_of_depth_one(seed):
    differential.run(seed, "cuda")


@T.prim_func(s_tir=True)
def scan(x: ROWS, n: ONE):
    for i in range(63):
        x[i + 1, 0] = x[i + 1, 0] + x[i, 0]


@T.prim_func(s_tir=True)
def branch_around_threads(x: ROWS, n: ONE):
    if n[0] > 0:
        for i in T.thread_binding(64, thread="threadIdx.x"):
            x[i, 0] = 1


@T.prim_func(s_tir=True)
def repeated_launches(x: ROWS, n: ONE):
    for _ in range(n[0]):
        for i in T.thread_binding(64, thread="threadIdx.x"):
            x[i, 0] += 1


@T.prim_func(s_tir=True)
def named_value(x: ROWS, n: ONE):
    value: T.let = n[0]
    for at in T.grid(64, 4):
        with T.sblock("fill"):
            i, j = T.axis.remap("SS", at)
            x[i, j] = value


@pytest.mark.parametrize("func", [scan, branch_around_threads, repeated_launches, named_value])
@pytest.mark.parametrize("target", ["sm_90a", "gfx1201"])
def test_the_others_are_refused(func, target):
    with pytest.raises(tvm_fp8.Error, match=r"[xn] is read outside any GPU thread.*T\.sblock"):
        tvm_fp8.assembly(func, target)


def first_rows(guarded):
    @T.prim_func(s_tir=True)
    def main(x: ROWS, n: ONE):
        for at in T.grid(64 if guarded else n[0], 4):
            with T.sblock("double"):
                i, j = T.axis.remap("SS", at)
                if i < n[0]:
                    x[i, j] = x[i, j] * 2

    return main


def test_an_extent_that_is_read_from_a_tensor_is_named_with_its_cure():
    with pytest.raises(tvm_fp8.Error, match=r"extent of loop \w+ is read from n, .* under `if \w+ < n\[0\]`"):
        tvm_fp8.assembly(first_rows(guarded=False), "sm_90a")
    assert "%tid.x" in tvm_fp8.assembly(first_rows(guarded=True), "sm_90a")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_that_cure_is_right(device):
    x, n = (tvm.runtime.tensor(y, tvm.device(device)) for y in (X, np.int32([3])))
    tvm_fp8.compile(first_rows(guarded=True), "llvm" if device == "cpu" else None)(x, n)
    np.testing.assert_array_equal(x.numpy(), np.concatenate([2 * X[:3], X[3:]]))
