"""Attention in float64, and FP8 inputs for it."""

import numpy as np

from tests.support.gemm_oracle import E4M3


def normal(shape, seed=0, dtype=E4M3, mean=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) + mean).astype(dtype)


def reference(q, k, v, causal=False, window=None, softmax_scale=None, softcap=None, sinks=None, bias=None):
    """(the result, the log-sum-exp) of one sequence: (tokens, heads, d), and (heads, tokens)."""
    (tokens, heads, d), keys = q.shape, len(k)
    q, k, v = (x.astype("float64").repeat(heads // x.shape[1], 1).swapaxes(0, 1) for x in (q, k, v))
    scores = q @ k.swapaxes(1, 2) * (d**-0.5 if softmax_scale is None else softmax_scale)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    position, key = np.arange(tokens)[:, None] + keys - tokens, np.arange(keys)
    scores = scores + (0 if bias is None else bias(np.arange(heads)[:, None, None], position, key))
    if causal or window:
        scores = np.where((key <= position) & (key > position - (window or keys + tokens)), scores, -np.inf)
    sink = np.broadcast_to(-np.inf if sinks is None else sinks[:, None, None], (heads, tokens, 1))
    lse = np.logaddexp.reduce(np.concatenate([scores, sink], -1), -1)
    return (np.exp(scores - np.where(np.isinf(lse), 0, lse)[..., None]) @ v).swapaxes(0, 1), lse


def batched(q, k, v, **options):
    results = [reference(*one, **options) for one in zip(q, k, v, strict=True)]
    return tuple(map(np.stack, zip(*results, strict=True)))


def assert_close(got, expected, values, tolerance=0.03):
    """Rounding a probability to e4m3 moves it by at most a sixteenth, which bounds each element's error."""
    got, largest = got.astype("float64"), abs(values.astype("float64")).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=2**-7, atol=largest / 16)
    assert ((got == 0) | (expected != 0)).all()
    assert np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected)
