"""Calls of attention, each checked against float64. The CPU, the simulator and the GPU run the same ones."""

from itertools import pairwise

import numpy as np

import tvm_fp8
from tests.support.attention_oracle import assert_close, batched, normal, reference
from tests.support.gemm_oracle import E4M3, E5M2, poison

BF16 = "bfloat16"


def dense(
    place, tokens, keys, heads=(4, 2), d=64, batch=2, scale_shape=None, dtype=E4M3, lse=True, **options
):
    q, k, v = (
        normal((batch, n, h, d), at, dtype)
        for at, (n, h) in enumerate([(tokens, heads[0]), *[(keys, heads[1])] * 2])
    )
    scales, wide = [None] * 3, [q, k, v]
    for at, x in enumerate(wide if scale_shape else ()):
        scale = np.random.default_rng(at).uniform(0.3, 1.5, scale_shape(*x.shape[:3])).astype("float32")
        scales[at] = scale[:, 0, :, 0] if scale.ndim == 4 and scale.shape[1] == 1 else scale
        wide[at] = x.astype("float64") * scale
    out = poison(q.shape, BF16)
    got = place.call(tvm_fp8.attention, q, k, v, *scales, **options, return_lse=lse, out=out)
    expected, expected_lse = batched(*wide, **options)
    assert_close(got[0] if lse else got, expected, wide[2])
    if lse:
        np.testing.assert_allclose(got[1], expected_lse, rtol=2e-3, atol=2e-3)


def ragged(place, queries=(0, 130, 130, 131, 140), keys=(3, 150, 160, 160, 420), **options):
    """The second sequence has no queries and the third no keys. The keys of no sequence are NaN."""
    q, k, v = normal((143, 2, 64)), normal((423, 1, 64), 1), normal((423, 1, 64), 2)
    k[:3] = k[420:] = v[:3] = v[420:] = np.nan
    scale = np.float32([[1], [2], [4], [0.5]])
    offsets = {"q_offsets": np.int32(queries), "kv_offsets": np.int32(keys)}
    got = place.call(tvm_fp8.attention, q, k, v, None, None, scale, **offsets, **options, out=poison(q.shape))
    for rows, columns, by in zip(pairwise(queries), pairwise(keys), scale, strict=True):
        own = v[slice(*columns)].astype("float64") * by
        assert_close(
            got[slice(*rows)], reference(q[slice(*rows)], k[slice(*columns)], own, **options)[0], own
        )
    assert np.isnan(got[queries[-1] :]).all()


def exactly_quantized(shape, seed):
    """e4m3's values, with 448 among them, times a power of two: a token's scale leaves them exact."""
    random = np.random.default_rng([seed, *shape])
    x = (normal(shape, seed, "float32") * 128).clip(-448, 448).astype(E4M3).astype("float32")
    x[..., 0] = 448 * random.choice([-1, 1], shape[:-1])
    return (x * 2.0 ** random.integers(-8, -5, (*shape[:-1], 1))).astype(BF16)


def paged(place, page_size, lengths, tokens, heads=(4, 2), d=64, **options):
    """Pages in a random order, which held NaN before. Each sequence's last `tokens` are its queries."""
    batch, width = len(lengths), -(-max(lengths) // page_size) + 1
    cache = tvm_fp8.KVCache(batch * width, page_size, heads[1], d, device=place.device)
    table = np.random.default_rng(0).permutation(batch * width).astype("int32").reshape(batch, width)
    stale = poison((batch, width * page_size, heads[1], d), BF16)
    cache.append(*map(place.put, (stale, stale, table, np.zeros(batch, "int32"))))
    k, v = (
        [exactly_quantized((n, heads[1], d), 2 * b + at) for b, n in enumerate(lengths)] for at in range(2)
    )
    before = np.int32(lengths) - tokens
    old = [np.concatenate([x[:n] for x, n in zip(each, before, strict=True)]) for each in (k, v)]
    offsets = place.put(np.cumsum([0, *before], dtype="int32"))
    cache.append(*map(place.put, (*old, table, np.zeros(batch, "int32"))), offsets=offsets)
    cache.append(
        *map(place.put, (*(np.stack([x[-tokens:] for x in each]) for each in (k, v)), table, before))
    )
    for row, n in zip(table, lengths, strict=True):  # no page
        row[-(-n // page_size) :] = 2**31 - 1 if n % 2 else -7
    q = exactly_quantized((batch, tokens, heads[0], d), 9)
    got, lse = place.call(
        cache.attention, q, table, np.int32(lengths), **options, return_lse=True, out=poison(q.shape)
    )
    for b in range(batch):
        expected, expected_lse = reference(q[b], k[b], v[b], **{"causal": True, **options})
        assert_close(got[b], expected, v[b])
        np.testing.assert_allclose(lse[b], expected_lse, rtol=5e-3, atol=5e-3)


CASES = {
    "causal": lambda place: dense(place, 150, 270, (2, 1), 128, 1, causal=True),
    "more_queries_than_keys": lambda place: dense(place, 140, 70, causal=True, scale_shape=lambda *_: ()),
    "scales_of_heads": lambda place: dense(
        place, 70, 130, dtype=E5M2, scale_shape=lambda b, _, h: (b, 1, h, 1)
    ),
    "scales_of_tokens": lambda place: dense(place, 70, 130, d=48, scale_shape=lambda *shape: (*shape, 1)),
    "window_cap_and_sinks": lambda place: dense(
        place, 200, 450, (2, 2), batch=1, window=140, softcap=1.5, sinks=np.float32([4, -np.inf])
    ),
    # With no log-sum-exp to give, Hopper sums the probabilities on its tensor cores.
    "summed_by_ones": lambda place: dense(
        place, 150, 300, (2, 1), 128, 1, lse=False, causal=True, sinks=np.float32([4, -np.inf])
    ),
    "long_steps": lambda place: dense(place, 1030, 200, (1, 1), batch=1, dtype=E5M2, lse=False),
    "three_warpgroups": lambda place: dense(place, 8200, 200, (1, 1), batch=1, lse=False),
    "many_rows_from_pages": lambda place: paged(place, 64, [1100], 1030, (1, 1)),
    # With heads of 128, the loop is skewed although there are scales by token.
    "skewed_from_pages": lambda place: paged(place, 16, [150, 530], 140, (1, 1), 128, window=300),
    "skewed_scales_of_tokens": lambda place: dense(
        place, 140, 400, (1, 1), 128, 1, softcap=20.0, scale_shape=lambda *shape: (*shape, 1)
    ),
    "wide_heads_from_pages": lambda place: paged(place, 128, [200], 140, (1, 1), 256),
    "wide_heads": lambda place: dense(place, 130, 140, (1, 1), 256, 1, softmax_scale=-0.05),
    "split": lambda place: dense(place, 3, 1100, batch=1, causal=True, sinks=np.float32([4, 5, 6, 7])),
    "ragged": lambda place: ragged(place, causal=True),
    "decode_from_small_pages": lambda place: paged(place, 16, [1, 150, 530], 1, d=128),
    "chunk_from_large_pages": lambda place: paged(place, 192, [70, 301], 70, window=200),
}
