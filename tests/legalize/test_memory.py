"""Lanes, ragged ends, gathers, scopes and the packing of sub-byte buffers."""

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_fp8
from tests.support.narrow_floats import (
    CPU,
    DTYPES,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    LANES,
    LEGALIZED,
    NATIVE,
    SPLIT,
    SUB_BYTE,
    assert_same,
    backends,
    cast_to,
    codes,
    elementwise,
    everywhere,
    narrowed,
    on_gpu,
    poisoned,
    wide,
    with_lanes,
)
from tvm_fp8.legalize import pack, unpack

every_way = backends(CPU, SPLIT, NATIVE, LEGALIZED)


def random_codes(dtype, shape, seed=0):
    return np.random.default_rng(seed).choice(codes(dtype), shape)


@every_way
@pytest.mark.parametrize(("lanes", "dtype"), [(1, E4M3), (2, E5M2), (4, E4M3), (8, E5M2), (16, E4M3)])
def test_constants_adds_and_casts_at_each_width_with_a_ragged_end(backend, lanes, dtype):
    a, b, halves = random_codes(dtype, 1003), random_codes(dtype, 1003, 1), np.linspace(-9, 9, 1003)
    operations = [
        lambda: tirx.const(1.5, dtype),
        lambda a, b: a + b,
        lambda a: tirx.reinterpret("uint8", a),
        cast_to("bfloat16"),
        cast_to("float16"),
        lambda a, b, x: x.astype(dtype),
        lambda a, b, x, y: y.astype(dtype),
    ]
    x, y = halves.astype("bfloat16"), halves.astype("float16")
    expected = [np.full(1003, 1.5, dtype), narrowed(wide(a) + wide(b), dtype), a.view("uint8")]
    expected += [a.astype("bfloat16"), a.astype("float16"), narrowed(x, dtype), narrowed(y, dtype)]
    for actual, right in zip(backend.map(operations, a, b, x, y, lanes=lanes), expected, strict=True):
        assert_same(actual, right)


@every_way
def test_any_strided_window_at_any_width(backend):
    """Gathers, misaligned vectors and scattered stores. What lies between the stores must survive."""

    @settings(max_examples=12)
    @given(st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.sampled_from(LANES), st.data())
    def check(source, target, lanes, data):
        size = data.draw(st.integers(1, 150))
        read_at, write_at = (data.draw(st.sampled_from([0, 1, 4, 16])) for _ in range(2))
        read_step, write_step = (data.draw(st.sampled_from([1, 1, 2, 3])) for _ in range(2))

        @T.prim_func(s_tir=True)
        def window(A: T.Buffer((512,), source), B: T.Buffer((512,), target)):
            for i in range(size):
                with T.sblock("B"):
                    v = T.axis.spatial(size, i)
                    B[write_at + v * write_step] = T.Cast(target, A[read_at + v * read_step])

        a, expected = random_codes(source, 512), poisoned((512,), target)
        taken = a[read_at::read_step][:size]
        expected[write_at::write_step][:size] = taken if source == target else narrowed(taken, target)
        assert_same(*backend.run(window, a, lanes=lanes), expected)

    check()


@every_way
@pytest.mark.parametrize("lanes", [2, 4])
def test_a_gather_takes_the_even_elements(backend, lanes):
    a = te.placeholder((256,), E5M2)
    func = te.create_prim_func([a, te.compute((128,), lambda i: a[2 * i])])
    assert_same(*backend.run(func, codes(E5M2), lanes=lanes), codes(E5M2)[::2])


@every_way
@pytest.mark.parametrize("dtype", [E4M3, E3M2, E2M1])
def test_a_padded_read_through_a_local_buffer(backend, dtype):
    outer = (lambda n: T.thread_binding(n, "threadIdx.x")) if backend.on_gpu else T.serial

    @T.prim_func(s_tir=True)
    def padded(A: T.Buffer((3, 16), dtype), B: T.Buffer((8, 16), "float32")):
        for i in outer(8):
            with T.sblock():
                held = T.sblock_alloc_buffer((16,), dtype, scope="local")
                for j in T.vectorized(16):
                    held[j] = T.if_then_else(i < 3, A[i, j], T.Cast(dtype, 1.0))
                for j in T.vectorized(16):
                    B[i, j] = T.Cast("float32", held[15 - j])

    a = random_codes(dtype, (3, 16))
    expected = np.concatenate([wide(a)[:, ::-1], np.ones((5, 16))]).astype("float32")
    assert_same(*backend.run(padded.with_attr("tirx.is_scheduled", True), a), expected)


@every_way
@pytest.mark.parametrize("lanes", [2, 4, 16])
def test_buffers_of_vectors(backend, lanes):
    narrow, half = f"{E4M3}x{lanes}", f"float16x{lanes}"
    outer = (lambda n: T.thread_binding(n, "threadIdx.x")) if backend.on_gpu else T.serial

    @T.prim_func(s_tir=True)
    def square(A: T.Buffer((16,), narrow), B: T.Buffer((16,), narrow)):
        for i in outer(16):
            x: T.let = T.Cast(half, A[15 - i])
            B[i] = T.Cast(narrow, x * x)

    a, device = random_codes(E4M3, (16, lanes)), backend.tensor(np.zeros(1)).device
    tensors = [tvm.runtime.empty((16,), narrow, device).copyfrom(x) for x in (a, poisoned(a.shape, E4M3))]
    backend.compile(square)(*tensors)
    assert_same(tensors[1].numpy(), narrowed(wide(a)[::-1] ** 2, E4M3))


