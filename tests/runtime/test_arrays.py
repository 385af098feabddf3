"""Arrays of each library, in each layout, on the caller's stream."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_fp8
from tests.support import places
from tests.support.gemm_oracle import E4M3, E5M2, assert_equal, integers, poison, problem, product
from tests.support.places import Place, in_each_library, with_views
from tvm_fp8 import gemm
from tvm_fp8.ops.gemm import _gemm
from tvm_fp8.ops.program import Operation
from tvm_fp8.runtime import cache, libraries
from tvm_fp8.runtime.arrays import Array, Device, row_major

M, N, K = 70, 136, 272
ARGUMENTS, WIDE = problem((M, K), (N, K), ("1x128", "128x128"))
EXPECTED = product(*WIDE)
TORCH_GPU, TVM_GPU = Place("torch", "cuda"), Place("tvm", "cuda")


def embedded(place, x, shape, index):
    """`x` as a view into a larger array of NaN, and that array."""
    whole = poison(shape, str(x.dtype))
    index(whole)[...] = x
    whole = place.put(whole)
    return index(whole), whole


LAYOUTS = {
    "transposed": lambda r, c: ((c, r), lambda x: x.T),
    "wider rows": lambda r, c: ((r, c + 16), lambda x: x[:, :c]),
    "every other": lambda r, c: ((2 * r, 2 * c), lambda x: x[::2, 1::2]),
    "misaligned": lambda r, c: ((r * c + 1,), lambda x: x[1:].reshape(r, c)),
    "aligned to 16 bytes only": lambda r, c: ((r * c + 16,), lambda x: x[16:].reshape(r, c)),
}


@in_each_library
def test_the_result_is_of_the_same_library_and_device(place):
    assert_equal(place.call(gemm, *ARGUMENTS, out_dtype="float32"), EXPECTED)
    out = place.put(poison((M, N)))
    assert gemm(*map(place.put, ARGUMENTS), out=out) is out
    assert_equal(place.get(out), EXPECTED)


@with_views
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_every_argument(place, layout):
    arguments = [embedded(place, x, *LAYOUTS[layout](*x.shape))[0] for x in ARGUMENTS]
    out, whole = embedded(place, poison((M, N)), *LAYOUTS[layout](M, N))
    gemm(*arguments, out=out)
    assert_equal(place.get(out), EXPECTED)
    assert np.isfinite(place.get(whole)).sum() == M * N


@pytest.mark.parametrize("offset", [16, 32, 48])
def test_numpy_arrays_are_less_aligned_than_tvm_assumes(offset):
    def shifted(x):
        memory = np.empty(x.nbytes + 128, "uint8")
        view = np.ndarray(x.shape, x.dtype, memory, -memory.ctypes.data % 64 + offset)
        view[...] = x
        return view

    assert_equal(gemm(*map(shifted, ARGUMENTS), out=shifted(poison((M, N)))), EXPECTED)


def test_reversed_broadcast_read_only_and_packed_numpy_arrays():
    a, b, scale_a, scale_b = ARGUMENTS
    record = np.zeros(scale_b.shape, [("flag", "uint8"), ("scale", "float32")])
    record["scale"] = scale_b
    a, scale_a = np.broadcast_to(a[3], a.shape), np.broadcast_to(scale_a[3], scale_a.shape)
    out = poison((M, N))
    gemm(a, b[::-1, ::-1].copy()[::-1, ::-1], scale_a, record["scale"], out=out[:, ::-1])
    assert_equal(out, np.tile(EXPECTED[3, ::-1], (M, 1)))


@Operation
def padded(plan, x, shape):
    return plan.packed(x, shape)


@pytest.mark.memcheck
@with_views
@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(0, 140), st.integers(0, 140)),
    order=st.permutations(range(3)),
    extra=st.tuples(st.integers(0, 70), st.integers(1, 70)),
    dtype=st.sampled_from(["int8", "float32"]),
)
def test_the_copy_kernel_pads_any_view(place, shape, order, extra, dtype):
    x = np.random.default_rng(0).integers(1, 127, shape).astype(dtype)
    stored, back = place.put(x.transpose(order).copy()), np.argsort(order).tolist()
    view = stored.transpose(back) if place.library == "numpy" else stored.permute(back)
    expected = np.pad(x, [(0, 0), (0, extra[0]), (0, extra[1])])
    np.testing.assert_array_equal(place.get(padded((view,), (expected.shape,))), expected)


@with_views
@settings(max_examples=10)
@given(data=st.data(), lead=st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_quantizing_a_view_of_any_rank_is_quantizing_its_copy(place, data, lead):
    x = np.random.default_rng(0).standard_normal((*lead, 3, 256), "float32")
    block = data.draw(st.sampled_from([(1, -1), (1, 128)]))

    def scattered(array):
        order = data.draw(st.permutations(range(array.ndim)))
        stored, back = place.put(array.transpose(order).repeat(2, -1))[..., ::2], np.argsort(order).tolist()
        return stored.transpose(back) if place.library == "numpy" else stored.permute(back)

    q, scale = place.call(tvm_fp8.quantize, x, block=block)
    for got, expected in zip(tvm_fp8.quantize(scattered(x), block=block), (q, scale), strict=True):
        np.testing.assert_array_equal(place.get(got).astype("float32"), expected.astype("float32"))
    wide = place.get(tvm_fp8.dequantize(scattered(q), scattered(scale)))
    np.testing.assert_array_equal(wide, q.astype("float32") * scale.repeat(256 // scale.shape[-1], -1))


@in_each_library
def test_a_result_that_no_memory_holds_is_refused(place):
    huge = Operation(lambda plan, x: plan.empty((1 << 28, 1 << 28), "float32"))
    with pytest.raises(tvm_fp8.Error, match=r"no memory for `result`, float32 \(268435456, ") as refusal:
        huge((place.put(ARGUMENTS[0]),))
    assert isinstance(refusal.value, MemoryError | RuntimeError)
    assert_equal(place.call(gemm, *ARGUMENTS, out_dtype="float32"), EXPECTED)


def test_arguments_as_the_kernel_wants_them_are_not_copied():
    def on_gpu(dtype, shape, strides=None):
        return Array("x", dtype, shape, strides or row_major(shape), Device("cuda"))

    a, b, scale_b = on_gpu(E4M3, (M, K)), on_gpu(E4M3, (N, K)), on_gpu("float32", (2, 3))
    for strides, launches in (((1, 72), 1), ((1, 70), 2), ((3, 1), 2)):
        arguments = [a, b, on_gpu("float32", (M, 3), strides), scale_b, None, None, None]
        plan, _ = _gemm.plan(arguments, (None, "precise", None), tvm_fp8.target("sm_90a"))
        assert len(plan.kernels) == len(plan.allocations) == launches


class Foreign:
    """An array of a library that we know only through DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def __array_namespace__(self):
        return Foreign

    @classmethod
    def from_dlpack(cls, other):
        return cls(tvm_ffi.from_dlpack(other))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_dlpack_array(device):
    place = Place("tvm", device)
    result = gemm(*(Foreign(place.put(x)) for x in ARGUMENTS), out_dtype="float32")
    gc.collect()
    assert isinstance(result, Foreign)
    assert_equal(result.tensor.numpy(), EXPECTED)


