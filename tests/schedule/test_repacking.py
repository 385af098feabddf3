"""Operands that TMA cannot read are repacked by a tiled copy, inside the compiled function."""

import pytest
import tvm
from tvm import te

import tvm_fp8
from tests.support.gemm_oracle import E4M3, assert_equal, integers, product
from tests.support.tile_cases import run

SHAPES = {"whole": (256, 384, 512), "ragged": (203, 77, 331), "symbolic": (None, 264, 203)}


def matmul(shape, transposed):
    m, n, k = (te.var("m", "int64") if x is None else x for x in shape)
    a, b = (te.placeholder((k, rows) if transposed else (rows, k), E4M3) for rows in (m, n))
    r = te.reduce_axis((0, k))

    def at(x, row):
        return (x[r, row] if transposed else x[row, r]).astype("float32")

    return te.create_prim_func([a, b, te.compute((m, n), lambda i, j: te.sum(at(a, i) * at(b, j), r))])


@pytest.mark.parametrize("target", ["sm_90a", "sm_89"])
def test_both_sides_of_a_transposing_copy_move_16_bytes_a_thread(target):
    *copies, gemm = sorted(
        tvm_fp8.assembly(matmul(SHAPES["whole"], True), target).split(".entry")[1:], key=lambda x: "mma" in x
    )
    assert len(copies) == 2 and "mma" in gemm
    assert all(("ld.global.nc.v4" in x or "ld.global.v4" in x) and "st.global.v4" in x for x in copies)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_exact(name, transposed):
    kernel, (rows, n, k) = tvm_fp8.compile(matmul(SHAPES[name], transposed)), SHAPES[name]
    for m in [rows] if rows else (0, 1, 144, 300):
        a, b = integers((m, k), E4M3, 0), integers((n, k), E4M3, 1)
        got = run(kernel, [x.T if transposed else x for x in (a, b)], (m, n), "float32", tvm.cuda())
        assert_equal(got, product(a, b))
