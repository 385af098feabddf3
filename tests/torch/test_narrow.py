"""`load` on integer and FP4 checkpoints, and the layers that it makes of them."""

# ruff: noqa: E402
import copy
import json
import pickle
from functools import partial

import pytest

import tvm_fp8

torch = pytest.importorskip("torch")

from tests.support.torch_models import WIDTH, assert_near, assert_same_state, fp8, nn, on_each_device, tiny
from tests.support.torch_narrow import awq, compressed, gptq, mxfp4, nvfp4

pytestmark = pytest.mark.usefixtures("inference")

files = pytest.importorskip("safetensors.torch")
N, K = 24, WIDTH


def long(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def write(folder, state, stated, **config):
    folder.mkdir(exist_ok=True)
    files.save_file({key: x.contiguous() for key, x in state.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    return folder


def loaded(folder, make, device="cpu", n=N, k=K):
    state, weight, stated = make(n, k)
    bias = torch.randint(-9, 9, (n,)).half()
    write(folder, state | {"bias": bias}, stated)
    return fp8.load(nn.Linear(k, n, device="meta"), folder, device=device), weight, bias.double()


def held(module):
    return sum(x.nbytes for x in (*module.parameters(), *module.buffers()))


def small(*shape):
    return torch.randint(-3, 4, shape).float()


def assert_is(layer, weight, bias):
    """Element by element: the identity gives the weight back."""
    x = torch.eye(weight.shape[1], device=layer.weight.device)
    assert torch.equal(layer(x).cpu().double(), weight.T + bias)


FORMATS = {
    "w4a16": compressed,
    "w4a16 with zero points": partial(compressed, zeros=True),
    "w4a16 in act-order": partial(compressed, zeros=True, shuffled=True),
    "w4a16 in long groups": partial(compressed, group=256, zeros=True),
    "w8a16": partial(compressed, bits=8, group=-1, zeros=True),
    "int8 in bytes": partial(compressed, bits=8, group=-1, zeros=True, packed=False),
    "nvfp4": partial(nvfp4, maker="compressed-tensors"),
    "nvfp4 of modelopt": nvfp4,
    "mxfp4": mxfp4,
    "gptq": partial(gptq, zeros=True),
    "gptq in act-order": partial(gptq, zeros=True, shuffled=True),
    "gptq v2": partial(gptq, zeros=True, layout="gptq_v2"),
    "awq": awq,
}


@on_each_device
@pytest.mark.parametrize("name", FORMATS)
def test_published_formats_stay_narrow(tmp_path, device, name):
    layer, weight, bias = loaded(tmp_path, FORMATS[name], device)
    assert_is(layer, weight, bias)
    order = 8 * K if "order" in name else 0
    assert held(layer) - order < N * K * (1.1 if "8" in name else 0.6)
    state = layer.state_dict()
    assert sum(x.nbytes for x in state.values()) - order < N * K * (1.1 if "8" in name else 0.6)
    again = fp8.load(nn.Linear(K, N, device=device), state)
    assert_is(again, weight, bias)
    assert_same_state(again.state_dict(), state)


@pytest.mark.parametrize(
    ("make", "k"),
    [
        (partial(compressed, zeros=True), 192),  # a short last group, whose shapes also fit groups of 96
        long(partial(compressed, group=96), 192),
        long(partial(compressed, group=32, bits=8), 100),
        long(partial(gptq, bits=2, group=64, zeros=True), K),
        long(partial(gptq, bits=8, zeros=True), K),
        long(partial(gptq, group=-1), K),
        long(partial(awq, group=32), 96),
        long(mxfp4, 96),
        long(nvfp4, 16),
    ],
)
def test_other_groups_and_widths(tmp_path, make, k):
    layer, weight, bias = loaded(tmp_path, make, n=16, k=k)
    assert type(layer) is not nn.Linear
    assert_is(fp8.load(nn.Linear(k, 16), layer.state_dict()), weight, bias)


@pytest.mark.parametrize("make", [FORMATS["w4a16 in act-order"], nvfp4])
def test_a_state_dict_is_in_the_makers_layout(tmp_path, make):
    state, _, stated = make(N, K)
    layer = fp8.load(nn.Linear(K, N, bias=False), write(tmp_path, state, stated))
    assert_same_state(layer.state_dict(), {key: x for key, x in state.items() if "input" not in key})


def test_what_no_kernel_takes_becomes_floats(tmp_path):
    with pytest.warns(UserWarning, match="loaded as floats"):
        layer, weight, _ = loaded(tmp_path, partial(gptq, group=16, zeros=True, shuffled=True))
    assert torch.equal(layer.weight.double(), weight)
    for make in (nvfp4, mxfp4):
        state, weight, stated = make(N, K)
        with pytest.warns(UserWarning, match="loaded as floats"):
            table = fp8.load(nn.Embedding(N, K), write(tmp_path, state, stated))
        assert torch.equal(table.weight.double(), weight)


def test_gptqs_bias_of_zeros_needs_no_place(tmp_path):
    state, weight, stated = gptq(N, K, zeros=True)
    with pytest.raises(tvm_fp8.Error, match="no place in the model for bias"):
        fp8.load(nn.Linear(K, N, bias=False), write(tmp_path, state | {"bias": torch.ones(N)}, stated))
    layer = fp8.load(nn.Linear(K, N, bias=False), write(tmp_path, state | {"bias": torch.zeros(N)}, stated))
    assert layer.bias is None and layer.state_dict()["weight_shape"].tolist() == [*weight.shape]


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (compressed, {"weight_shape": None}, "lacks `weight_shape`"),
        (compressed, {"weight_shape": torch.tensor([N, 300])}, "`weight_packed` is int32"),
        (compressed, {"weight_scale": torch.ones(N, 3)}, "how long the 3 groups"),
        (compressed, {"weight_scale": torch.ones(1, 2)}, "`weight_scale` is float32"),
        (compressed, {"weight_zero_point": torch.ones(N, 2).int()}, "`weight_zero_point` is int32"),
        (compressed, {"weight": torch.ones(N, K)}, "two forms"),
        (gptq, {"g_idx": torch.full((K,), 2)}, "groups that have no scale"),
        (partial(gptq, shuffled=True), {"g_idx": None}, "lacks `g_idx`"),
        (gptq, {"qweight": torch.ones(K, N // 8).int()}, "`qweight` is int32"),
        (awq, {"qweight": torch.ones(K // 8, N).int()}, "`qweight` is int32"),
        (nvfp4, {"weight_scale_2": None}, "lacks `weight_scale_2`"),
        (nvfp4, {"pre_quant_scale": torch.ones(K)}, "no place"),
        (mxfp4, {"weight_scale": torch.ones(N, K // 32)}, "`weight_scale` is float32"),
        (mxfp4, {"weight_zero_point": torch.ones(N, K // 32)}, "no place"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, make, change, message):
    state, _, stated = make(N, K)
    write(tmp_path, {key: x for key, x in (state | change).items() if x is not None}, stated)
    with pytest.raises(tvm_fp8.Error, match=message):
        fp8.load(nn.Linear(K, N, bias=False), tmp_path)


def test_nothing_is_guessed_without_a_config():
    for (state, _, _), message in [(gptq(N, 192), "nothing names"), (compressed(N, 192), "how long")]:
        with pytest.raises(tvm_fp8.Error, match=message):
            fp8.load(nn.Linear(192, N, bias=False), state)


@on_each_device
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_and_compilation(tmp_path, device, compiled):
    layer, weight, bias = loaded(tmp_path, FORMATS["gptq in act-order"], device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    run = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend) if compiled else layer
    x, upstream = small(2, K // 2, K).to(device).requires_grad_(), small(2, K // 2, N)
    with torch.enable_grad():
        layer.bias.requires_grad_()
        (y := run(x)).backward(upstream.to(device))
    assert torch.equal(y.cpu().double(), x.cpu().double() @ weight.T + bias)
    assert torch.equal(x.grad.cpu().double(), upstream.double() @ weight)
    assert torch.equal(layer.bias.grad.cpu().float(), upstream.sum((0, 1)))


@on_each_device
def test_moves_casts_and_copies_keep_the_weight(tmp_path, device):
    layer, weight, bias = loaded(tmp_path, FORMATS["gptq in act-order"])
    pickled = pickle.dumps(layer)
    assert layer.weight.numpy().tobytes() not in pickled
    for other in (pickle.loads(pickled), copy.deepcopy(layer).bfloat16().half(), layer):
        assert_is(other.to(device), weight, bias)
    assert layer.to("meta")(torch.empty(3, K, device="meta")).shape == (3, N)


@pytest.mark.parametrize("dtype", [torch.bfloat16, long(torch.float16)])
def test_a_result_has_the_dtype_of_the_input_or_of_autocast(tmp_path, dtype):
    (layer, weight, bias), x = loaded(tmp_path, awq), small(3, K)
    expected = (x.double() @ weight.T + bias).to(dtype)
    with torch.autocast("cpu", dtype):
        assert torch.equal(layer(x), expected)
    assert torch.equal(layer(x.to(dtype)), expected) and layer(x[:0]).shape == (0, N)
    for bad, message in [(x[:, 1:], "takes"), (x.double(), "float64"), ([1], "a list")]:
        with pytest.raises(tvm_fp8.Error, match=message):
            layer(bad)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_a_narrow_layer(tmp_path, assign):
    (layer, _, _), (other, weight, bias) = (loaded(tmp_path, awq) for _ in range(2))
    address, model = layer.weight.data_ptr(), nn.Sequential(layer)
    model.load_state_dict(nn.Sequential(other).state_dict(), assign=assign)
    assert_is(layer, weight, bias)
    assert layer.weight.data_ptr() == address
    assert model.load_state_dict({}, strict=False).missing_keys == ["0.weight", "0.bias"]
    with pytest.raises(tvm_fp8.Error, match="not a narrow weight"):
        layer.load_state_dict(nn.Linear(K, N).state_dict())


def publish(folder, make, kind):
    """A model of transformers whose experts are narrow. Gives the float model that they stand for."""
    pytest.importorskip("transformers", minversion="5")
    model = tiny(kind)
    model.save_pretrained(folder / "floats")
    floats, state = files.load_file(folder / "floats/model.safetensors"), {}
    for key, value in floats.items():
        if ".experts." not in key or key.endswith("bias"):
            state[key] = floats[key] = torch.randn_like(value) / 8 if key.endswith("bias") else value.clone()
        elif value.ndim == 2:
            tensors, weight, stated = make(*value.shape)
            state |= {key.removesuffix("weight") + name: x for name, x in tensors.items()}
            floats[key] = weight.float()
        else:
            tensors, weights, (stated, *_) = zip(*(make(*x.T.shape) for x in value), strict=True)
            whole = {name: torch.stack([x[name] for x in tensors]) for name in tensors[0]}
            if make is mxfp4:
                stated = {"quant_method": "mxfp4"}
                state[f"{key}_blocks"] = whole["weight_packed"].unflatten(-1, (-1, 16))
                state[f"{key}_scales"] = whole["weight_scale"]
            else:
                state |= {key: whole["weight"].mT, f"{key}_weight_scale": whole["weight_scale"].mT}
                state[f"{key}_weight_scale_2"] = whole["weight_scale_2"]
            floats[key] = torch.stack(weights).mT.float().contiguous()
    write(folder, state, stated, **model.config.to_dict())
    files.save_file(floats, folder / "floats/model.safetensors", {"format": "pt"})
    return (
        type(model).from_pretrained(folder / "floats", experts_implementation="eager").requires_grad_(False)
    )


def on_meta(folder):
    import transformers

    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


@on_each_device
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("qwen3_moe", nvfp4),
        ("gpt_oss", mxfp4),
        long("mixtral", awq),
        long("qwen3_moe", gptq),
        long("qwen3_moe", FORMATS["w8a16"]),
        long("gpt_oss", nvfp4),
    ],
)
def test_experts_stay_narrow(tmp_path, device, kind, make):
    exact = publish(tmp_path, make, kind).model.layers[0].mlp.experts.to(device).double()
    model = fp8.load(on_meta(tmp_path), tmp_path, device=device).eval()
    ours = model.model.layers[0].mlp.experts
    assert held(ours) < held(exact) / 8 * (1.1 if make is FORMATS["w8a16"] else 0.65)
    index = torch.tensor([[0, 1], [3, 0], [1, 3], [0, 3]], device=device)
    x, factors = small(4, WIDTH).to(device) / 8, torch.rand(4, 2, device=device)

    def with_gradient(experts, x):
        with torch.enable_grad():
            y = experts(x.requires_grad_(), index, factors.to(x.dtype))
            return y, torch.autograd.grad(y.sum(), x)[0]

    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    expected = with_gradient(exact, x.double())
    assert_near(ours(x, index, factors), expected[0], 2**-7)
    for result, wanted in zip(with_gradient(compiled, x.clone()), expected, strict=True):
        assert_near(result, wanted, 2**-7)

    model.save_pretrained(tmp_path / "saved")
    again = fp8.load(on_meta(tmp_path / "saved"), tmp_path / "saved", device=device).eval()
    again.load_state_dict(model.state_dict())
    tokens = torch.arange(4, device=device)[None]
    assert torch.equal(again(tokens).logits, model(tokens).logits)


def test_experts_in_act_order_become_floats(tmp_path):
    expected = publish(tmp_path, FORMATS["gptq in act-order"], "qwen3_moe")
    with pytest.warns(UserWarning, match="loaded as floats"):
        model = fp8.load(on_meta(tmp_path), tmp_path)
    assert_same_state(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", ["llama", long("gpt2")])
def test_a_model_of_narrow_and_fp8_layers_loads_and_saves(tmp_path, kind):
    transformers = pytest.importorskip("transformers", minversion="5")
    gpt2 = transformers.GPT2Config(n_embd=WIDTH, n_head=4, n_layer=1, n_inner=2 * WIDTH, vocab_size=64)
    model = tiny(kind) if kind == "llama" else transformers.AutoModelForCausalLM.from_config(gpt2)
    state, weights = {key: x.clone() for key, x in model.state_dict().items()}, {}
    for name, layer in model.named_modules():
        if ".mlp." in name and hasattr(layer, "weight"):
            shape = state.pop(f"{name}.weight").shape[:: -1 if kind == "gpt2" else 1]
            tensors, weights[name], stated = gptq(*shape, zeros=True)
            state |= {f"{name}.{key}": x for key, x in tensors.items()}
    write(tmp_path, state, stated, **model.config.to_dict())
    model = fp8.convert(fp8.load(on_meta(tmp_path), tmp_path))
    model.save_pretrained(tmp_path / "saved")
    again = fp8.load(on_meta(tmp_path / "saved"), tmp_path / "saved")
    assert_same_state(again.state_dict(), model.state_dict())
    assert any(isinstance(x, fp8.Linear) for x in again.modules())
    for name, weight in weights.items():
        assert_is(again.get_submodule(name), weight, 0)


def test_sharding_is_refused(tmp_path):
    from torch.distributed.tensor import init_device_mesh, parallel

    layer, _, _ = loaded(tmp_path, awq)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.raises(tvm_fp8.Error, match="cannot be sharded"):
            parallel.parallelize_module(layer, init_device_mesh("cpu", (1,)), parallel.ColwiseParallel())
    finally:
        torch.distributed.destroy_process_group()