@in_each_library
def test_threads_do_not_mix_their_arguments(place):
    def work(factor):
        a, b, scale_a, scale_b = ARGUMENTS
        arguments = [*map(place.put, (a, b, scale_a * factor, scale_b))]
        for _ in range(25):
            assert_equal(place.get(gemm(*arguments, out_dtype="float32")), EXPECTED * factor)

    place.put(EXPECTED)  # skips here, if it must
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 2, 4, 8]))


@pytest.mark.parametrize("place", [places.TORCH_CPU, places.TORCH_GPU])
def test_torch_calls_of_one_shape_are_told_apart(place):
    """A repeated call takes a shortcut, which must notice any other difference."""
    (a, b, *_), wide = problem((64, 64), (64, 64))
    variants = [(place.put(a), a), (place.put(a).T, a.T), (place.put(a.astype(E5M2)), a)]
    variants.append((embedded(place, a, *LAYOUTS["misaligned"](64, 64))[0], a))
    for (first, _), (second, expected) in itertools.permutations(variants, 2):
        cache.programs.clear()
        gemm(first, place.put(b), out_dtype="float32")
        for _ in range(2):
            assert_equal(
                place.get(gemm(second, place.put(b), out_dtype="float32")), product(expected, wide[1])
            )


def test_a_repeated_torch_call_reads_no_tensor_in_python(monkeypatch):
    place = Place("torch", "cpu")
    cache.programs.clear()
    place.call(gemm, *ARGUMENTS, out_dtype="float32")
    monkeypatch.delattr(libraries.Torch, "read")
    assert_equal(place.call(gemm, *ARGUMENTS, out_dtype="float32"), EXPECTED)


