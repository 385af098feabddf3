"""Whatever is fused, inlined or restated, a function computes what its loops say."""

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_fp8
from tests.support.gemm_oracle import integers, product
from tests.support.loops import CASES, multiply
from tests.support.spellings import (
    E4M3,
    F32,
    A,
    B,
    C,
    K,
    M,
    N,
    Spelling,
    f32,
    func,
    matmul,
    of_term,
    summed,
    tensor,
)
from tvm_fp8 import tir
from tvm_fp8.ir import Call, Var, find
from tvm_fp8.match.effects import distinct_axes
from tvm_fp8.match.matmul import recognize
from tvm_fp8.match.normalize import normalize

each_case = pytest.mark.parametrize("name", CASES)
each_target = pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
may_be_slow = pytest.mark.filterwarnings("ignore:the matmul")


def run(function, target, *arrays):
    """The last argument after the call. An array that is given twice is one tensor."""
    tensors = {id(x): tvm.runtime.tensor(x, tvm.cpu() if target == "llvm" else tvm.cuda()) for x in arrays}
    tvm_fp8.compile(function, target)[function.attrs["global_symbol"]](*(tensors[id(x)] for x in arrays))
    return tensors[id(arrays[-1])].numpy()


@pytest.mark.filterwarnings("error")
@each_target
@each_case
def test_keeps_its_meaning(name, target):
    CASES[name]().check(target)


@each_case
def test_each_matmul_gets_tensor_cores(name):
    case = CASES[name]()
    choices = tvm_fp8.explain(case.func, "sm_90a")
    assert choices and not any(choice.warning for choice in choices)
    assert case.epilogues in (None, len(recognize(normalize(case.func)).epilogue.elementwise))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", ["sm_90a", "sm_89", "sm_100a", "gfx1201"])
@each_case
def test_assembles(name, target):
    assert "mma" in tvm_fp8.assembly(CASES[name]().func, target)


@pytest.mark.filterwarnings("error")
def test_an_update_in_place_is_one_wgmma_kernel():
    text = tvm_fp8.assembly(CASES["beta_times_c"]().func, "sm_90a")
    assert "wgmma" in text and text.count(".entry") == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["floats_beside_integers", "a_gate_of_two_inputs"])
def test_builds_with_its_first_config(name):
    assert "wgmma" in tvm_fp8.assembly(CASES[name]().func, "sm_90a")


def test_a_matmul_that_nothing_reads_is_dropped():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B):
        unread = T.sblock_alloc_buffer((M, N), F32)
        multiply(a, b, unread)

    assert "mma" not in tvm_fp8.assembly(main, "sm_90a")


