"""Rotary embedding, the cache and attention: all that a layer does between its QKV and output projections.

It is plain Relax and TIR on a 16-bit cache. Each step reads the whole cache and masks what it may not see, so
no shape depends on the position, and one CUDA graph serves every step.
"""

import functools

from tvm import te, tirx, topi
from tvm.relax.frontend import nn
from tvm.script import tirx as T


class CachedAttention(nn.Module):
    """Its parameters are the cache. So they keep their addresses, which a CUDA graph needs."""

    def __init__(self, heads, kv_heads, d, capacity, dtype):
        self.group = heads // kv_heads
        self.key_cache = nn.Parameter((kv_heads, d, capacity), dtype)
        self.value_cache = nn.Parameter((kv_heads, capacity, d), dtype)

    def forward(self, qkv, positions, frequencies):
        """From (tokens, (heads + 2 * kv_heads) * d) to (tokens, heads * d)."""
        (kv_heads, d, capacity), tokens, dtype = self.key_cache.shape, qkv.shape[0], qkv.dtype
        caches = [self.key_cache, self.value_cache]
        keys, values, q = nn.op.tensor_ir_inplace_op(
            rope_and_append(kv_heads, self.group, d, capacity, dtype),
            "rope_and_append",
            [qkv, positions, frequencies, *caches],
            inplace_indices=[3, 4, -1],
            out=[*caches, nn.Tensor.placeholder((tokens, kv_heads, self.group, d), dtype)],
        )
        scores = nn.op.matmul(q, keys, out_dtype="float32")
        weights = nn.op.tensor_expr_op(
            lambda *args: causal_softmax(*args, d**-0.5, dtype), "causal_softmax", [scores, positions]
        )
        return nn.op.reshape(nn.op.matmul(weights, values), (tokens, kv_heads * self.group * d))


def causal_softmax(scores, positions, scale, dtype):
    def masked(token, head, member, key):
        seen = key <= positions[token]
        return tirx.Select(seen, scores[token, head, member, key] * scale, tirx.min_value("float32"))

    return topi.cast(topi.nn.softmax(te.compute(scores.shape, masked, "masked")), dtype)


@functools.cache
def rope_and_append(kv_heads, group, d, capacity, dtype):
    """Rotates Q and K, and puts K and V in the cache."""
    heads, half, tokens = kv_heads * group, d // 2, tirx.Var("tokens", "int64")

    def rotated(qkv, positions, frequencies, i, h, j):
        angle = positions[i].astype("float32") * frequencies[j % half]
        own, other = (qkv[i, h * d + at].astype("float32") for at in (j, (j + half) % d))
        return (own * tirx.cos(angle) + tirx.Select(j < half, -other, other) * tirx.sin(angle)).astype(dtype)

    @T.prim_func(private=True, s_tir=True)
    def kernel(
        qkv: T.Buffer((tokens, (heads + 2 * kv_heads) * d), dtype),
        positions: T.Buffer((tokens,), "int32"),
        frequencies: T.Buffer((half,), "float32"),
        keys: T.Buffer((kv_heads, d, capacity), dtype),
        values: T.Buffer((kv_heads, capacity, d), dtype),
        q: T.Buffer((tokens, kv_heads, group, d), dtype),
    ):
        T.func_attr({"op_pattern": 8, "tirx.noalias": True})  # 8: Relax fuses nothing into it
        for indices in T.grid(tokens, heads + 2 * kv_heads, d):
            with T.sblock("rope"):
                i, h, j = T.axis.remap("SSS", indices)
                if h < heads:
                    q[i, h // group, h % group, j] = rotated(qkv, positions, frequencies, i, h, j)
                elif h < heads + kv_heads:
                    keys[h - heads, j, positions[i]] = rotated(qkv, positions, frequencies, i, h, j)
                else:
                    values[h - heads - kv_heads, positions[i], j] = qkv[i, h * d + j]

    return kernel
