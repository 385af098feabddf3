"""Warp shuffles of narrow floats."""

import pytest
from tvm.script import tirx as T

import tvm_fp8
from tests.support.narrow_floats import E2M1, E4M3, E5M2, assert_same, codes
from tests.support.reduction_cases import on_simulated_and_real_gpu


def swap(dtype, lanes, butterfly=False):
    """Neighbouring threads exchange their vectors."""

    def moved(value, thread):
        if butterfly:
            return T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), value, 1, 32, 32)
        return T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), value, thread ^ 1, 32, 32)

    def own(thread):
        return T.ramp(thread * lanes, 1, lanes) if lanes > 1 else thread

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((32 * lanes,), dtype), B: T.Buffer((32 * lanes,), dtype)):
        for _block in T.thread_binding(1, "blockIdx.x"):
            for thread in T.thread_binding(32, "threadIdx.x"):
                B[own(thread)] = moved(A[own(thread)], thread)

    return main


@on_simulated_and_real_gpu
@pytest.mark.parametrize(("dtype", "lanes"), [(E4M3, 1), (E5M2, 2), (E4M3, 8)])
def test_values(backend, dtype, lanes):
    x = codes(dtype)[-32 * lanes :].copy()
    (actual,) = backend.call(backend.compile(swap(dtype, lanes)), [x], [(x.shape, dtype)])
    assert_same(actual.view("uint8"), x.view("uint8").reshape(16, 2, lanes)[:, ::-1].ravel())


@pytest.mark.parametrize(("arch", "instruction"), [("sm_89", "shfl.sync"), ("gfx950", "ds_bpermute_b32")])
@pytest.mark.parametrize(("dtype", "lanes", "words"), [(E4M3, 8, 2), (E2M1, 1, 1)])
def test_a_word_takes_one_instruction(arch, instruction, dtype, lanes, words):
    assert tvm_fp8.assembly(swap(dtype, lanes, butterfly=True), arch).count(instruction) == words