def transpose_through_shared(dtype):
    @T.prim_func(s_tir=True)
    def transpose(A: T.Buffer((32, 32), dtype), B: T.Buffer((32, 32), dtype)):
        tile = T.sblock_alloc_buffer((32, 32), dtype, scope="shared")
        for i in T.thread_binding(32, "threadIdx.x"):
            for j in range(32):
                tile[j, i] = A[j, i]  # neighbouring threads store neighbouring elements
            for j0 in range(2):
                for j1 in T.vectorized(16):
                    B[i, j0 * 16 + j1] = tile[j0 * 16 + j1, 31 - i]

    return transpose


def sum_across_threads(dtype):
    @T.prim_func(s_tir=True)
    def total(A: T.Buffer((8, 64), dtype), B: T.Buffer((8,), dtype)):
        for i in T.thread_binding(8, "blockIdx.x"):
            for k in T.thread_binding(64, "threadIdx.x"):
                with T.sblock("B"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    with T.init():
                        B[vi] = tirx.const(0, dtype)
                    B[vi] = B[vi] + A[vi, vk]

    return total


@on_gpu
@pytest.mark.parametrize("dtype", [E5M2, E2M3, E2M1])
def test_shared_memory(backend, dtype):
    a = random_codes(dtype, (32, 32))
    assert_same(*backend.run(transpose_through_shared(dtype), a), a.T[::-1])


@on_gpu
@pytest.mark.parametrize("dtype", [E4M3, E2M1])
def test_a_reduction_across_threads(backend, dtype):
    a = np.zeros((8, 64), dtype)
    for row in range(8):
        a[row, 7::16][: row % 5] = 1  # every partial sum is exact
    assert_same(*backend.run(sum_across_threads(dtype), a), wide(a).sum(axis=1).astype(dtype))


@pytest.mark.parametrize("arch", ["sm_80", "sm_120a", "gfx942"])
@pytest.mark.parametrize("dtype", [E4M3, E2M1])
def test_shared_memory_and_reductions_assemble(arch, dtype):
    module = tvm.IRModule({"transpose": transpose_through_shared(dtype), "total": sum_across_threads(dtype)})
    text = tvm_fp8.assembly(module, arch)
    assert "bar.sync" in text or "s_barrier" in text


@everywhere
@pytest.mark.parametrize("dtype", SUB_BYTE)
def test_one_element_a_thread_leaves_its_neighbours_alone(backend, dtype):
    x = np.random.default_rng(0).normal(0, 3, 50_001).astype("float32")
    assert_same(*backend.map([cast_to(dtype)], x, lanes=1), narrowed(x, dtype))
    assert_same(*backend.map([cast_to(dtype)], x), narrowed(x, dtype))


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_only_threads_that_share_a_byte_use_atomics(arch):
    func = elementwise([cast_to(E3M2)], ["float32"], 50_001)
    assert "atom" not in tvm_fp8.assembly(func, arch)
    assert "atom" in tvm_fp8.assembly(with_lanes(func, 2, on_gpu=True), arch)


def test_cpu_threads_that_would_share_a_byte_are_refused():
    @T.prim_func(s_tir=True)
    def racy(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float4_e2m1fn")):
        for i in T.parallel(64):
            B[i] = T.Cast("float4_e2m1fn", A[i])

    with pytest.raises(tvm_fp8.Error, match=r"threads would race for the bytes of B.*whole bytes"):
        tvm_fp8.compile(racy, "llvm")


@every_way
@pytest.mark.parametrize("dtype", SUB_BYTE)
def test_a_sub_byte_code_reinterprets_as_the_low_bits_of_a_byte(backend, dtype):
    raw = np.arange(256, dtype="uint8")
    clean = raw % len(codes(dtype))

    def reinterpret(to, x):
        return tvm.ir.Call("tirx.reinterpret", [x], ret_ty=to)

    operations = [lambda x: reinterpret(dtype, x), lambda x, y: reinterpret("uint8", y)]
    values, bits = backend.map(operations, raw, clean.view(dtype))
    assert_same(values, clean.view(dtype))
    assert_same(bits, clean)


@every_way
def test_a_word_reinterprets_as_eight_fp4_lowest_first(backend):
    outer = (lambda n: T.thread_binding(n, "threadIdx.x")) if backend.on_gpu else T.serial

    @T.prim_func(s_tir=True)
    def spread(A: T.Buffer((2,), "uint32"), B: T.Buffer((16,), "float32")):
        for i in outer(2):
            B[i * 8 : i * 8 + 8] = T.Cast("float32x8", T.reinterpret("float4_e2m1fnx8", A[i]))

    words = np.array([0x76543210, 0xFEDCBA98], "uint32")
    assert_same(*backend.run(spread, words), codes(E2M1).astype("float32"))


@pytest.mark.parametrize("shape", [(), (0,), (1,), (5,), (3, 7)])
@pytest.mark.parametrize("dtype", [E4M3, *SUB_BYTE])
def test_unpack_undoes_pack(dtype, shape):
    x = np.asarray(random_codes(dtype, shape or None))
    assert_same(unpack(pack(x.T)), x.T)


def test_fp4_is_packed_as_tvm_packs_it():
    x = random_codes(E2M1, (3, 5))
    assert_same(pack(x).numpy(), x)
    assert_same(unpack(tvm.runtime.tensor(x)), x)


def test_fp6_is_packed_lowest_bit_first():
    tensor = pack(np.array([0b000001, 0b100010, 0b110011, 0b111100], "uint8").view(E3M2))
    assert tensor._create_view([3], "uint8").numpy().tolist() == [0b10_000001, 0b0011_1000, 0b111100_11]


def test_pack_and_unpack_name_what_they_take():
    with pytest.raises(tvm_fp8.Error, match="float32 is not a narrow float"):
        pack(np.zeros(4, "float32"))
    with pytest.raises(tvm_fp8.Error, match=r"expected a .*Tensor, not a ndarray"):
        unpack(codes(E2M1))
