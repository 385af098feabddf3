"""`convert` gives a model's own RMSNorm one kernel, and changes nothing else about it."""

# ruff: noqa: E402
import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from tests.support.torch_models import WIDTH, fp8, on_each_device, tiny
from tvm_fp8.ops import linear as plans


def norms(model):
    return [x for x in model.modules() if type(x).__name__.endswith("RMSNorm")]


@on_each_device
@pytest.mark.parametrize(("dtype", "shape"), [(torch.bfloat16, (3, 5, WIDTH)), (torch.float16, (70, 50))])
def test_the_kernel_is_within_its_two_roundings_of_float64(inference, device, dtype, shape):
    x, weight = (torch.randn(size, device=device).to(dtype) for size in (shape, shape[-1:]))
    x[0] *= 1e-3  # where the epsilon counts
    expected = torch.rms_norm(x.double(), weight.shape, weight.double(), 1e-5)
    got = plans.rms_norm((x, weight), (1e-5,))
    torch.testing.assert_close(got.double(), expected, rtol=1.01 * torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize(("kind", "is_fused"), [("llama", True), ("qwen3_moe", True), ("gemma", False)])
def test_only_the_plain_formula_is_taken(kind, is_fused):
    """Gemma adds one to its weight."""
    model = tiny(kind)
    classes, keys = [*map(type, norms(model))], [*model.model.norm.state_dict()]
    fp8.convert(model)
    for norm in norms(model), copy.deepcopy(norms(model)), pickle.loads(pickle.dumps(norms(model))):
        assert all(map(isinstance, norm, classes)) and [*norm[-1].state_dict()] == keys
        assert {type(x) not in classes for x in norm} == {is_fused}


@on_each_device
def test_the_models_own_code_still_gives_gradients(device, launches):
    model = tiny("llama").to(device)
    own, x = copy.deepcopy(model.model.norm), torch.randn(7, WIDTH, device=device, requires_grad=True)
    norm = fp8.convert(model).model.norm
    launches.clear()
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (norm, own))) and not launches
    with torch.no_grad():
        torch.testing.assert_close(norm(x), own(x))
    assert len(launches) == (device == "cuda")
