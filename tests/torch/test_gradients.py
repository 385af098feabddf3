"""Gradients through frozen layers, against autograd on their weights in float64."""

# ruff: noqa: E402
import pytest

import tvm_fp8

torch = pytest.importorskip("torch")

from tests.support.torch_models import (
    E4M3,
    MLP,
    WIDTH,
    assert_near,
    fp8,
    nn,
    on_each_device,
    rounded,
    small_model,
    widened,
)

pytestmark = pytest.mark.usefixtures("inference")


def gradient(function, x, upstream):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, upstream.to(x.dtype))[0]


@on_each_device
@pytest.mark.parametrize("block", [(128, 128), (1, -1), None])
def test_a_layer_passes_gradients_to_its_input_and_its_bias(device, block):
    layer = fp8.convert(nn.Linear(WIDTH, WIDTH, device=device), block)
    assert not any(x.requires_grad for x in layer.parameters())
    x, upstream = torch.randn(2, 2, 5, WIDTH, device=device)
    assert_near(gradient(layer, x, upstream), upstream.double() @ widened(layer.weight, layer.scale), 1e-5)
    with torch.enable_grad():
        layer.bias.requires_grad_()
        layer(x).backward(upstream)
    assert_near(layer.bias.grad, upstream.double().sum((0, 1)), 1e-5)


@on_each_device
@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_mlp_passes_gradients(device, compiled):
    model, exact = fp8.convert(nn.Sequential(MLP()).to(device)), MLP().to(device).double()
    for ours, layer in zip(model[0].children(), exact.children(), strict=False):
        layer.weight.copy_(widened(ours.weight, ours.scale))
    x, upstream = torch.randn(2, 10, WIDTH, device=device) * 4
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    assert_near(gradient(run, x, upstream), gradient(exact, rounded(x, 128), upstream), 2e-3)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(WIDTH, 8, bias=False), nn.Linear(8, WIDTH, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def test_lora_trains_beneath_frozen_layers():
    model, x = fp8.convert(small_model()).requires_grad_(False), torch.randn(10, WIDTH)
    target = model(x).roll(1, 0)
    model[0], model[2].gate_proj = LoRA(model[0]), LoRA(model[2].gate_proj)
    optimizer, losses = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.01), []
    with torch.enable_grad():
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(nn.functional.mse_loss(model(x), target))
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < 0.3 * losses[0]
    assert model[0].b.weight.any() and model[2].gate_proj.b.weight.any()


def test_no_other_gradient_is_dropped_in_silence():
    layer, x = fp8.convert(nn.Linear(WIDTH, WIDTH)), torch.randn(10, WIDTH, requires_grad=True)
    with torch.enable_grad():
        for y in (torch.ops.tvm_fp8.quantize(x, E4M3, (1, 128))[1], layer.requires_grad_()(x)):
            with pytest.raises(tvm_fp8.Error, match="train the float model"):
                y.sum().backward()
