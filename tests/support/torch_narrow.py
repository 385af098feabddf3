"""Narrow checkpoints, written a value at a time from their makers' definitions.

Each function gives (the tensors of a layer, by their names within it; its weight, in float64; the config).
Scales are powers of two, so that products with small integers are exact.
"""

import ml_dtypes
import numpy as np
import torch

E4M3 = torch.float8_e4m3fn


def words(values, bits, order=None):
    """Unsigned fields along the last axis in int32, lowest first. `order` names the value in each field."""
    each = 32 // bits
    values = np.pad(np.asarray(values, np.uint32), [(0, 0), (0, -values.shape[1] % each)])
    result = np.zeros((len(values), values.shape[1] // each), np.uint32)
    for field, at in enumerate(order or range(each)):
        result |= values[:, at::each] << np.uint32(field * bits)
    return torch.from_numpy(result.view(np.int32))


def scales(*shape):
    return 2.0 ** torch.randint(-6, -3, shape)


def integers(n, k, bits, group, zeros, shuffled):
    """Unsigned values and zero points, scales, each column's group, and the weight."""
    index = torch.arange(k) // (group if group > 0 else k)
    count, index = int(index[-1]) + 1, index[torch.randperm(k)] if shuffled else index
    q, scale = torch.randint(2**bits, (n, k)), scales(n, count)
    zero = torch.randint(2**bits, (n, count)) if zeros else torch.full((n, count), 2 ** (bits - 1))
    return q, zero, scale, index, (q - zero[:, index]) * scale[:, index].double()


def compressed(n, k, bits=4, group=128, zeros=False, shuffled=False, packed=True):
    q, zero, scale, index, weight = integers(n, k, bits, group, zeros, shuffled)
    state = {"weight_scale": scale.bfloat16()} | ({"weight_g_idx": index.int()} if shuffled else {})
    if packed:
        state |= {"weight_packed": words(q, bits), "weight_shape": torch.tensor([n, k])}
        state |= {"weight_zero_point": words(zero.T, bits).T.contiguous()} if zeros else {}
    else:
        state |= {"weight": (q - 128).to(torch.int8), "weight_zero_point": (zero - 128).to(torch.int8)}
    return state, weight, _compressed_config(type="int", num_bits=bits, group_size=group, symmetric=not zeros)


def gptq(n, k, bits=4, group=128, zeros=False, shuffled=False, layout="gptq"):
    q, zero, scale, index, weight = integers(n, k, bits, group, zeros, shuffled)
    ones = words(np.ones((1, 32 // bits)), bits) if layout == "gptq" else 0
    state = {"qweight": words(q, bits).T.contiguous(), "qzeros": words(zero.T, bits) - ones}
    state |= {"scales": scale.T.half().contiguous(), "g_idx": index.int()}
    config = {"bits": bits, "group_size": group, "desc_act": shuffled, "checkpoint_format": layout}
    return state, weight, {"quant_method": "gptq", **config}


def awq(n, k, group=128):
    q, zero, scale, _, weight = integers(n, k, 4, group, True, False)
    state = {name: words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for name, x in (("qweight", q), ("qzeros", zero))}
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return state | {"scales": scale.T.half().contiguous()}, weight, config


def fp4(n, k, group):
    codes, scale = torch.randint(16, (n, k), dtype=torch.uint8), scales(n, k // group)
    values = torch.from_numpy(codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float64))
    return codes[:, ::2] | codes[:, 1::2] << 4, scale, values * scale.repeat_interleave(group, 1)


def nvfp4(n, k, maker="modelopt"):
    (q, scale, weight), whole = fp4(n, k, 16), 2.0 ** torch.randint(1, 4, ())
    state = {"weight_scale": scale.to(E4M3)}
    if maker == "modelopt":
        state |= {"weight": q, "weight_scale_2": 1 / whole, "input_scale": torch.ones(())}
        return state, weight / whole, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    state |= {"weight_packed": q, "weight_global_scale": whole[None], "input_global_scale": torch.ones(1)}
    return state, weight / whole, _compressed_config(type="float", num_bits=4, group_size=16)


def mxfp4(n, k):
    q, scale, weight = fp4(n, k, 32)
    state = {"weight_packed": q, "weight_scale": (scale.log2() + 127).to(torch.uint8)}
    return state, weight, _compressed_config(type="float", num_bits=4, group_size=32)


def _compressed_config(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}
