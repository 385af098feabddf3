"""A 16-bit cache in plain Relax and TIR, which is called as `tvm_fp8.relax.KVCache` is.

It holds one sequence, whose pages are in order. Each step reads all of it, and masks what it may not see.
"""

import functools

from tvm import te, tirx, topi
from tvm.relax.frontend import nn
from tvm.script import tirx as T


class PlainCache(nn.Module):
    """Its parameters are the cache. So they keep their addresses, which a CUDA graph needs."""

    def __init__(self, pages, page_size, kv_heads, d, dtype):
        self.key_cache = nn.Parameter((kv_heads, d, pages * page_size), dtype)
        self.value_cache = nn.Parameter((kv_heads, pages * page_size, d), dtype)

    def forward(self, qkv, _page_table, lengths, rope):
        (kv_heads, d, capacity), tokens, dtype = self.key_cache.shape, qkv.shape[1], qkv.dtype
        caches, group = [self.key_cache, self.value_cache], qkv.shape[2] // kv_heads - 2
        keys, values, q = nn.op.tensor_ir_inplace_op(
            rope_and_append(kv_heads, group, d, capacity, dtype),
            "rope_and_append",
            [qkv, lengths, *rope, *caches],
            inplace_indices=[4, 5, -1],
            out=[*caches, nn.Tensor.placeholder((tokens, kv_heads, group, d), dtype)],
        )
        scores = nn.op.matmul(q, keys, out_dtype="float32")
        weights = nn.op.tensor_expr_op(
            lambda *args: causal_softmax(*args, d**-0.5, dtype), "causal_softmax", [scores, lengths]
        )
        return nn.op.matmul(weights, values)


def causal_softmax(scores, lengths, scale, dtype):
    def masked(token, head, member, key):
        seen = key <= lengths[0] - scores.shape[0] + token
        return tirx.Select(seen, scores[token, head, member, key] * scale, tirx.min_value("float32"))

    return topi.cast(topi.nn.softmax(te.compute(scores.shape, masked, "masked")), dtype)


@functools.cache
def rope_and_append(kv_heads, group, d, capacity, dtype):
    """Rotates Q and K, and puts K and V in the cache."""
    heads, half, tokens = kv_heads * group, d // 2, tirx.Var("tokens", "int64")

    def rotated(qkv, cos, sin, i, h, j):
        own, other = (qkv[0, i, h, at].astype("float32") for at in (j, (j + half) % d))
        turned = own * cos[0, i, j % half] + tirx.Select(j < half, -other, other) * sin[0, i, j % half]
        return turned.astype(dtype)

    @T.prim_func(private=True, s_tir=True)
    def kernel(
        qkv: T.Buffer((1, tokens, heads + 2 * kv_heads, d), dtype),
        lengths: T.Buffer((1,), "int32"),
        cos: T.Buffer((1, tokens, half), "float32"),
        sin: T.Buffer((1, tokens, half), "float32"),
        keys: T.Buffer((kv_heads, d, capacity), dtype),
        values: T.Buffer((kv_heads, capacity, d), dtype),
        q: T.Buffer((tokens, kv_heads, group, d), dtype),
    ):
        T.func_attr({"op_pattern": 8, "tirx.noalias": True})  # 8: Relax fuses nothing into it
        for indices in T.grid(tokens, heads + 2 * kv_heads, d):
            with T.sblock("rope"):
                i, h, j = T.axis.remap("SSS", indices)
                if h < heads:
                    q[i, h // group, h % group, j] = rotated(qkv, cos, sin, i, h, j)
                elif h < heads + kv_heads:
                    keys[h - heads, j, lengths[0] - tokens + i] = rotated(qkv, cos, sin, i, h, j)
                else:
                    values[h - heads - kv_heads, lengths[0] - tokens + i, j] = qkv[0, i, h, j]

    return kernel
