"""`attention` and `KVCache`."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_fp8
from tests.support import attention_cases as cases
from tests.support.attention_oracle import assert_close, batched, normal, reference
from tests.support.gemm_oracle import E4M3, poison
from tests.support.places import NUMPY, TORCH_CPU, TORCH_GPU, TVM_GPU, on_each_device
from tvm_fp8.ops.program import rehearsal

BF16 = "bfloat16"
pytestmark = pytest.mark.filterwarnings("ignore:attention gets tensor cores only")
_LONG = ("scales_of_heads", "more_queries_than_keys", "wide_heads", "chunk_from_large_pages")
_LONG += ("summed_by_ones", "long_steps", "three_warpgroups", "many_rows_from_pages", "wide_heads_from_pages")


@on_each_device
@pytest.mark.memcheck
@pytest.mark.parametrize("name", [name for name in cases.CASES if name not in _LONG])
def test_it_matches_float64(place, name):
    cases.CASES[name](place)


@pytest.mark.parametrize("place", [pytest.param(*NUMPY.values, marks=pytest.mark.exhaustive), TVM_GPU])
@pytest.mark.memcheck
@pytest.mark.parametrize("name", _LONG)
def test_more_cases(place, name):
    cases.CASES[name](place)


@on_each_device
@settings(max_examples=12)
@given(st.integers(1, 3), st.integers(0, 300), st.integers(0, 700))
def test_any_lengths(place, batch, tokens, keys):
    cases.dense(place, tokens, keys, (2, 1), 128, batch, lse=batch == 2, causal=True)


@pytest.mark.parametrize("place", [NUMPY, TORCH_CPU, TORCH_GPU])
def test_wider_floats_are_quantized_by_token(place):
    q, k, v = (cases.exactly_quantized((1, 70, heads, 64), at) for at, heads in enumerate((4, 2, 2)))
    got = place.call(tvm_fp8.attention, q, k, v)
    assert str(got.dtype) == BF16
    assert_close(got, batched(q, k, v)[0], v)


@on_each_device
def test_a_long_context_loses_nothing_to_its_sums(place):
    q, k, v = normal((1, 130, 1, 64)), normal((1, 131072, 1, 64), 1), normal((1, 131072, 1, 64), 2, mean=1)
    q = q if place.device == "cuda" else q[:, :2]
    assert_close(place.call(tvm_fp8.attention, q, k, v, out=poison(q.shape)), batched(q, k, v)[0], v, 0.005)


@on_each_device
def test_the_scores_can_be_changed(place):
    q, k, v = normal((1, 70, 4, 64)), normal((1, 90, 2, 64), 1), normal((1, 90, 2, 64), 2)

    def bias(head, position, key):
        return ((key - position) * (head + 1)).astype("float32") * 0.02

    got = place.call(tvm_fp8.attention, q, k, v, causal=True, score=lambda x, *at: x + bias(*at))
    assert_close(got, batched(q, k, v, causal=True, bias=bias)[0], v)


@pytest.mark.gpu
def test_repeats_give_the_same_bits_and_bad_pages_stay_inside_the_cache():
    (place,) = TVM_GPU.values
    cache, table = tvm_fp8.KVCache(64, 16, 2, 128, "cuda"), np.arange(128, dtype="int32").reshape(2, 64) - 32
    k, q = normal((2, 1500, 2, 128), dtype=BF16), normal((2, 1, 8, 128), 1, BF16)
    cache.append(*map(place.put, (k, k, table * 2**20, np.int32([0, -5]))))
    cache.append(*map(place.put, (k, k, table, np.int32([0, 0]))))
    first, *others = (place.call(cache.attention, q, table, np.int32([1000, 2**31 - 1])) for _ in range(100))
    assert np.isfinite(first.astype("float32")).all() and all(x.tobytes() == first.tobytes() for x in others)


@pytest.mark.gpu
@pytest.mark.memcheck
def test_a_page_out_of_range_is_not_written_and_reads_as_zeros():
    (place,) = TVM_GPU.values
    cache, good, start = tvm_fp8.KVCache(3, 16, 1, 64, "cuda"), np.int32([[2, 0, 1]]), np.int32([0])
    q, k, v = (cases.exactly_quantized((1, n, 1, 64), at) for at, n in enumerate((1, 48, 48)))
    cache.append(*map(place.put, (k, v, good, start)))
    for page in (3, -1, 2**28, 2**31 - 1, -(2**31)):  # 2^28 pages of 16 would wrap around to the first
        cache.append(*map(place.put, (poison(k.shape, BF16),) * 2 + (np.full_like(good, page), start)))
        holed = [np.where((np.arange(48) // 16 == 1)[:, None, None], 0, x) for x in (k, v)]
        got = place.call(cache.attention, q, np.int32([[2, page, 1]]), np.int32([48]))
        assert_close(got, batched(q, *holed)[0], v, 0.05)
    assert_close(place.call(cache.attention, q, good, np.int32([48])), batched(q, k, v)[0], v, 0.05)


@pytest.mark.gpu
def test_one_graph_decodes_as_the_context_grows():
    pytest.importorskip("cuda.core")
    (place,) = TVM_GPU.values
    cache, table = tvm_fp8.KVCache(40, 16, 2, 128, "cuda"), place.put(np.int32([range(39, -1, -1)]))
    q, k, v = (cases.exactly_quantized((1, 600, heads, 128), at) for at, heads in enumerate((8, 2, 2)))

    def inputs(at):
        return [*(x[:, at : at + 1].copy() for x in (q, k, v)), np.int32([at]), np.int32([at + 1])]

    query, key, value, before, after = held = [*map(place.put, inputs(0))]
    with tvm_fp8.graph.capture() as graph:
        cache.append(key, value, table, before)
        out = cache.attention(query, table, after)
    got = []
    with graph.instantiate() as executable:
        for at in range(600):
            for tensor, x in zip(held, inputs(at), strict=True):
                tensor.copyfrom(x)
            executable.launch()
            got.append(place.get(out))
    assert_close(np.concatenate(got, 1), batched(q, k, v, causal=True)[0], v)


@pytest.mark.parametrize("place", [pytest.param(*NUMPY.values, marks=pytest.mark.exhaustive), TVM_GPU])
@pytest.mark.memcheck
def test_a_ragged_batch_from_pages(place):
    """A prompt, a sequence with no tokens at all, and a step of decoding; in float16, and a padded head."""
    cache, table = tvm_fp8.KVCache(15, 32, 2, 80, place.device), np.arange(15, dtype="int32").reshape(3, 5)
    q, k, v = (
        cases.exactly_quantized((n, heads, 80), at).astype("float16")
        for at, (n, heads) in enumerate([(141, 4), (210, 2), (210, 2)])
    )
    keys, queries = np.int32([0, 140, 140, 210]), np.int32([0, 140, 140, 141])
    cache.append(*map(place.put, (k, v, table, np.zeros(3, "int32"))), offsets=place.put(keys))
    got = place.call(cache.attention, q, table, np.diff(keys), offsets=queries, out=poison(q.shape))
    for rows, own in ((slice(140), slice(140)), (slice(140, 141), slice(140, 210))):
        assert_close(got[rows], reference(q[rows], k[own], v[own], causal=True)[0], v, 0.04)


@pytest.mark.parametrize(("tokens", "keys"), [(2**15, 2**15), (1, 2**17), (32, 2**17)])
def test_it_allocates_no_more_than_its_inputs_hold(tokens, keys):
    q, k = np.zeros((1, tokens, 4, 128), BF16), np.zeros((1, keys, 1, 128), BF16)
    out = np.empty_like(q)
    with rehearsal():
        tvm_fp8.attention(q, k, k, causal=True, out=out)  # planning allocates too
        tracemalloc.start()
        tvm_fp8.attention(q, k, k, causal=True, out=out)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert k.size < peak < q.nbytes + 2 * k.nbytes  # V's copy, at least


Q, K, ONE = np.ones((1, 4, 4, 64), E4M3), np.ones((1, 5, 2, 64), E4M3), np.int32([1])
NEW = np.ones((1, 20, 2, 64), BF16)


def cache():
    return tvm_fp8.KVCache(2, 16, 2, 64)


REFUSED = {
    r"must be \(batch, tokens, heads, d\)": lambda: tvm_fp8.attention(Q[0], K[0], K[0]),
    r"must both be \(batch, keys": lambda: tvm_fp8.attention(Q, K, K[:, :3]),
    "a multiple of the keys' 2": lambda: tvm_fp8.attention(Q[:, :, :3], K, K),
    "from 1 to 256": lambda: tvm_fp8.attention(*[np.ones((1, 1, 1, 512), E4M3)] * 3),
    r"\(1, 5, 2, 1\) for tokens": lambda: tvm_fp8.attention(Q, K, K, None, np.ones(5, "float32")),
    "leave `scale_q` out": lambda: tvm_fp8.attention(Q.astype(BF16), K, K, 2.0),
    "its own included": lambda: tvm_fp8.attention(Q, K, K, window=0),
    "`softcap` is -1": lambda: tvm_fp8.attention(Q, K, K, softcap=-1),
    "both `q_offsets` and `kv_offsets`": lambda: tvm_fp8.attention(Q[0], K[0], K[0], q_offsets=ONE),
    r"`sinks` has shape \(2,\)": lambda: tvm_fp8.attention(Q, K, K, sinks=np.ones(2, "float32")),
    "must make a TIR expression": lambda: tvm_fp8.attention(Q, K, K, score=lambda x: x),
    "the result cannot be int8": lambda: tvm_fp8.attention(Q, K, K, out_dtype="int8"),
    "a multiple of 16 for a page": lambda: tvm_fp8.KVCache(2, 8, 2, 64),
    '"cuda:1"': lambda: tvm_fp8.KVCache(2, 16, 2, 64, device="tpu"),
    "1 pages: widen it": lambda: cache().append(NEW, NEW, np.int32([[0]]), ONE),
    "but the cache has 2": lambda: cache().append(NEW, NEW, np.int32([[0, 2]]), ONE),
    r"must have shape \(1, 20, 2, 64\)": lambda: cache().append(NEW[..., :8], NEW, np.int32([[0, 1]]), ONE),
    "`lengths` is int64": lambda: cache().attention(Q, np.int32([[0]]), np.int64([4])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(tvm_fp8.Error, match=message):
        REFUSED[message]()
