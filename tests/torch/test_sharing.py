"""Layers that read one input quantize it once, and never use values that have gone stale."""

# ruff: noqa: E402
import pytest

torch = pytest.importorskip("torch")

from tests.support.torch_models import (
    WIDTH,
    fp8,
    nn,
    on_each_device,
)

pytestmark = pytest.mark.usefixtures("inference")


class Attention(nn.Module):
    def __init__(self, between=lambda x: None):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.between = between

    def forward(self, x):
        q = self.q(x)
        self.between(x)
        return torch.stack([q, self.k(x), self.v(x)])


def one_by_one(model, *inputs):
    return torch.stack([layer(x) for layer, x in zip(model.children(), inputs, strict=True)])


@on_each_device
@pytest.mark.parametrize("way", ["eager", "gradients", "compiled"])
def test_one_input_is_quantized_once(device, way, launches):
    model = fp8.convert(Attention().to(device))
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if way == "compiled" else model
    x = torch.empty(2, 5, WIDTH, device=device, requires_grad=way == "gradients")
    for _ in range(2):
        x.data.normal_()  # which torch does not count as a write
        expected = one_by_one(model, x, x, x)
        launches.clear()
        with torch.set_grad_enabled(way == "gradients"):
            assert torch.equal(run(x), expected)
        assert launches == ["quantize_func"] + ["gemm_func"] * 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_write_between_the_layers_is_seen(mode, compiled):
    model = fp8.convert(Attention(lambda x: x[0].neg_()))
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with mode():
        x = torch.randn(10, WIDTH)
        before = x.clone()
        assert torch.equal(run(x), one_by_one(model, before, x, x))


def test_nothing_is_kept_after_the_parents_call_even_if_it_raises():
    model, x = fp8.convert(Attention(lambda _: 1 / 0)), torch.randn(10, WIDTH)
    with pytest.raises(ZeroDivisionError):
        model(x)
    before = model.k(x)
    x.numpy()[...] *= -1
    assert torch.equal(model.k(x), -before)


def test_layers_with_other_blocks_do_not_share():
    model, x = fp8.convert(fp8.convert(Attention(), skip="k"), (1, -1)), torch.randn(10, WIDTH)
    assert torch.equal(model(x), one_by_one(model, x, x, x))


@pytest.mark.gpu
def test_a_graph_captures_the_shared_quantization():
    model, x, graph = fp8.convert(Attention().cuda()), torch.randn(10, WIDTH).cuda(), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, one_by_one(model, x, x, x))
