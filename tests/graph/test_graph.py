"""CUDA graphs. Every GEMM multiplies by a permutation, so results are exact and tell what ran."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import tvm_fp8
from tests.support.places import TORCH_GPU, TVM_GPU, Place
from tvm_fp8 import graph
from tvm_fp8.graph import streams
from tvm_fp8.hardware import cuda_runtime

E4M3, N = "float8_e4m3fn", 128
TVM = Place("tvm", "cuda")

gpu = pytest.mark.gpu
in_both_libraries = pytest.mark.parametrize("place", [TVM_GPU, TORCH_GPU])


@pytest.fixture(autouse=True)
def _no_garbage(request):
    """Freeing an earlier test's TVM tensor would spoil a capture in one of the strict modes."""
    if request.node.get_closest_marker("gpu"):
        gc.collect()


def values(seed, rows=16):
    return np.random.default_rng(seed).integers(1, 9, (rows, N)).astype(E4M3)


def poison():
    return np.full((16, N), np.nan, E4M3)


def shift(by):
    """The weight that rolls the columns."""
    return np.roll(np.eye(N), by, axis=0).astype(E4M3)


def step(x, weight, out=None):
    return tvm_fp8.gemm(x, weight, out_dtype=E4M3, out=out)


def twice(x, weight):
    return step(step(x, weight), weight)


def assert_rolled(result, x, by):
    np.testing.assert_array_equal(result.astype("float32"), np.roll(x.astype("float32"), by, axis=1))


def fill(place, tensor, x):
    tensor.copyfrom(x) if place.library == "tvm" else tensor.copy_(place.put(x))


def new_stream():
    return streams.device().create_stream()


@in_both_libraries
@pytest.mark.parametrize("mode", streams.MODES)
def test_a_capture_runs_only_when_launched_and_reads_new_inputs(place, mode):
    x, weight, out = map(place.put, (values(0), shift(1), poison()))
    assert not graph.is_capturing()
    with graph.capture(mode=mode) as captured:
        assert graph.is_capturing()
        step(step(x, weight), weight, out)
    assert not graph.is_capturing()
    with captured.instantiate() as executable:
        executable.upload()
        assert np.isnan(place.get(out).astype("float32")).all()
        for seed in (1, 2):
            fill(place, x, values(seed))
            executable.launch()
            assert_rolled(place.get(out), values(seed), 2)
    executable.close()
    with pytest.raises(tvm_fp8.Error, match="closed"):
        executable.launch()


@gpu
@pytest.mark.parametrize("fault", ["exception", "wait", "cpu"])
def test_a_failed_capture_leaves_the_stream_usable(fault):
    x, weight, stream = TVM.put(values(0)), TVM.put(shift(1)), new_stream()
    raised = ZeroDivisionError if fault == "exception" else tvm_fp8.Error
    reason = {"exception": None, "wait": "the capture was spoilt", "cpu": "a call on cpu would run now"}[
        fault
    ]
    with pytest.raises(raised, match=reason), graph.capture(stream) as failed:
        step(x, weight)
        assert graph.is_capturing(stream)
        if fault == "wait":
            with pytest.raises(Exception, match=r"(?i)captur"):
                stream.sync()
        elif fault == "cpu":
            step(values(0), shift(1))
        else:
            raise ZeroDivisionError
    assert not graph.is_capturing(stream)
    with pytest.raises(tvm_fp8.Error, match="failed"):
        failed.instantiate()
    with graph.capture(stream) as captured:
        y = step(x, weight)
    with captured.instantiate() as executable:
        executable.launch(stream)
        stream.sync()
    assert_rolled(y.numpy(), values(0), 1)


@in_both_libraries
def test_a_graph_by_hand_keeps_its_order_and_takes_new_arguments(place):
    x, other = place.put(values(0)), place.put(values(1))
    left, right, first, second = (place.put(poison()) for _ in range(4))
    one, two = place.put(shift(1)), place.put(shift(2))
    built = graph.Graph()
    nodes = [built.kernel(step, x, one, left), built.kernel(step, x, two, right)]
    both = built.empty(after=nodes)
    built.kernel(step, left, two, first, after=[both])
    built.kernel(step, right, two, second, after=[both])
    with built.instantiate() as executable:
        executable.launch()
        assert_rolled(place.get(first), values(0), 3)
        assert_rolled(place.get(second), values(0), 4)
        executable.update_node(nodes[0], other, two, out=left)
        executable.launch()
        assert_rolled(place.get(first), values(1), 4)
        assert_rolled(place.get(second), values(0), 4)
        with pytest.raises(tvm_fp8.Error, match="no kernel node"):
            executable.update_node(both)


@gpu
def test_a_compiled_function_is_a_kernel_node():
    source = tvm.te.placeholder((16, N), E4M3)
    func = tvm.te.create_prim_func([source, tvm.te.compute(source.shape, lambda i, j: source[i, j] * 2)])
    built, out = graph.Graph(), TVM.put(poison())
    built.kernel(tvm_fp8.compile(func), TVM.put(values(0)), out)
    with built.instantiate() as executable:
        del built
        executable.launch()
    assert_rolled(out.numpy(), values(0).astype("float32") * 2, 0)