def test_torch_parameters_and_dtypes():
    torch, place = pytest.importorskip("torch"), Place("torch", "cpu")
    a, b, scale_a, scale_b = map(place.put, ARGUMENTS)
    weight, scale = torch.nn.Parameter(b, requires_grad=False), scale_b.requires_grad_()
    assert_equal(place.get(gemm(a, weight, scale_a, scale, out_dtype=torch.float32)), EXPECTED)


@pytest.mark.gpu
def test_a_torch_graph_replays_with_new_inputs():
    """A kernel that ran on another stream would be missing from the graph. So would a copy, or a scale."""
    torch = pytest.importorskip("torch")
    a, b = (TORCH_GPU.put(np.zeros((128, 128), E4M3)) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # also the first call, which compiles and loads
        plain, repacked = gemm(a, b), gemm(a, b.T, 2.0)
    for seed in range(2):
        new_a, new_b = integers((128, 128), seed=seed), integers((128, 128), seed=seed + 5)
        a.copy_(TORCH_GPU.put(new_a))
        b.copy_(TORCH_GPU.put(new_b))
        graph.replay()
        assert_equal(TORCH_GPU.get(plain), product(new_a, new_b), "bfloat16")
        assert_equal(TORCH_GPU.get(repacked), 2 * product(new_a, new_b.T), "bfloat16")


@pytest.mark.gpu
def test_work_queues_behind_the_callers_on_a_torch_stream():
    torch = pytest.importorskip("torch")
    a, *others = map(TORCH_GPU.put, ARGUMENTS)
    late = torch.zeros_like(a)
    gemm(late, *others, out_dtype="float32")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(a)
        assert_equal(TORCH_GPU.get(gemm(late, *others, out_dtype="float32")), EXPECTED)
    assert tvm_ffi.get_raw_stream(tvm.cuda()) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("m", [16, 520])
def test_two_streams_at_once_repeat_the_same_bits(m):
    torch, random = pytest.importorskip("torch"), np.random.default_rng(m)
    b, *inputs = (TORCH_GPU.put(random.standard_normal((n, 8192)).astype(E4M3)) for n in (1024, m, m))
    alone, streams = [gemm(a, b, out_dtype="float32") for a in inputs], [torch.cuda.Stream() for _ in inputs]
    outs = [torch.full((100, m, 1024), np.nan, device="cuda") for _ in inputs]
    torch.cuda.synchronize()
    for stream, a, repeats in zip(streams, inputs, outs, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # both queues fill before either starts
            for out in repeats:
                gemm(a, b, out=out)
    torch.cuda.synchronize()
    assert all((repeats == first).all() for repeats, first in zip(outs, alone, strict=True))


@pytest.mark.gpu
def test_tvm_tensors_run_on_tvms_current_stream():
    from tvm_fp8 import timing

    a, b, out = map(TVM_GPU.put, (np.zeros((128, 128), E4M3), integers((128, 128)), poison((128, 128))))
    gemm(a, b, out=out)
    replay = timing.cuda_replay([lambda: gemm(a, b, out=out)])
    a.copyfrom(integers((128, 128), seed=1))
    assert replay()() > 0
    assert_equal(out.numpy(), product(a.numpy(), b.numpy()))


@pytest.mark.gpu
def test_torchs_current_device_is_left_alone():
    torch = pytest.importorskip("torch")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    second = Place("torch", "cuda:1")
    assert_equal(second.call(gemm, *ARGUMENTS, out_dtype="float32"), EXPECTED)
    assert torch.cuda.current_device() == 0
