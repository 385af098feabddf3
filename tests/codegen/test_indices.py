"""Any index of sums, multiples, quotients and remainders reads the element that NumPy reads."""

import operator

import numpy as np
import tvm
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tvm import te

import tvm_fp8

SIZE = 64
STEPS = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "from": lambda x, c: c - x,
}


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from([*STEPS, "+ j"]), st.sampled_from([1, 2, 3, 4, 8])), max_size=5))
@example([("from", 2), ("%", 4)])
@example([("from", 4), ("//", 3)])
@example([("+", 1), ("%", 8), ("+", 1), ("%", 8)])
@example([("*", 4), ("+ j", 1), ("%", 4), ("from", 8), ("+ j", 1)])
def test_an_index(steps):
    def index(i, j):
        for step, c in steps:
            i = i + j if step == "+ j" else STEPS[step](i, c)
        return i % SIZE

    x = te.placeholder((SIZE,), "int32")
    func = te.create_prim_func([x, te.compute((8, 4), lambda i, j: x[index(i, j)])])
    out = tvm.runtime.tensor(np.full((8, 4), -1, "int32"))
    tvm_fp8.compile(func, "llvm")(tvm.runtime.tensor(np.arange(SIZE, dtype="int32")), out)
    np.testing.assert_array_equal(out.numpy(), index(*np.indices((8, 4))))
