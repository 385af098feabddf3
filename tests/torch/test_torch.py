"""`tvm_fp8.torch`, against torch's own arithmetic in float64."""

import copy

import pytest

import tvm_fp8

torch = pytest.importorskip("torch")
nn, fp8 = torch.nn, tvm_fp8.torch
E4M3 = torch.float8_e4m3fn
WIDTH = 256  # one width and few row counts, so that the tests share their kernels

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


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


def widened(q, scale):
    scale = scale.double().reshape(-1, 1) if scale.ndim < 2 else scale.double()
    for axis in (0, 1):
        if scale.shape[axis] not in (1, q.shape[axis]):
            scale = scale.repeat_interleave(128, axis)
    return q.double() * scale


def rounded(x, width):
    """What quantizing to e4m3 in blocks of 1 by `width` leaves of `x`."""
    blocks = x.float().unflatten(-1, (-1, width))
    scale = (blocks.abs().amax(-1, keepdim=True).double() / 448).float()
    return ((blocks / scale).to(E4M3).double() * scale).flatten(-2)


def assert_near(result, expected, tolerance):
    assert result.shape == expected.shape
    assert (result.double() - expected).abs().max() <= tolerance * expected.abs().max()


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


@on_each_device
@pytest.mark.parametrize(
    ("shape_a", "shape_b"),
    [((), ()), ((16, 1), (1, WIDTH)), ((16, 2), (2, 2))],
    ids=["tensor", "row", "block"],
)
def test_scaled_mm(device, shape_a, shape_b):
    a, b = (torch.randint(-3, 4, (rows, WIDTH), device=device).to(E4M3) for rows in (16, WIDTH))
    scale_a, scale_b = (2.0 ** torch.randint(-2, 3, shape, device=device) for shape in (shape_a, shape_b))
    result = fp8.scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.float32)
    assert torch.equal(result.double(), widened(a, scale_a) @ widened(b, scale_b.t()).T)
    if not shape_a:
        assert torch.equal(result, torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.float32))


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


def test_there_is_no_silent_gradient():
    with torch.enable_grad():
        y = fp8.convert(nn.Linear(WIDTH, WIDTH))(torch.randn(10, WIDTH, requires_grad=True))
        with pytest.raises(RuntimeError, match="autograd"):
            y.sum().backward()


def test_a_model_compiles_with_gradients_left_on():
    model, x = fp8.convert(small_model()), torch.randn(10, WIDTH, requires_grad=True)
    with torch.enable_grad():
        y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
        assert torch.equal(y, model(x))
        with pytest.raises(tvm_fp8.Error, match="train the float model"):
            y.sum().backward()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("weight_scale", ()),
        ("weight_scale", (WIDTH, 1)),
        ("weight_scale", (2, 2)),
        ("weight_scale_inv", (2, 2)),
    ],
)
def test_load_reads_the_usual_layouts(tmp_path, name, shape):
    save_file = pytest.importorskip("safetensors.torch").save_file
    weight, scale = torch.randn(WIDTH, WIDTH).to(E4M3), (torch.rand(shape) + 0.5).bfloat16()
    bias, norm = torch.randn(2, WIDTH).unbind()
    save_file({"0.weight": weight, "0.bias": bias.clone()}, tmp_path / "1.safetensors")
    rest = {f"0.{name}": scale, "0.input_scale": torch.ones(()), "1.weight": norm.clone()}
    save_file(rest, tmp_path / "2.safetensors")
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH))
    x = torch.randn(10, WIDTH)
    expected = rounded(x, 128 if shape == (2, 2) else WIDTH) @ widened(weight, scale).T + bias
    assert_near(fp8.load(model, tmp_path)[0](x), expected, 1e-5)
    assert torch.equal(model[1].weight, norm)


def test_a_saved_model_loads_again(tmp_path):
    save_file = pytest.importorskip("safetensors.torch").save_file
    model, x = fp8.convert(small_model()), torch.randn(10, WIDTH)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(fp8.load(small_model(), tmp_path / "model.safetensors")(x), model(x))


def test_load_fills_tied_weights():
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4, bias=False))
    model[1].weight, table = model[0].weight, torch.randn(4, 8)
    assert torch.equal(fp8.load(model, {"0.weight": table})[1].weight, table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"1.bias": None}, "lacks 1.bias"),
        ({"0.bias": None}, "`0`.*a bias"),
        ({"0.weight_zero_point": torch.ones(1)}, "no place.*zero_point"),
        ({"1.bias": torch.ones(3)}, "other shapes for 1.bias"),
        ({"0.weight_scale_inv": torch.ones(4, 4)}, "`0`.*does not fit"),
        ({"0.weight": torch.ones(WIDTH, WIDTH, dtype=torch.int8)}, "`0`.*FP8"),
        ({"1.weight_scale": torch.ones(1)}, "`1`.*LayerNorm"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(change, message):
    state = fp8.convert(small_model()).state_dict() | {"1.weight": torch.zeros(WIDTH)} | change
    model = small_model()
    with pytest.raises(tvm_fp8.Error, match=message):
        fp8.load(model, {key: value for key, value in state.items() if value is not None})
    assert type(model[0]) is nn.Linear and model[1].weight.all()


def test_refusals(tmp_path):
    layer, one = fp8.convert(nn.Linear(WIDTH, WIDTH)), torch.ones(())
    (tmp_path / "cut.safetensors").write_bytes(b"\x40")
    for message, call in {
        "the layer takes": lambda: layer(torch.ones(3, 8)),
        "skip": lambda: layer(layer.weight),
        "from_float": lambda: fp8.Linear(8, 8),
        "`block`": lambda: fp8.convert(small_model(), (64, 64)),
        "no torch.nn.Linear": lambda: fp8.convert(nn.ReLU()),
        "meta": lambda: fp8.convert(nn.Linear(8, 8, device="meta")),
        "scale_result": lambda: fp8.scaled_mm(layer.weight, layer.weight.T, one, one, scale_result=one),
        "transpose it": lambda: fp8.scaled_mm(layer.weight, layer.weight.T, one, torch.ones(WIDTH, 1)),
        "`scale_b` is a float": lambda: fp8.scaled_mm(layer.weight, layer.weight.T, one, 1.0),
        "cast the model": lambda: fp8.convert(nn.Linear(8, 8).double()),
        "no name": lambda: fp8.convert(small_model(), skip=[nn.Linear]),
        "then a path": lambda: fp8.load(tmp_path, small_model()),
        "FP8 already": lambda: fp8.load(layer, layer.state_dict()),
        "safetensors": lambda: fp8.load(small_model(), tmp_path),
    }.items():
        with pytest.raises(tvm_fp8.Error, match=message):
            call()
