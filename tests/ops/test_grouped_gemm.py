"""`grouped_gemm`: each group's rows are its own product, and all other rows are left alone."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.gemm_oracle import assert_equal, integers, poison, problem, product
from tests.support.places import Place, on_each_device, with_views
from tvm_fp8 import grouped_gemm

each_scaling = pytest.mark.parametrize("kinds", [("row", "row"), ("1x128", "128x128")], ids="-".join)


def masked(counts, m, n, k, kinds):
    arguments, wide = problem((len(counts), m, k), (len(counts), n, k), kinds)
    inside = np.arange(m)[:, None] < np.reshape(counts, (-1, 1, 1))
    return arguments, np.where(inside, product(*wide), np.nan)


def contiguous(offsets, m, n, k, kinds):
    arguments, (a, b) = problem((m, k), (len(offsets) - 1, n, k), kinds)
    expected = np.full((m, n), np.nan)
    for group, (first, end) in enumerate(itertools.pairwise(offsets)):
        expected[first:end] = product(a[first:end], b[group])
    return arguments, expected


@pytest.mark.memcheck
@on_each_device
@each_scaling
def test_few_rows_in_a_masked_group(place, kinds):
    counts = np.int32([0, 1, 8, 32])
    arguments, expected = masked(counts, 64, 256, 256, kinds)
    out = poison(expected.shape, "bfloat16")
    assert_equal(place.call(grouped_gemm, *arguments, counts=counts, out=out), expected, "bfloat16")


@pytest.mark.memcheck
@on_each_device
@each_scaling
@settings(max_examples=10)
@given(offsets=st.lists(st.integers(0, 301) | st.sampled_from([0, 128, 301]), min_size=4, max_size=4))
def test_contiguous_groups_start_and_end_anywhere(place, kinds, offsets):
    offsets = np.int32(sorted(offsets))
    arguments, expected = contiguous(offsets, 301, 256, 256, kinds)
    out = poison(expected.shape, "bfloat16")
    assert_equal(place.call(grouped_gemm, *arguments, offsets=offsets, out=out), expected, "bfloat16")


@on_each_device
def test_a_bias_and_a_scale_for_each_group_with_ragged_n_and_k(place):
    counts, scale, bias = np.int32([5, 0, 13]), np.float32([2, 4, 0.5]), integers((3, 21), "float32")
    (a, b, *_), expected = masked(counts, 13, 21, 50, ("none", "none"))
    got = place.call(grouped_gemm, a, b, 2.0, scale, counts=counts, bias=bias, out=poison(expected.shape))
    assert_equal(got, expected * 2 * scale[:, None, None] + bias[:, None])


@on_each_device
def test_no_rows_and_no_groups(place):
    (a, b, *_), _ = problem((4, 16), (2, 8, 16))
    assert place.call(grouped_gemm, a[:0], b, offsets=np.int32([0, 0, 0])).shape == (0, 8)
    assert np.isnan(place.call(grouped_gemm, a, b[:0], offsets=np.int32([0]), out=poison((4, 8)))).all()


@with_views
def test_a_strided_out_keeps_its_other_rows(place):
    counts = np.int32([0, 1, 8, 32])
    arguments, expected = masked(counts, 64, 256, 256, ("row", "row"))
    out = place.put(poison((4, 64, 300), "bfloat16"))
    grouped_gemm(*map(place.put, arguments), counts=place.put(counts), out=out[:, :, 3:259])
    assert_equal(
        place.get(out), np.pad(expected, [(0, 0), (0, 0), (3, 41)], constant_values=np.nan), "bfloat16"
    )


@pytest.mark.gpu
@pytest.mark.memcheck
def test_the_gpu_clamps_rows_that_the_host_cannot_check():
    gpu, kinds = Place("tvm", "cuda"), ("1x128", "128x128")
    arguments, expected = masked([0, 64, 8, 64], 64, 256, 256, kinds)
    out = poison(expected.shape, "bfloat16")
    got = gpu.call(grouped_gemm, *arguments, counts=np.int32([-5, 65, 8, 2**31 - 1]), out=out)
    assert_equal(got, expected, "bfloat16")
    arguments, expected = contiguous([0, 7, 301, 301], 301, 256, 256, kinds)
    out = poison(expected.shape, "bfloat16")
    got = gpu.call(grouped_gemm, *arguments, offsets=np.int32([-9, 7, 400, 2**31 - 1]), out=out)
    assert_equal(got, expected, "bfloat16")


@pytest.mark.gpu
def test_a_torch_graph_reads_the_counts_as_it_replays():
    torch, gpu = pytest.importorskip("torch"), Place("torch", "cuda")
    arguments, expected = masked([64, 0, 3, 17], 64, 256, 256, ("row", "row"))
    arguments = [*map(gpu.put, arguments)]
    counts, out = gpu.put(np.int32([0, 0, 0, 0])), gpu.put(poison(expected.shape, "bfloat16"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        grouped_gemm(*arguments, counts=counts, out=out)
    counts.copy_(torch.tensor([64, 0, 3, 17]))
    graph.replay()
    assert_equal(gpu.get(out), expected, "bfloat16")