def test_which_axes_indices_tell_apart():
    i, j, n = (Var(name, "int32") for name in "ijn")
    table = tirx.decl_buffer((4,), "int32")
    for indices, wanted in [
        ([i * 8 + j], [i, j]),
        ([(3 - i) * 9 + j + table[0]], [i, j]),
        ([i * 7 + j], []),
        ([i * n + j], []),
        ([table[i], j], [j]),
        ([i // 2, j * 2], [j]),
    ]:
        assert [x.name for x in distinct_axes(indices, {i: 4, j: 8})] == [x.name for x in wanted]
    assert len(distinct_axes([i * n + j], {i: 4, j: n})) == 2


@each_target
def test_a_scatter_add_loses_no_term(target):
    rows = 1 << 14

    @T.prim_func(s_tir=True)
    def main(x: T.Buffer((rows, 40), E4M3), to: T.Buffer((rows,), "int32"), y: T.Buffer((3, 40), F32)):
        for i, j in T.grid(rows, 40):
            with T.sblock("y"):
                vi, vj = T.axis.remap("SS", [i, j])
                y[to[vi], vj] += T.Cast(F32, x[vi, vj])

    x, to = integers((rows, 40)), np.arange(rows, dtype="int32") % 3
    wanted = [x[to == row].astype(F32).sum(0) for row in range(3)]
    assert_array_equal(run(main, target, x, to, np.zeros((3, 40), F32)), wanted)
    assert "blockIdx" in tir.scheduled(main, tvm_fp8.target("sm_89")).script()


@each_target
def test_a_result_may_replace_an_operand(target):
    a, b = tensor(40, 256), tensor(256, 256)
    c = matmul(a, b)
    function = func(a, b, te.compute(c.shape, lambda i, j: c[i, j].astype(E4M3)))
    x, w = integers((40, 256)), integers((256, 256))
    wanted = product(x, w).astype(E4M3).astype(F32)
    assert_array_equal(run(function.without_attr("tirx.noalias"), target, x, w, x).astype(F32), wanted)
    assert recognize(function).epilogue.elementwise


@each_target
def test_a_map_is_not_inlined_into_what_may_overwrite_its_input(target):
    a = tensor(300, 300)
    doubled = te.compute(a.shape, lambda i, j: f32(a[i, j]) * 2)
    function = func(a, te.compute(a.shape, lambda i, j: doubled[j, i].astype(E4M3))).without_attr(
        "tirx.noalias"
    )
    x = integers((300, 300))
    assert_array_equal(run(function, target, x, x).astype(F32), 2 * x.astype(F32).T)


@pytest.mark.parametrize("turn", [0, 5])
def test_an_init_runs_only_at_the_first_value_of_its_axis(turn):
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        for i, j, k in T.grid(M, N, 16):
            with T.sblock("sum"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                part = T.axis.reduce(K // 16, turn)
                with T.init():
                    c[vi, vj] = T.float32(0)
                c[vi, vj] += T.Cast(F32, a[vi, part * 16 + vk]) * T.Cast(F32, b[vj, part * 16 + vk])

    taken = np.s_[:, 16 * turn : 16 * turn + 16]
    Spelling(main, lambda a, b, c: a[taken] @ b[taken].T + (c if turn else 0)).check()


@each_target
def test_a_term_that_is_masked_out_may_be_nan(target):
    a, b = integers((M, K)), integers((N, K))
    wanted = product(np.tril(a.astype(F32)), b)
    b[3, 20], b[:, M:], wanted[20:, 3] = np.nan, np.nan, np.nan
    assert_array_equal(run(CASES["a_causal_term"]().func, target, a, b, np.zeros((M, N), F32)), wanted)


@may_be_slow
@each_target
@pytest.mark.parametrize(
    ("dtypes", "values", "depth"),
    [(("int16", "int8"), (24576, -128), 1024), (("uint8", "uint8"), (255, 255), 2**16)],
)
def test_a_float_sum_of_integers_does_not_wrap(dtypes, values, depth, target):
    shapes = (4, depth), (8, depth)
    case = of_term(lambda a, b, i, j, k: f32(a[i, k]) * f32(b[j, k]), None, shapes, dtypes, (4, 8), depth)
    a, b = map(np.full, shapes, values, dtypes)
    assert_array_equal(run(case.func, target, a, b, np.zeros((4, 8), F32)), product(a, b))


def test_nor_does_a_gemm():
    a = np.full((2, 2**16), 255, "uint8")
    assert_array_equal(tvm_fp8.gemm(a, a, out_dtype=F32), product(a, a))


def test_an_integer_sum_truncates_a_float_term_at_each_step():
    @T.prim_func(s_tir=True)
    def main(a: T.Buffer((4, 32), "uint8"), b: T.Buffer((8, 32), "uint8"), c: T.Buffer((4, 8), "int32")):
        for i, j, k in T.grid(4, 8, 32):
            c[i, j] = T.Cast(
                "int32", T.Cast(F32, c[i, j]) + T.Cast(F32, a[i, k]) * T.Cast(F32, b[j, k]) * 0.5
            )

    a, b = integers((4, 32), "uint8"), integers((8, 32), "uint8")
    assert_array_equal(run(main, "llvm", a, b, np.zeros((4, 8), "int32")), (a[:, None] * b // 2).sum(2))


@each_target
@pytest.mark.parametrize(("reduce", "start"), [(te.sum, 0), (te.max, np.finfo(F32).min)])
def test_an_empty_reduction_gives_its_init(reduce, start, target):
    a = tensor(8, te.var("k"))
    k = te.reduce_axis((0, a.shape[1]))
    function = func(a, te.compute((8,), lambda i: reduce(f32(a[i, k]), k)))
    assert_array_equal(run(function, target, integers((8, 0)), np.full(8, 7, F32)), start)


@each_target
@pytest.mark.parametrize("symbolic", [False, True])
def test_an_empty_matmul_is_zero_whatever_its_scales(symbolic, target):
    depth = te.var("k") if symbolic else 0
    a, b, scale = tensor(4, depth), tensor(8, depth), tensor(4, dtype=F32)
    function = func(
        a, b, scale, summed((4, 8), depth, lambda i, j, k: f32(a[i, k]) * scale[i] * f32(b[j, k]))
    )
    arrays = integers((4, 0)), integers((8, 0)), np.full(4, np.inf, F32)
    assert_array_equal(run(function, target, *arrays, np.ones((4, 8), F32)), 0)
    assert_array_equal(tvm_fp8.gemm(*arrays, out_dtype=F32), 0)


@pytest.mark.parametrize(
    ("b", "scale", "meaning"), [((2, 256), (1, 2), "128x128 blocks"), ((2, 2, 16), (2,), "a matrix")]
)
def test_a_scale_that_might_be_meant_for_columns_warns(b, scale, meaning):
    with pytest.warns(RuntimeWarning, match=f"taken as .*{meaning}: for a scale a row"):
        tvm_fp8.explain(tvm_fp8.gemm, integers(b), integers(b), None, np.ones(scale, F32))


def _chain(length, step):
    a, b = tensor(M, 16), tensor(N, 16)
    y = matmul(a, b)
    for _ in range(length):
        y = te.compute(y.shape, lambda i, j: step(y[i, j]))  # noqa: B023
    return func(a, b, y)


def test_a_chain_of_activations_grows_linearly():
    def calls(length):
        mod = tir.scheduled(_chain(length, lambda x: x * tirx.sigmoid(x)), tvm_fp8.target("sm_90a"))
        return len(find(mod["main"].body, Call))

    assert calls(48) < 48 * 5  # with every step inlined, there would be 2**48


@each_target
def test_a_long_chain_is_right(target):
    def meaning(a, b, _):
        y = a @ b.T
        for _ in range(40):
            y = np.abs(y - 3) + np.minimum(y, 1)
        return y

    Spelling(_chain(40, lambda x: tirx.abs(x - 3) + tirx.min(x, 1)), meaning).check(target)
