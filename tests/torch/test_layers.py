"""`convert` and its layers, against torch's own arithmetic in float64."""

# ruff: noqa: E402
import copy
import io

import pytest

import tvm_fp8

torch = pytest.importorskip("torch")

from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx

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


@on_each_device
@pytest.mark.parametrize("block", [(128, 128), (1, -1), None])
def test_linear(device, block):
    layer, x = nn.Linear(WIDTH, WIDTH, device=device), torch.randn(2, 5, WIDTH, device=device)
    ours = fp8.Linear.from_float(layer, block)
    weight = widened(ours.weight, ours.scale)
    assert_near(weight, layer.weight, 2**-4)
    assert_near(ours(x), rounded(x, 128 if block == (128, 128) else WIDTH) @ weight.T + layer.bias, 2e-3)
    assert ours(x[:0]).shape == (0, 5, WIDTH)
    assert torch.equal(ours(x[1, 2]), ours(x)[1, 2])


@pytest.mark.parametrize("block", [None, [1, -1], [1, 128], [128, 128]])
def test_the_ops_tell_the_compiler_the_truth(block):
    checks = ("test_schema", "test_faketensor")
    x = torch.randn(10, WIDTH)
    torch.library.opcheck(torch.ops.tvm_fp8.quantize, (x, E4M3, block), test_utils=checks)


@on_each_device
def test_a_model_compiles_whole_for_any_batch(device):
    model = fp8.convert(small_model().to(device))

    def function(x):
        q, scale = torch.ops.tvm_fp8.quantize(model(x), E4M3, (1, 128))
        return fp8.scaled_mm(q, model[0].weight.T, scale, model[0].scale.T, out_dtype=torch.float32)

    backend = "inductor" if device == "cuda" else "aot_eager"  # on the CPU, inductor's C++ takes a minute
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for rows in (10, 7):
        x = torch.randn(rows, WIDTH, device=device)
        assert_near(compiled(x), function(x), 0.05 if device == "cuda" else 0)


@pytest.mark.gpu
def test_a_model_replays_in_torchs_graph():
    model, graph = fp8.convert(small_model().cuda()), torch.cuda.CUDAGraph()
    x = torch.randn(10, WIDTH, device="cuda")
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, model(x))


@on_each_device
@pytest.mark.parametrize("block", [(128, 128), None])
def test_a_gated_mlp_is_fused_and_keeps_its_state(device, block):
    model = fp8.convert(nn.Sequential(MLP()), block).to(device)
    mlp, x = model[0], torch.randn(10, WIDTH, device=device)
    assert type(mlp).__name__ == "GatedMLP"
    gate, up, down = (widened(layer.weight, layer.scale) for layer in mlp.children())
    inner = rounded(x, 128 if block else WIDTH)
    assert_near(model(x), rounded(nn.functional.silu(inner @ gate.T) * (inner @ up.T), 128) @ down.T, 0.02)

    other = fp8.convert(nn.Sequential(MLP()), block).to(device)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), model(x))
    assert torch.equal(copy.deepcopy(model)(x), model(x))


def test_other_mlps_are_not_fused():
    hooked, seen = MLP(), []
    hooked.up_proj.register_forward_hook(lambda *_: seen.append(True))
    model = fp8.convert(nn.Sequential(MLP(nn.GELU), MLP(factor=2), hooked))
    assert all(type(mlp) is MLP and isinstance(mlp.up_proj, fp8.Linear) for mlp in model)
    model(torch.randn(10, WIDTH))
    assert seen == [True]


def test_convert_skips_and_shares():
    shared = nn.Linear(WIDTH, WIDTH)
    model = nn.ModuleDict({"a": shared, "b": shared, "lm_head": nn.Linear(WIDTH, 8), "mlp": MLP()})
    fp8.convert(model, skip=["lm_head", "mlp.up_*"])
    assert model["a"] is model["b"]
    converted = [name for name, layer in model.named_modules() if isinstance(layer, fp8.Linear)]
    assert converted == ["a", "mlp.gate_proj", "mlp.down_proj"]


def test_convert_can_skip_nothing():
    model = nn.ModuleDict({"lm_head": nn.Linear(WIDTH, WIDTH)})
    assert isinstance(fp8.convert(model, skip=None).lm_head, fp8.Linear)


def test_torchs_own_transformer_uses_the_converted_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, WIDTH), torch.zeros(2, 5, dtype=torch.bool)
    expected = model(x)
    assert_near(fp8.convert(model)(x, src_key_padding_mask=padding), expected, 0.05)


@pytest.mark.parametrize("cast", [nn.Module.bfloat16, lambda x: x.type(torch.bfloat16)], ids=["to", "type"])
def test_casting_a_model_leaves_its_fp8_alone(cast):
    model = fp8.convert(small_model())
    before = copy.deepcopy(model.state_dict())
    for name, value in cast(model).state_dict().items():
        if name.startswith("1.") or name.endswith("bias"):
            assert value.dtype == torch.bfloat16
        else:
            assert value.dtype == before[name].dtype and torch.equal(value.float(), before[name].float())


def test_float_weights_are_not_loaded_under_old_scales():
    layer = fp8.convert(nn.Linear(WIDTH, WIDTH))
    before = layer.weight.float()
    with pytest.raises(tvm_fp8.Error, match="`convert` afterwards"):
        layer.load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict(), strict=False)
    assert torch.equal(layer.weight.float(), before)


