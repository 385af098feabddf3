"""The steps of a mixture of experts, against NumPy."""

import re

import numpy as np
import pytest

import tvm_fp8
from tests.support import nvidia_stand_ins, simt
from tests.support.places import Place
from tvm_fp8 import tir
from tvm_fp8.kernels.mixing import mixing_func
from tvm_fp8.kernels.routing import routing_func
from tvm_fp8.ops.experts import _gathered, mix, route
from tvm_fp8.ops.program import Operation
from tvm_fp8.runtime.cache import with_our_alignment

RNG = np.random.default_rng(0)
in_each_place = pytest.mark.parametrize(
    "place",
    [
        Place("numpy", "cpu"),
        pytest.param(Place("torch", "cuda"), marks=[pytest.mark.gpu, pytest.mark.memcheck]),
    ],
)


def assert_routed(experts, groups, offsets, tokens, places):
    np.testing.assert_array_equal(offsets, [(experts < group).sum() for group in range(groups + 1)])
    np.testing.assert_array_equal(np.sort(places, None), np.arange(experts.size))
    assert ((offsets[experts] <= places) & (places < offsets[experts + 1])).all()
    np.testing.assert_array_equal(tokens[places], np.indices(experts.shape)[0])


@in_each_place
@pytest.mark.parametrize(("groups", "chosen"), [(128, 8), (5, 3), (1, 1)])
def test_each_choice_gets_a_row_of_its_expert(place, groups, chosen):
    for tokens in (0, 1, 77, 4096, 9001):
        for experts in RNG.integers(0, groups, (tokens, chosen)), np.full((tokens, chosen), groups // 2):
            assert_routed(experts, groups, *map(place.get, route((place.put(experts),), (groups,))))


def test_the_routing_kernel_in_the_simulator():
    experts = RNG.choice([0, 2], (2801, 3))
    results = np.full(4, -1, "int32"), *np.full((2, experts.size), -1)
    arrays = experts.ravel(), *(results := [x.copy() for x in results])
    simt.run(tir.as_module(routing_func(3, 3)), tvm_fp8.target("sm_80"), arrays, nvidia_stand_ins.stand_ins)
    assert_routed(experts, 3, *results[:2], results[2].reshape(experts.shape))


@in_each_place
@pytest.mark.parametrize(("width", "block"), [(384, (1, 128)), (70, (1, -1)), (96, (1, 32))])
def test_quantized_rows_and_their_scales_are_gathered(place, width, block):
    gathered = Operation(_gathered)
    for given, wanted in (1, 3), (4, 1), (7, 18):
        x, rows = RNG.standard_normal((given, width), np.float32), RNG.integers(0, given, wanted)
        for array in tvm_fp8.quantize(place.put(x), block=block):
            assert place.get(gathered((array, place.put(rows)))).tobytes() == place.get(array)[rows].tobytes()


def test_mix():
    rows, factors = (RNG.integers(-4, 5, shape).astype(np.float32) for shape in ((15, 40), (5, 3)))
    places = RNG.permutation(15).reshape(5, 3)
    np.testing.assert_array_equal(mix((rows, places, factors)), (rows[places] * factors[..., None]).sum(1))


def test_mix_moves_whole_vectors_on_a_gpu():
    ptx = tvm_fp8.assembly(with_our_alignment(mixing_func("bfloat16", "float32", 8, 2880, True)), "sm_90a")
    assert len(re.findall(r"ld\.global\S*\.v4\.[bu]16", ptx)) == 8
    assert len(re.findall(r"st\.global", ptx)) == 1
