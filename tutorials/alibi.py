"""FP8 attention with scores of your own: ALiBi, which lowers each by its key's distance. Also from pages."""

import numpy as np
import tvm
from tvm import tirx

import tvm_fp8

TOKENS, HEADS, D = 160, 4, 64
device = tvm.cuda() if tvm.cuda().exist else tvm.cpu()


# 1. This is all that changes. It is traced once, and its expression becomes a line of the kernel.
def alibi(score, head, position, key):
    slope = tirx.exp2((head + 1).astype("float32") * (-8 / HEADS))
    return score + slope * (key - position).astype("float32")


def on_device(*arrays):
    return [tvm.runtime.tensor(np.ascontiguousarray(x), device) for x in arrays]


def error(got, expected):
    return np.linalg.norm(got.numpy().astype("float64") - expected) / np.linalg.norm(expected)


q, k, v = np.random.default_rng(0).standard_normal((3, 1, TOKENS, HEADS, D)).astype("float8_e4m3fn")
out = tvm_fp8.attention(*on_device(q, k, v), causal=True, score=alibi)

distance = np.arange(TOKENS) - np.arange(TOKENS)[:, None]
slopes = 2.0 ** (-8 / HEADS * np.arange(1, HEADS + 1))[:, None, None]
scores = np.einsum("bihd,bjhd->bhij", q.astype("float64"), k.astype("float64")) / D**0.5 + slopes * distance
weights = np.where(distance <= 0, np.exp(scores), 0)
expected = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v.astype("float64"))
print(f"Prefill is {error(out, expected):.1%} from float64.")
assert error(out, expected) < 0.03

# 2. The last token again, from pages. The cache quantizes its keys and values anew, which adds to the error.
cache = tvm_fp8.KVCache(pages=16, page_size=16, kv_heads=HEADS, d=D, device=device)
table, empty, full = on_device(np.arange(15, 5, -1, "int32")[None], np.int32([0]), np.int32([TOKENS]))
cache.append(*on_device(k.astype("bfloat16"), v.astype("bfloat16")), table, empty)
last = cache.attention(*on_device(q[:, -1:]), table, full, score=alibi)
print(f"A decode step is {error(last, expected[:, -1:]):.1%} from it.")
assert error(last, expected[:, -1:]) < 0.08
