"""`load`, on checkpoints that are written here in the layouts that are published."""

# ruff: noqa: E402
import copy
import json
import weakref

import pytest

import tvm_fp8

torch = pytest.importorskip("torch")

from tests.support.torch_models import (
    E4M3,
    E8M0,
    WIDTH,
    assert_near,
    assert_same_state,
    codes,
    exact_input,
    fp8,
    nn,
    on_each_device,
    powers_of_two,
    small_model,
    tiny,
    widened,
)
from tvm_fp8.torch.checkpoints.files import Shards, Tensors

pytestmark = pytest.mark.usefixtures("inference")


save_file = pytest.importorskip("safetensors.torch").save_file


def write(folder, *shards, index=None, **config):
    for at, shard in enumerate(shards):
        save_file({key: value.clone() for key, value in shard.items()}, folder / f"{at}.safetensors")
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def one_layer(n=WIDTH, k=WIDTH):
    return nn.Sequential(nn.Linear(k, n, bias=False))


def as_bytes(scale):
    return scale.to(E8M0).view(torch.uint8)


@on_each_device
@pytest.mark.parametrize(
    ("name", "shape", "block", "store"),
    [
        ("weight_scale", (), None, torch.Tensor.bfloat16),
        ("weight_scale", (WIDTH,), None, torch.Tensor.float),
        ("weight_scale", (WIDTH, 1), None, torch.Tensor.half),
        ("weight_scale", (2, 2), (128, 128), torch.Tensor.bfloat16),
        ("weight_scale_inv", (2, 2), (128, 128), torch.Tensor.float),
        ("weight_scale_inv", (2, 2), (128, 128), as_bytes),
        ("scale", (2, 2), (128, 128), lambda x: x.to(E8M0)),
        ("weight_scale", (2, 2), (128, 128), lambda x: x.view(2, 1, 2, 1)),
        ("weight_scale", (WIDTH, 2), (1, 128), torch.Tensor.float),
        ("weight_scale", (WIDTH, 8), (1, 32), as_bytes),
    ],
    ids=["tensor", "flat", "rows", "blocks", "inv", "e8m0 bytes", "e8m0", "modelopt", "groups", "mxfp8"],
)
def test_layouts_that_stay_fp8(tmp_path, device, name, shape, block, store):
    weight, scale, x = codes(WIDTH, WIDTH), powers_of_two(*shape), exact_input(10)
    spare = {f"0.{x}_scale": torch.ones(()) for x in ("input", "q", "k", "v", "prob")}
    spare |= {
        "0.weight_zero_point": torch.zeros(store(scale).shape).to(E4M3),
        "0.input_zero_point": torch.zeros(1),
    }
    write(tmp_path, {"0.weight": weight}, {f"0.{name}": store(scale)} | spare)
    model = fp8.load(one_layer().to("meta"), tmp_path, device=device)
    assert isinstance(model[0], fp8.Linear)
    assert_near(
        model(x.to(device)).cpu(),
        x.double() @ widened(weight, scale, block).T,
        0 if device == "cpu" else 1e-3,
    )
    assert_same_state(fp8.load(one_layer().to(device), model.state_dict()).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("size", "block", "stated"),
    [
        (256, 64, {}),
        (160, 64, {"quant_method": "fp8", "weight_block_size": [64, 64]}),
        (192, 96, {"quant_method": "fp8", "weight_block_size": [96, 96]}),  # 128 would fit its shape too
        (192, 96, {"quant_method": "compressed-tensors", "config_groups": {
            "0": {"weights": {"type": "float", "num_bits": 8, "block_structure": "96x96"}}}}),
    ],
)  # fmt: skip
def test_blocks_that_no_kernel_takes_become_floats(tmp_path, size, block, stated):
    weight, scale = codes(size, size), powers_of_two(*[-(-size // block)] * 2)
    write(
        tmp_path,
        {"0.weight": weight, "0.weight_scale_inv": scale},
        text_config={"quantization_config": stated},
    )
    with pytest.warns(UserWarning, match="0.weight, so they are loaded as floats"):
        model = fp8.load(one_layer(size, size), tmp_path)
    assert torch.equal(model[0].weight.double(), widened(weight, scale, (block, block)))


def test_zero_points_and_fp8_embeddings_become_floats():
    weight, scale, zero = codes(8, 16), powers_of_two(8, 1), codes(8, 1)
    state = {"0.weight": weight, "0.weight_scale": scale, "0.weight_zero_point": zero}
    with pytest.warns(UserWarning, match="0.weight, 1.weight"):
        model = nn.Sequential(nn.Linear(16, 8, bias=False), nn.Embedding(8, 16))
        fp8.load(model, state | {"1.weight": weight, "1.weight_scale": scale})
    assert torch.equal(model[0].weight, (weight.float() - zero.float()) * scale)
    assert torch.equal(model[1].weight, weight.float() * scale)


def test_the_index_says_which_shard_counts(tmp_path):
    first, second = torch.randn(2, 4, 4)
    write(tmp_path, {"0.weight": first}, {"0.weight": second, "0.bias": second[0]})
    with pytest.raises(tvm_fp8.Error, match="is in both"):
        fp8.load(nn.Sequential(nn.Linear(4, 4)), tmp_path)
    write(tmp_path, index={"0.weight": "0.safetensors", "0.bias": "1.safetensors"})
    assert torch.equal(fp8.load(nn.Sequential(nn.Linear(4, 4)), tmp_path)[0].weight, first)
    write(tmp_path, index={"0.weight": "1.safetensors", "0.bias": "0.safetensors"})
    with pytest.raises(tvm_fp8.Error, match=r"lacks `0\.bias`"):
        fp8.load(nn.Sequential(nn.Linear(4, 4)), tmp_path)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_stay_tied(device):
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4, bias=False)).to(device)
    model[1].weight, table = model[0].weight, torch.randn(4, 8)
    assert torch.equal(fp8.load(model, {"0.weight": table})[1].weight, table)
    assert model[1].weight is model[0].weight
    with pytest.raises(tvm_fp8.Error, match="they differ"):
        fp8.load(model, {"0.weight": table, "1.weight": -table})


@pytest.mark.parametrize(
    ("block", "name", "shape"),
    [
        ((128, 128), "weight_scale_inv", (2, 2)),
        ((1, -1), "weight_scale", (WIDTH, 1)),
        (None, "weight_scale", ()),
    ],
)
def test_version_1_state_dicts_load_whole(tmp_path, block, name, shape):
    """Their layout is spelt out here, so that it cannot follow a change of the code."""
    state = {key: torch.randn(WIDTH) for key in ("0.bias", "1.weight", "1.bias")}
    for layer in ("0", "2.gate_proj", "2.up_proj", "2.down_proj"):
        state |= {f"{layer}.weight": codes(WIDTH, WIDTH), f"{layer}.{name}": powers_of_two(*shape) / 16}
    converted, x = fp8.convert(small_model(), block), torch.randn(10, WIDTH)
    converted.load_state_dict(state)
    for model in (
        converted,
        *(fp8.load(small_model(), x) for x in (state, write(tmp_path, state) / "0.safetensors")),
    ):
        assert_same_state(model.state_dict(), state)
        assert torch.equal(model(x), converted(x))


def test_version_1_left_experts_in_floats():
    old = fp8.convert(tiny("qwen3_moe"), skip=["lm_head", "experts"])
    assert_same_state(fp8.load(tiny("qwen3_moe"), old.state_dict()).state_dict(), old.state_dict())
    model = fp8.convert(tiny("qwen3_moe"))
    model.load_state_dict(old.state_dict())
    assert_same_state(model.state_dict(), fp8.convert(old).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"1.bias": None}, "lacks 1.bias"),
        ({"0.bias": None}, "lacks 0.bias"),
        ({"2.down_proj.weight_scale_inv": None}, "down_proj.weight` is FP8 but has no scale"),
        ({"1.bias": codes(WIDTH)}, "`1.bias` is FP8 but has no scale"),
        ({"0.pre_quant_scale": torch.ones(1)}, "no place.*pre_quant_scale"),
        ({"1.bias": torch.ones(3)}, "other shapes for 1.bias"),
        ({"2.down_proj.weight_scale_inv": torch.ones(3, 2)}, "does not fit"),
        ({"0.weight_scale_inv": torch.ones(2, 2, dtype=torch.int32)}, "a scale is a float"),
        ({"0.weight_zero_point": torch.ones(3)}, "differ in shape"),
        ({"0.weight": torch.ones(WIDTH, WIDTH, dtype=torch.int8)}, "int8 and not FP8"),
        ({"0.weight": torch.ones(WIDTH, WIDTH, dtype=torch.uint8), "0.weight_scale_inv": None}, "has floats"),
        ({"0.weight_scale_2": torch.ones(())}, "fewer than 8 bits"),
        ({"0.weight": None, "0.qweight": torch.ones(4, dtype=torch.int32)}, "fewer than 8 bits"),
        ({"1.weight_scale": torch.ones(1)}, "no place.*1.weight_scale"),
        ({"1.bias": torch.ones(WIDTH, device="meta")}, "no tensor with values"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(change, message):
    state, model = fp8.convert(small_model()).state_dict() | change, small_model()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(tvm_fp8.Error, match=message):
        fp8.load(model, {key: value for key, value in state.items() if value is not None})
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "method 'bitsandbytes'"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "format 'gemv'"),
        ({"quant_method": "awq", "bits": 4, "backend": "llm-awq"}, "format 'llm-awq'"),
        ({"quant_method": "awq", "bits": 4, "zero_point": False}, "with zero points"),
        ({"quant_method": "gptq", "bits": 3}, "to int3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "format 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "format 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24", "config_groups": {
            "0": {"weights": {"num_bits": 4}}}}, "marlin-24"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "experts in fp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_method": "compressed-tensors", "config_groups": {
            "0": {"weights": {"num_bits": 3}}}}, "to int3"),
        ({"quant_method": "compressed-tensors", "transform_config": {
            "config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "rotates activations"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "malformed"),
        ("fp8", "malformed"),
    ],
)  # fmt: skip
def test_configs_of_other_formats_are_refused(tmp_path, stated, message):
    with pytest.raises(tvm_fp8.Error, match=message):
        fp8.load(one_layer(), write(tmp_path, one_layer().state_dict(), quantization_config=stated))


def test_modelopts_own_config_file_is_read(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(tvm_fp8.Error, match="W4A8_AWQ"):
        fp8.load(one_layer(), write(tmp_path, one_layer().state_dict()))


def test_a_damaged_last_shard_changes_nothing(tmp_path):
    state, model = fp8.convert(small_model()).state_dict(), small_model()
    before, last = (
        copy.deepcopy(model.state_dict()),
        write(tmp_path, *({k: x} for k, x in state.items())) / "9.safetensors",
    )
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(tvm_fp8.Error, match=r"cannot read .*9\.safetensors"):
        fp8.load(model, tmp_path)
    assert_same_state(model.state_dict(), before)


def test_a_meta_model_survives_running_out_of_memory(monkeypatch):
    state, model = fp8.convert(small_model()).state_dict(), small_model().to("meta")
    read = Tensors.read
    monkeypatch.setattr(
        Tensors, "read", lambda self, key: [0] * 2**62 if key == "1.bias" else read(self, key)
    )
    with pytest.raises(MemoryError):
        fp8.load(model, state)
    assert type(model[0]) is nn.Linear and all(x.is_meta for x in model.state_dict().values())


def test_tensors_move_in_one_at_a_time(tmp_path, monkeypatch):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))
    write(
        tmp_path,
        *({f"{at}.weight": codes(WIDTH, WIDTH), f"{at}.weight_scale": torch.ones(())} for at in range(4)),
    )
    floats, read, held = [weakref.ref(x) for x in model.parameters()], Shards.read, []

    def mapped():
        with open("/proc/self/maps") as maps:
            return len({line.split()[-1] for line in maps if str(tmp_path) in line})

    def watching(self, key):
        tensor = read(self, key)
        if key.endswith("weight"):
            held.append((sum(x() is not None for x in floats), mapped() <= 1))
        return tensor

    monkeypatch.setattr(Shards, "read", watching)
    fp8.load(model, tmp_path)
    assert held == [(4, True), (3, True), (2, True), (1, True)] and mapped() == 0


def test_refusals(tmp_path):
    layer = fp8.convert(nn.Linear(WIDTH, WIDTH))
    for message, call in {
        "then a path": lambda: fp8.load(tmp_path, small_model()),
        "FP8 already": lambda: fp8.load(layer, layer.state_dict()),
        "no .safetensors": lambda: fp8.load(small_model(), tmp_path),
        "cannot read": lambda: fp8.load(small_model(), tmp_path / "absent"),
        "the device 'gpu'": lambda: fp8.load(nn.Linear(WIDTH, WIDTH), layer.state_dict(), device="gpu"),
        "`accumulate`": lambda: fp8.load(nn.Linear(WIDTH, WIDTH), layer.state_dict(), accumulate="quick"),
    }.items():
        with pytest.raises(tvm_fp8.Error, match=message):
            call()
