"""Experts as grouped GEMMs, against transformers' own loop over them in float64."""

# ruff: noqa: E402
import copy

import pytest

torch = pytest.importorskip("torch")

from tests.support.torch_models import (
    WIDTH,
    assert_near,
    assert_same_state,
    fp8,
    nn,
    on_each_device,
    rounded,
    tiny,
    widened,
)

pytestmark = pytest.mark.usefixtures("inference")


def pair(kind, block=(128, 128), device="cpu", **fields):
    """Our experts, and transformers' with the same weights."""
    mlp = tiny(kind, **fields).model.layers[0].mlp.to(device)
    mlp.experts.config._experts_implementation = "eager"
    for x in mlp.parameters():
        x.normal_(std=0.1)
    exact = copy.deepcopy(mlp.experts).double()
    ours = fp8.convert(mlp, block).experts
    for name in ("gate_up_proj", "down_proj"):
        weight = widened(getattr(ours, name), getattr(ours, f"{name}_scale_inv"))
        assert_near(weight, getattr(exact, name), 2**-4)
        getattr(exact, name).copy_(weight)
    return ours, exact


def routing(tokens, device="cpu"):
    """Expert 2 gets no token."""
    index = torch.tensor([0, 1, 3])[torch.rand(tokens, 3).argsort(1)[:, :2]]
    return torch.randn(tokens, WIDTH).to(device), index.to(device), torch.rand(tokens, 2).to(device)


@on_each_device
@pytest.mark.parametrize(
    ("kind", "block"),
    [("qwen3_moe", (128, 128)), ("qwen3_moe", None), ("gpt_oss", (128, 128)), ("gpt_oss", (1, -1))],
)
def test_experts_give_transformers_values(device, kind, block):
    ours, exact = pair(kind, block, device)
    for tokens in (7, 1):
        x, index, factors = routing(tokens, device)
        assert_near(ours(x, index, factors), exact(x.double(), index, factors.double()), 0.08)
    assert ours(x[:0], index[:0], factors[:0]).shape == (0, WIDTH)


@on_each_device
def test_each_token_meets_its_own_experts_exactly(device):
    ours, _ = pair("qwen3_moe", device=device)
    x, index, factors = routing(7, device)
    index[3, 1] = 4  # no expert, as in expert parallelism
    gate_up = widened(ours.gate_up_proj, ours.gate_up_proj_scale_inv)[index.clamp(max=3)]
    down = widened(ours.down_proj, ours.down_proj_scale_inv)[index.clamp(max=3)]
    gate, up = torch.einsum("tk,tenk->ten", rounded(x, 128), gate_up).chunk(2, -1)
    hidden = rounded(nn.functional.silu(gate) * up, 128)
    expected = torch.einsum("tek,tenk,te->tn", hidden, down, factors.double() * (index < 4))
    assert_near(ours(x, index, factors), expected, 1e-5 if device == "cpu" else 0.02)


@on_each_device
@pytest.mark.parametrize(("width", "fused"), [(128, True), (384, True), (192, False)])
def test_in_inference_the_gate_also_quantizes(device, launches, width, fused):
    ours, _ = pair("qwen3_moe", device=device, moe_intermediate_size=width)
    x, index, factors = routing(7, device)
    with torch.enable_grad():
        step_by_step = ours(x, index, factors)
    launches.clear()
    assert_near(ours(x.T.contiguous().T, index, factors), step_by_step, 1e-5 if device == "cpu" else 0.02)
    assert launches.count("quantize_func") == (1 if fused else 2)


def test_experts_keep_an_activation_other_than_silu():
    ours, exact = pair("qwen3_moe", hidden_act="relu")
    x, index, factors = routing(7)
    assert_near(ours(x, index, factors), exact(x.double(), index, factors.double()), 0.08)


def test_experts_pass_gradients():
    ours, exact = pair("gpt_oss")
    x, index, factors = routing(7)
    upstream, found = torch.randn(7, WIDTH), []
    for experts, dtype in (ours, torch.float32), (exact, torch.float64):
        inputs = [value.to(dtype).requires_grad_() for value in (rounded(x, 128), factors.clone())]
        wanted = [
            *inputs,
            experts.gate_up_proj_bias.requires_grad_(),
            experts.down_proj_bias.requires_grad_(),
        ]
        with torch.enable_grad():
            found.append(
                torch.autograd.grad(experts(inputs[0], index, inputs[1]), wanted, upstream.to(dtype))
            )
    for result, expected, tolerance in zip(*found, (1e-4, 0.08, 1e-4, 1e-4), strict=True):
        assert_near(result, expected, tolerance)


@on_each_device
def test_routing_reads_nothing_on_the_host(device):
    """A whole graph can be traced only if no shape or branch depends on the values."""
    ours, _ = pair("qwen3_moe", device=device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (7, 5):
        inputs = routing(tokens, device)
        assert_near(compiled(*inputs), ours(*inputs), 0.05 if device == "cuda" else 1e-5)
    assert ours.to("meta")(*routing(7, "meta")).shape == (7, WIDTH)


@pytest.mark.gpu
def test_experts_replay_in_a_graph_with_other_routing():
    (ours, _), inputs, graph = pair("qwen3_moe", device="cuda"), routing(7, "cuda"), torch.cuda.CUDAGraph()
    ours(*inputs)
    with torch.cuda.graph(graph):
        y = ours(*inputs)
    for old, new in zip(inputs, routing(7), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(y, ours(*inputs))


def test_a_converted_mixture_is_smaller_and_keeps_its_fp8_through_casts_and_copies():
    model, tokens = tiny("qwen3_moe"), torch.arange(7)[None]
    size, expected = sum(x.nbytes for x in model.model.layers.state_dict().values()), model(tokens).logits
    fp8.convert(model)
    assert sum(x.nbytes for x in model.model.layers.state_dict().values()) < 0.26 * size
    assert_near(copy.deepcopy(model)(tokens).logits, expected, 0.1)
    before = copy.deepcopy(model.model.layers[0].mlp.experts.state_dict())
    assert_same_state(model.bfloat16().model.layers[0].mlp.experts.state_dict(), before)


def test_experts_see_weights_and_scales_that_are_updated_in_place():
    (ours, _), (other, _), inputs = pair("qwen3_moe"), pair("qwen3_moe"), routing(7)
    before = ours(*inputs)
    for key, value in ours.state_dict().items():
        value.copy_(other.state_dict()[key])
    assert torch.equal(ours(*inputs), other(*inputs)) and not torch.equal(before, other(*inputs))


def test_experts_can_be_skipped():
    assert fp8.convert(tiny("qwen3_moe"), skip="experts").model.layers[0].mlp.experts.down_proj.itemsize == 4
