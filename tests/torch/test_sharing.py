"""Layers that read one input quantize it once, and never use values that have gone stale."""

# ruff: noqa: E402
import pytest

torch = pytest.importorskip("torch")

import tvm_fp8
from tests.support.torch_models import (
    WIDTH,
    assert_near,
    fp8,
    nn,
    on_each_device,
    rounded,
    widened,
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


@on_each_device
@pytest.mark.parametrize("way", ["eager", "compiled", "dynamic"])
def test_few_rows_are_not_quantized(device, way, launches):
    model = fp8.convert(Attention().to(device))
    options = {"fullgraph": True, "backend": "aot_eager", "dynamic": way == "dynamic"}
    torch.compiler.reset()
    run = model if way == "eager" else torch.compile(model, **options)
    weights = torch.stack([widened(x.weight, x.scale) for x in model.children()])
    for rows in (16, 17):
        x = torch.randn(rows, WIDTH, dtype=torch.float16, device=device)
        launches.clear()
        assert_near(run(x), (x.double() if rows == 16 else rounded(x, 128)) @ weights.mT, 2e-3)
        quantizes = rows == 17 or way == "dynamic"
        assert launches == (["quantize_func"] if quantizes else []) + ["gemm_func"] * 3


@pytest.mark.parametrize("rows", [1, 100])
def test_warming_compiles_for_few_rows_and_for_many(monkeypatch, rows):
    layer, wanted = fp8.convert(nn.Linear(WIDTH, WIDTH)), []
    monkeypatch.setattr("tvm_fp8.runtime.precompile.compile_all", wanted.extend)
    tvm_fp8.warm(layer, torch.zeros(rows, WIDTH, dtype=torch.bfloat16))
    assert {getattr(x.arguments[0], "a_dtype", None) for x, _ in wanted} == {
        None,
        "bfloat16",
        "float8_e4m3fn",
    }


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


def test_layers_that_are_alike_share_their_compiled_code():
    graphs, layers = [], fp8.convert(nn.ModuleList(nn.Sequential(Attention()) for _ in range(3)))
    torch.compiler.reset()
    compiled = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    for layer in layers:
        compiled(layer)(torch.ones(20, WIDTH))
    assert len(graphs) == 1
