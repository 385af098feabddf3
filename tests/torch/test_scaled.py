"""`scaled_mm`, in each layout of scales that `torch._scaled_mm` takes."""

# ruff: noqa: E402
import pytest

import tvm_fp8

torch = pytest.importorskip("torch")

from tests.support.torch_models import (
    E8M0,
    WIDTH,
    codes,
    fp8,
    on_each_device,
    powers_of_two,
    widened,
)

pytestmark = pytest.mark.usefixtures("inference")


@on_each_device
@pytest.mark.parametrize(
    ("shape_a", "shape_b"),
    [((), ()), ((16, 1), (1, WIDTH)), ((16, 2), (2, 2))],
    ids=["tensor", "row", "block"],
)
def test_scaled_mm(device, shape_a, shape_b):
    a, b = (codes(rows, WIDTH).to(device) for rows in (16, WIDTH))
    scale_a, scale_b = (powers_of_two(*shape).to(device) for shape in (shape_a, shape_b))
    result = fp8.scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.float32)
    assert torch.equal(result.double(), widened(a, scale_a) @ widened(b, scale_b.t()).T)
    if not shape_a:
        assert torch.equal(result, torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.float32))


def test_padded_blocks_and_out():
    a, b, scale_a, scale_b = codes(16, WIDTH), codes(WIDTH, WIDTH), powers_of_two(16, 2), powers_of_two(2, 2)
    padded = torch.cat([scale_b, torch.full((2, 2), torch.nan)], 1)
    for out in (torch.full((16, WIDTH), torch.nan), torch.empty(0)):
        assert fp8.scaled_mm(a, b.T, scale_a, padded.T, out_dtype=torch.float32, out=out) is out
        assert torch.equal(out.double(), widened(a, scale_a) @ widened(b, scale_b).T)


def swizzled(scale):
    """By the offsets that cuBLAS documents for 1D block scales. The padding is NaN."""
    rows, blocks = scale.shape
    across = -(-blocks // 4)
    flat = torch.full((-(-rows // 128) * across * 512,), 255, dtype=torch.uint8)
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = row // 128 * across + block // 4
    flat[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = scale.view(torch.uint8)
    return flat.view(E8M0)


@on_each_device
def test_mx_scales_flat_or_plain(device):
    a, b = (codes(rows, WIDTH).to(device) for rows in (16, WIDTH))
    scale_a, scale_b = (powers_of_two(rows, WIDTH // 32).to(E8M0) for rows in (16, WIDTH))
    expected = widened(a.cpu(), scale_a, (1, 32)) @ widened(b.cpu(), scale_b, (1, 32)).T
    for scales in (scale_a, scale_b.T), (swizzled(scale_a), swizzled(scale_b)):
        result = fp8.scaled_mm(a, b.T, *(x.to(device) for x in scales), out_dtype=torch.float32)
        assert torch.equal(result.cpu().double(), expected)


def test_refusals():
    a, one, flat = codes(WIDTH, WIDTH), torch.ones(()), torch.ones(7).to(E8M0)
    for message, call in {
        "scale_result": lambda: fp8.scaled_mm(a, a.T, one, one, scale_result=one),
        "transpose it": lambda: fp8.scaled_mm(a, a.T, one, torch.ones(WIDTH, 1)),
        "`scale_b` is a float": lambda: fp8.scaled_mm(a, a.T, one, 1.0),
        "2048 swizzled": lambda: fp8.scaled_mm(a, a.T, flat, flat),
        "`out` is": lambda: fp8.scaled_mm(a, a.T, one, one, out_dtype=torch.half, out=one),
    }.items():
        with pytest.raises(tvm_fp8.Error, match=message):
            call()