@in_both_libraries
def test_an_update_brings_new_tensor_maps_or_says_why_not(place):
    def captured(function, seed):
        x, weight = place.put(values(seed)), place.put(shift(seed))
        with graph.capture() as result:
            y = function(x, weight)
        return result, y

    (first, _), (second, y), (longer, _) = captured(step, 1), captured(step, 2), captured(twice, 3)
    with first.instantiate() as executable:
        executable.launch()
        executable.update(second)
        with pytest.raises(graph.UpdateError, match=r"(?i)topology"):
            executable.update(longer)
        executable.launch()
        assert_rolled(place.get(y), values(2), 2)


@gpu
def test_a_graph_keeps_its_tensors_alive():
    torch = pytest.importorskip("torch")
    place = Place("torch", "cuda")
    x, weight = place.put(values(0)), place.put(shift(1))
    watched = weakref.ref(weight)
    with graph.capture() as captured:
        y = (twice(x, weight).float() + 1 - 1).to(x.dtype)  # with temporaries of torch's own
    executable = captured.instantiate()
    del x, weight, captured
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(16, N, device="cuda") for _ in range(64)]
    executable.launch()
    assert_rolled(place.get(y), values(0), 2)
    assert watched() is not None and not torch.stack(bystanders).any()
    executable.close()
    gc.collect()
    assert watched() is None


@in_both_libraries
def test_threads_capture_side_by_side(place):
    inputs = [(place.put(values(at)), place.put(shift(at))) for at in range(3)]
    together = threading.Barrier(len(inputs), timeout=40)

    def record(arguments):
        with graph.capture(mode="thread_local") as captured:
            together.wait()
            y = twice(*arguments)
            together.wait()
        return captured, y

    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(record, inputs))
    for at, (captured, y) in enumerate(results):
        with captured.instantiate() as executable:
            executable.launch()
        assert_rolled(place.get(y), values(at), 2 * at)


@in_both_libraries
@pytest.mark.parametrize(
    ("strategy", "counts"),
    [
        ("direct", {"direct": 13}),
        ("prebuilt", {"captured": 2, "updated": 1, "replayed": 10}),
        ("auto", {"direct": 6, "captured": 2, "updated": 1, "replayed": 4}),
    ],
)
def test_a_cached_function_follows_its_arguments(place, strategy, counts):
    function, weight = graph.cached(twice, strategy), place.put(shift(1))
    first, moved, shorter = place.put(values(0)), place.put(values(0)), place.put(values(0, rows=8))
    for seed, x in enumerate([first] * 4 + [moved] * 4 + [shorter] * 4 + [moved]):
        fill(place, x, values(seed, x.shape[0]))
        assert_rolled(place.get(function(x, weight)), values(seed, x.shape[0]), 2)
    assert function.counts == counts


@gpu
def test_a_cached_function_is_captured_again_when_its_topology_changes():
    def repeated(x, weight, times):
        for _ in range(times):
            x = step(x, weight)
        return x

    function, x, weight = graph.cached(repeated, "prebuilt"), TVM.put(values(0)), TVM.put(shift(1))
    for times in (1, 3):
        assert_rolled(function(x, weight, times=times).numpy(), values(0), times)
    with graph.capture() as outer:
        y = function(x, weight, times=3)
    with outer.instantiate() as executable:
        executable.launch()
    assert_rolled(y.numpy(), values(0), 3)
    assert function.counts == {"captured": 2, "direct": 1}


@gpu
def test_streams_that_cannot_be_captured():
    stream = new_stream()
    for arguments, message in [((0,), "default stream"), ((None, "lax"), "`mode`"), (("a",), "`stream`")]:
        with pytest.raises(tvm_fp8.Error, match=message), graph.capture(*arguments):
            pass
    with graph.capture(stream), pytest.raises(tvm_fp8.Error, match="already"), graph.capture(stream):
        pass


@pytest.mark.parametrize("strategy", ["auto", "direct"])
def test_on_the_cpu_a_cached_function_is_called_directly(strategy):
    function, x, weight = graph.cached(twice, strategy, warmup=0), values(0), shift(1)
    for seed in range(3):
        x[:] = values(seed)
        assert_rolled(function(x, weight), values(seed), 2)
    assert function.counts == {"direct": 3} and function.__name__ == "twice"


def test_refusals():
    for message, call in {
        "`strategy`": lambda: graph.cached(step, "lazy"),
        "`warmup`": lambda: graph.cached(step, warmup=-1),
        "on a GPU": lambda: graph.cached(step, "prebuilt")(values(0), shift(1)),
        "a replay would miss": lambda: graph.cached(step)(sys, None),
        "no node of this graph": lambda: graph.Graph().empty(after=[graph.Graph().empty()]),
        "function to launch": lambda: graph.Graph().kernel(values(0)),
    }.items():
        with pytest.raises(tvm_fp8.Error, match=message):
            call()


@pytest.mark.skipif(cuda_runtime.device(0) is not None, reason="needs a machine with no GPU")
def test_with_no_gpu():
    assert not graph.is_capturing()
    with pytest.raises(tvm_fp8.Error, match="NVIDIA GPU"), graph.capture():
        pass
