"""Small torch models, and FP8 arithmetic in torch's own float64."""

import pytest
import torch
from torch import nn

import tvm_fp8

fp8 = tvm_fp8.torch
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
WIDTH = 256  # one width and few row counts, so that the tests share their kernels

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class MLP(nn.Module):
    def __init__(self, activation=nn.SiLU, factor=None):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.act_fn, self.factor = activation(), factor

    def forward(self, x):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y * self.factor if self.factor else y


def small_model():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), MLP()).eval()


def tiny_config(kind, **fields):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64, "pad_token_id": 0}
    experts = {
        "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128},
        "mixtral": {"num_local_experts": 4, "intermediate_size": 128},
        "granitemoe": {"num_local_experts": 4, "intermediate_size": 128},
        "gpt_oss": {"num_local_experts": 4},
    }
    sizes |= experts[kind] | {"num_experts_per_tok": 2} if kind in experts else {}
    return pytest.importorskip("transformers").AutoConfig.for_model(kind, **sizes | fields)


def tiny(kind, **fields):
    models = pytest.importorskip("transformers").AutoModelForCausalLM
    return models.from_config(tiny_config(kind, **fields)).eval().requires_grad_(False)


def widened(q, scale, block=(128, 128)):
    """An axis of `scale` has one value, one an element, or one a block."""
    scale = scale.double().reshape(-1, 1) if scale.ndim < 2 else scale.double()
    for axis in (-2, -1):
        if scale.shape[axis] not in (1, q.shape[axis]):
            scale = scale.repeat_interleave(block[axis], axis).narrow(axis, 0, q.shape[axis])
    return q.double() * scale


def rounded(x, width):
    """What quantizing to e4m3 in blocks of 1 by `width` leaves of `x`."""
    blocks = x.float().unflatten(-1, (-1, width))
    scale = (blocks.abs().amax(-1, keepdim=True).double() / 448).float()
    return ((blocks / scale).to(E4M3).double() * scale).flatten(-2)


def codes(*shape):
    return torch.randint(-3, 4, shape).to(E4M3)


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-3, 2, shape)


def exact_input(rows, k=WIDTH):
    """Every block of 32 holds 448, so that no quantization changes it."""
    x = torch.randint(-4, 5, (rows, k)).float()
    x[:, ::32] = 448
    return x


def assert_near(result, expected, tolerance):
    assert result.shape == expected.shape
    assert (result.double() - expected).abs().max() <= tolerance * expected.abs().max()


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    for key, value in expected.items():
        assert state[key].dtype == value.dtype and torch.equal(state[key].double(), value.double()), key
