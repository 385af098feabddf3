"""The GPU's copy kernel, simulated and on the GPU, against NumPy."""

import math

import numpy as np
import pytest

import tvm_fp8
from tests.support import nvidia_stand_ins, simt
from tests.support.places import Place
from tvm_fp8 import tir
from tvm_fp8.kernels.copies import copy_func
from tvm_fp8.ops.program import Operation

ROWS, COLUMNS = 150, 135  # whole tiles, and ragged ones
GAP = 77
# How each side lies: (the pitch of its lines, its first element, the step along a line).
ALIGNED, ODD_PITCH, ODD_START, SPREAD = (160, 16, 1), (161, 16, 1), (160, 1, 1), (320, 0, 2)
SIDES = [(ALIGNED, ALIGNED), (ODD_PITCH, ALIGNED), (ALIGNED, ODD_START), (SPREAD, SPREAD)]
each_kind = pytest.mark.parametrize(
    ("dtype", "transposing", "batch"),
    [("int8", True, (2,)), ("int8", False, (1,)), ("int16", True, (1,)), ("int32", False, (2, 1))],
)


def layout(batch, shape, side, transposed):
    """(the elements of the memory, and the view's shape, strides and offset)"""
    pitch, start, step = side
    lead = [160 * pitch * math.prod(batch[at + 1 :]) for at in range(len(batch))]
    strides = *lead, *((step, pitch) if transposed else (pitch, step))
    return start + 160 * pitch * math.prod(batch), ((*batch, *shape), strides, start)


def view(memory, shape, strides, start):
    size = memory.itemsize
    return np.ndarray(shape, memory.dtype, memory, start * size, [step * size for step in strides])


def check(copy, dtype, transposing, batch):
    for read, write in SIDES:
        size, source = layout(batch, (ROWS, COLUMNS), read, transposing)
        room, destination = layout(batch, (ROWS + 3, COLUMNS + 9), write, False)
        given = (
            np.random.default_rng(0).integers(0, 256, size * np.dtype(dtype).itemsize, "uint8").view(dtype)
        )
        expected = np.full(room, GAP, dtype)
        got = copy(given.copy(), source, expected.copy(), destination)
        view(expected, *destination)[...] = 0
        view(expected, *destination)[..., :ROWS, :COLUMNS] = view(given, *source)
        np.testing.assert_array_equal(got, expected)


@each_kind
def test_in_the_simulator(dtype, transposing, batch):
    mod = tir.as_module(copy_func(f"u{dtype}", True, transposing, len(batch) + 2))

    def copy(given, source, memory, destination):
        arrays = view(given, *source), view(memory, *destination)
        simt.run(mod, tvm_fp8.target("sm_80"), arrays, nvidia_stand_ins.stand_ins)
        return memory

    check(copy, dtype, transposing, batch)


@Operation
def assign(plan, source, destination):
    plan.copy(source, destination)
    return destination


@pytest.mark.gpu
@pytest.mark.memcheck
@each_kind
def test_with_torch_on_the_gpu(dtype, transposing, batch):
    place = Place("torch", "cuda")

    def copy(given, source, memory, destination):
        given, memory = place.put(given), place.put(memory)
        assign((given.as_strided(*source), memory.as_strided(*destination)))
        return place.get(memory)

    check(copy, dtype, transposing, batch)


def test_bytes_are_transposed_16_at_a_time():
    text = tvm_fp8.assembly(copy_func("uint8", True, True), "sm_90a")
    assert text.count("ld.global.nc.v4") == text.count("st.global.v4") == 4 and ".local" not in text
