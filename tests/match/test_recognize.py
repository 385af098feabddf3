"""What `recognize` says of a matmul, and what it does not take for one."""

import pytest
from tvm import s_tir, te
from tvm.script import tirx as T

from tests.support.spellings import (
    BF16,
    E4M3,
    E5M2,
    F32,
    SPELLINGS,
    A,
    B,
    C,
    K,
    M,
    N,
    f32,
    func,
    matmul,
    of_term,
    tensor,
)
from tvm_fp8 import Error, explain
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.match.matmul import ACCUMULATE, recognize


def test_describes_a_plain_matmul():
    found = recognize(
        of_term(
            lambda a, b, i, j, k: f32(b[k, j]) * f32(a[i, k]), shapes=((M, K), (K, N)), dtypes=(E4M3, E5M2)
        ).func
    )
    assert (found.rows, found.columns, found.depth, found.batch, found.epilogue.elementwise) == (
        M,
        N,
        K,
        (),
        (),
    )
    assert (found.a.dtype, found.a.in_place, found.a.read_index) == (E4M3, True, 1)
    assert (found.b.dtype, found.b.in_place, found.b.read_index) == (E5M2, False, 0)
    assert (found.accumulate, found.out_dtype, found.scale_block) == ("precise", F32, None)


@pytest.mark.parametrize("grouping", ["plain", "batched", "contiguous", "masked"])
@pytest.mark.parametrize(("scale", "block"), [("row", None), ("1x128", 128)])
def test_describes_the_gemms(grouping, scale, block):
    groups = 1 if grouping == "plain" else 4
    found = recognize(
        gemm_func(GemmSpec(N, K, scale_a=scale, expected_rows=64, grouping=grouping, groups=groups))
    )
    assert (found.scale_block, found.rows, found.batches, found.out_dtype) == (block, 64, groups, BF16)
    assert found.grouped == (grouping in ("contiguous", "masked"))
    assert found.a.in_place and found.b.in_place


@pytest.mark.parametrize(
    ("shape", "view", "in_place"),
    [
        ((M, K + 16), lambda a, i, k: a[i, k + 16], True),
        ((2, M, K), lambda a, i, k: a[1, i, k], True),
        ((M, K + 8), lambda a, i, k: a[i, k + 8], False),  # misaligned
        ((M, K + 16), lambda a, i, k: a[i, k], False),  # padding would read on
        ((M + 1, K), lambda a, i, k: a[i, k], False),
        ((M, K), lambda a, i, k: a[0, k], False),
        ((2 * M, K), lambda a, i, k: a[2 * i, k], False),
    ],
)
def test_knows_which_views_can_be_fetched_in_place(shape, view, in_place):
    a, b = tensor(*shape), tensor(N, K)
    product = matmul(te.compute((M, K), lambda i, k: view(a, i, k)), b)
    assert recognize(func(a, b, product)).a.in_place == in_place


def test_goes_by_structure_and_not_by_name():
    a, b = tensor(M, K), tensor(N, K)
    copy = te.compute((M, K), lambda i, k: a[i, k], "matmul")
    found = recognize(func(a, b, matmul(copy, b, "softmax")))
    assert found.product.block.name_hint == "softmax"


def test_the_epilogue_ends_where_a_value_is_needed_elsewhere():
    a, b = tensor(M, K), tensor(N, K)
    c = matmul(a, b)
    first = te.compute((M, N), lambda i, j: c[i, j] + 1, "first")
    second = te.compute((M, N), lambda i, j: first[i, j] * 2, "second")

    def epilogue(*outputs):
        return [stage.block.name_hint for stage in recognize(func(a, b, *outputs)).epilogue.elementwise]

    assert epilogue(second) == ["first", "second"]
    assert epilogue(first, second) == ["first"]
    assert epilogue(c, second) == []


@pytest.mark.parametrize(
    ("shape", "consumer"),
    [
        ((M, M), lambda c, i, j: c[i, j] + c[j, i]),
        ((M, M), lambda c, i, j: c[i, 0]),
        ((M, 8), lambda c, i, j: c[i, j]),
        ((M, M), lambda c, i, j: c[i, M - 1 - j]),
    ],
)
def test_a_consumer_that_is_not_elementwise_is_no_epilogue(shape, consumer):
    a, b = tensor(M, K), tensor(M, K)
    c = matmul(a, b)
    assert recognize(func(a, b, te.compute(shape, lambda i, j: consumer(c, i, j)))).epilogue.elementwise == ()


def test_finds_the_next_matmul_once_one_is_scheduled():
    a, b, w = tensor(M, K), tensor(N, K), tensor(8, K)
    sch = s_tir.Schedule(func(a, b, w, matmul(a, b, "one"), matmul(a, w, "two")))
    for name, columns in (("one", N), ("two", 8)):
        assert recognize(sch.mod["main"]).columns == columns
        sch.parallel(sch.get_loops(name)[0])
    assert recognize(sch.mod["main"]) is None


@T.prim_func(s_tir=True)
def _skips_rows(a: A, b: B, c: C):
    for i in range(2, M):
        for j, k in T.grid(N, K):
            with T.sblock("matmul"):
                vi = T.axis.spatial(M, i)
                vj, vk = T.axis.remap("SR", [j, k])
                with T.init():
                    c[vi, vj] = T.float32(0)
                c[vi, vj] += T.Cast(F32, a[vi, vk]) * T.Cast(F32, b[vj, vk])


@T.prim_func(s_tir=True)
def _adds_to_its_neighbour(a: A, b: B, c: C):
    for i, j, k in T.grid(M, N, K):
        with T.sblock("matmul"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                c[vi, vj] = T.float32(0)
            c[vi, vj] = c[vi, 0] + T.Cast(F32, a[vi, vk]) * T.Cast(F32, b[vj, vk])


@pytest.mark.parametrize(
    "make",
    [
        lambda: _skips_rows,
        lambda: _adds_to_its_neighbour,
        lambda: of_term(lambda a, b, i, j, k: f32(a[i, k]) + f32(b[j, k])).func,
        lambda: of_term(lambda a, b, i, j, k: f32(a[i, k]) * f32(b[i, k])).func,
        *(
            lambda name=name: SPELLINGS[name]().func
            for name in (
                "part_of_each_operand",
                "one_operand_twice",
                "a_corner_of_the_output",
                "added_to_what_is_there",
            )
        ),
    ],
)
def test_takes_nothing_that_its_schedules_would_get_wrong(make):
    assert recognize(make()) is None


@pytest.mark.parametrize("name", ["fp8.acumulate", "accumulate"])
def test_a_misspelt_attribute_is_reported(name):
    with pytest.warns(RuntimeWarning, match=f"{name} has no effect: did you mean fp8.accumulate"):
        explain(gemm_func(GemmSpec(N, K)).with_attr(name, "fast"), "sm_90a")


def test_refuses_an_unknown_way_to_accumulate():
    with pytest.raises(Error, match='use "precise" or "fast"'):
        recognize(gemm_func(GemmSpec(N, K)).with_attr(ACCUMULATE, "sloppy"))


def test_refuses_several_numbers_of_rows():
    with pytest.raises(Error, match="one number"):
        recognize(gemm_func(GemmSpec(N, K)).with_attr("fp8.expected_rows", [16, 64]))