def test_refusals():
    layer = fp8.convert(nn.Linear(WIDTH, WIDTH))
    for message, call in {
        "the layer takes": lambda: layer(torch.ones(3, 8)),
        "skip": lambda: layer(layer.weight),
        "from_float": lambda: fp8.Linear(8, 8),
        "`block`": lambda: fp8.convert(small_model(), (64, 64)),
        "no torch.nn.Linear": lambda: fp8.convert(nn.ReLU()),
        "meta": lambda: fp8.convert(nn.Linear(8, 8, device="meta")),
        "cast the model": lambda: fp8.convert(nn.Linear(8, 8).double()),
        "no name": lambda: fp8.convert(small_model(), skip=[nn.Linear]),
    }.items():
        with pytest.raises(tvm_fp8.Error, match=message):
            call()


@pytest.mark.parametrize("block", [(128, 128), (1, -1), None])
@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
@pytest.mark.parametrize("way", ["state", "data", "assign"])
def test_a_fused_mlp_sees_new_weights_and_scales(block, name, way):
    model, other = (fp8.convert(nn.Sequential(MLP()), block) for _ in range(2))
    x = torch.randn(10, WIDTH)
    model(x)
    layer, new = getattr(model[0], name), getattr(other[0], name).state_dict()
    new = {key: value * 2 if "scale" in key else value for key, value in new.items()}
    if way == "assign":
        layer.load_state_dict(new, assign=True)
    for key, value in new.items():
        if way == "state":
            model.state_dict()[f"0.{name}.{key}"].copy_(value)
        elif way == "data":
            getattr(layer, key).data = value
    assert all(torch.equal(layer.state_dict()[key].float(), value.float()) for key, value in new.items())
    gate, up, down = (widened(layer.weight, layer.scale) for layer in model[0].children())
    assert_near(model(x), (nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T, 0.08)


def test_a_fused_mlp_stays_three_kernels_when_it_is_copied(launches):
    model, x = fp8.convert(nn.Sequential(MLP())), torch.randn(10, WIDTH)
    torch.save(model, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (model, copy.deepcopy(model), saved, model.to("cpu")):
        launches.clear()
        assert torch.equal(twin(x), model(x))
        assert launches == ["quantize_func", "gemm_func", "gemm_func"] * 2


def test_a_fused_mlp_calls_a_layer_that_was_hooked_later():
    model, x = fp8.convert(nn.Sequential(MLP())), torch.randn(10, WIDTH)
    before = model(x)
    model[0].up_proj.register_forward_hook(lambda *call: 2 * call[-1])
    assert_near(model(x), 2 * before.double(), 0.05)


@on_each_device
def test_autocast_sets_the_dtype_as_it_does_for_torchs_layers(device):
    model, x = fp8.convert(small_model().to(device)), torch.randn(10, WIDTH, device=device)
    for layer in (model[0], model[2]):
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
        assert y.dtype == torch.bfloat16 and torch.equal(y, layer(x.bfloat16()))


def test_torchs_modes_change_nothing():
    model, x = fp8.convert(small_model()), torch.randn(10, WIDTH)
    expected = model(x)
    for mode in (torch.inference_mode, torch.enable_grad, lambda: torch.device("meta")):
        with mode():
            assert torch.equal(model(x), expected)
    with torch.inference_mode():
        made_there = fp8.load(small_model(), model.state_dict())
    assert torch.equal(made_there(x), expected)
    assert torch.equal(torch.vmap(model[0])(x.view(2, 5, WIDTH)).view(10, WIDTH), model[0](x))
    assert torch.equal(
        model(x.view(5, 2, 1, WIDTH).transpose(0, 1)).transpose(0, 1).reshape(10, -1), expected
    )


def test_tracers_see_the_layers():
    model, x, other = fp8.convert(small_model()), torch.randn(10, WIDTH), torch.randn(10, WIDTH)
    for traced in (
        torch.export.export(model, (x,)).module(),
        torch.fx.symbolic_trace(model),
        make_fx(model)(x),
    ):
        assert torch.equal(traced(other), model(other))
    assert model.to("meta")(x.to("meta")).shape == x.shape


def test_a_graph_compiled_for_inference_skips_autograd():
    model, x, called = fp8.convert(small_model()), torch.randn(20, WIDTH), []

    def note(graph, _inputs):
        called.extend(str(node.target) for node in graph.graph.nodes if "tvm_fp8" in str(node.target))
        return graph

    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=note))
        assert torch.equal(compiled(x), model(x))
    assert called
    assert all("_no_grad" in name for name in called)


@pytest.mark.parametrize("strict", [False, True])
def test_a_graph_exported_without_gradients_still_passes_them(strict):
    model, x = fp8.convert(small_model()), torch.randn(20, WIDTH, requires_grad=True)
    with torch.no_grad():
        exported = torch.export.export(model, (x,), strict=strict).run_decompositions().module()
    with torch.enable_grad():
        ours, expected = (torch.autograd.grad(f(x).sum(), x)[0] for f in (exported, model))
    assert_near(ours, expected, 1e-5)


def test_nested_tensors():
    model, x = fp8.convert(small_model()), torch.randn(10, WIDTH)
    nested = torch.nested.nested_tensor(x.split([3, 7]), layout=torch.jagged)
    assert torch.equal(model[0](nested).unbind()[1], model[0](x)[3:])
    assert_near(model[2](nested).values(), model[2](x), 0.05)
