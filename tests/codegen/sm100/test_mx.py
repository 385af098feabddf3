"""FP6, FP4 and MX through `quantize` and `gemm`, on every device, and their legalization."""

import numpy as np
import pytest
import tvm
from tvm import te

import tvm_fp8
from tests.support.blackwell_cases import E2M1, E2M3, E3M2, MX, of
from tests.support.gemm_oracle import E4M3, E5M2, assert_equal, problem, product
from tests.support.tile_cases import check, tensor
from tvm_fp8.hardware.formats import FORMATS
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.legalize import unpack
from tvm_fp8.match.matmul import recognize
from tvm_fp8.match.widening import widen_operands

KINDS = ("1x32", "1x32")
each_place = pytest.mark.parametrize("place", ["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def there(place, arrays):
    return [x if x is None or place == "numpy" else tensor(x, tvm.device(place)) for x in arrays]


def here(array):
    if isinstance(array, np.ndarray):
        return array
    return unpack(array) if str(array.dtype) in FORMATS else array.numpy()


@each_place
@pytest.mark.parametrize(
    ("dtypes", "kinds", "k"),
    [
        ((E4M3, E5M2), KINDS, 200),
        ((E2M1, E2M1), KINDS, 256),
        ((E3M2, E2M1), KINDS, 200),
        ((E4M3, E2M3), ("none", "none"), 256),
    ],
)
def test_exact(place, dtypes, kinds, k):
    arguments, wide = problem((37, k), (24, k), kinds, dtypes)
    assert_equal(here(tvm_fp8.gemm(*there(place, arguments), out_dtype="float32")), product(*wide))


@each_place
@pytest.mark.parametrize("dtype", [E4M3, E2M3, E2M1])
def test_gemm_takes_what_quantize_gives(place, dtype):
    random = np.random.default_rng(0)
    inputs = [
        (random.standard_normal((n, 256)) * 2.0 ** random.integers(-9, 9, (n, 1))).astype("f4")
        for n in (37, 24)
    ]
    (a, scale_a), (b, scale_b) = (tvm_fp8.quantize(x, dtype, (1, 32)) for x in there(place, inputs))
    got = here(tvm_fp8.gemm(a, b, scale_a, scale_b, out_dtype="float32"))
    wide = [
        here(q).astype("f8") * here(s).astype("f8").repeat(32, 1) for q, s in ((a, scale_a), (b, scale_b))
    ]
    assert (np.abs(got - product(*wide)) <= 2e-4 * product(*map(np.abs, wide))).all()


@pytest.mark.parametrize("place", ["numpy", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_groups(place):
    arguments, (a, b) = problem((37, 256), (2, 24, 256), KINDS, (E4M3, E2M1))
    *arguments, offsets = there(place, [*arguments, np.array([0, 10, 37], "int32")])
    got = tvm_fp8.grouped_gemm(*arguments, offsets=offsets, out_dtype="float32")
    assert_equal(here(got), np.concatenate([product(a[:10], b[0]), product(a[10:], b[1])]))


def test_swiglu_gemm_takes_them_too():
    (a, b, *scales), _ = problem((5, 128), (256, 128), KINDS, (E4M3, E2M1))
    got, expected = (tvm_fp8.swiglu_gemm(a, x, *scales) for x in (b, b.astype("float32").astype(E4M3)))
    assert got[0].astype("float32").any() and [x.tobytes() for x in got] == [x.tobytes() for x in expected]


def test_refusals():
    (a, b, scale_a, scale_b), _ = problem((4, 64), (8, 64), KINDS, (E2M1, E2M1))
    with pytest.raises(tvm_fp8.Error, match="MX scales go on both operands"):
        tvm_fp8.gemm(a, b, scale_a, 1.0)
    with pytest.raises(tvm_fp8.Error, match=r"must have shape \(8, 2\)"):
        tvm_fp8.gemm(a, b, scale_a, scale_b.T)
    with pytest.raises(tvm_fp8.Error, match="cannot multiply float4_e2m1fn by int16"):
        tvm_fp8.gemm(a, np.ones(b.shape, "int16"))


@pytest.mark.parametrize(
    ("gemm", "target", "instruction"),
    [
        (of(E2M1, E3M2), "sm_90a", "wgmma.mma_async"),
        (of(E4M3, E2M1, **MX), "sm_90a", "wgmma.mma_async"),
        (of(E2M1, E2M1), "gfx942", "v_mfma_f32"),
    ],
)
def test_other_gpus_use_their_fp8_tensor_cores(gemm, target, instruction):
    assert instruction in tvm_fp8.assembly(gemm_func(gemm), target)


def test_widening_keeps_the_result():
    gemm = of(E2M3, E2M1, **MX, n=24)
    func = widen_operands(gemm_func(gemm), lambda matmul: matmul.b.dtype == E4M3)
    assert (recognize(func).a.dtype, recognize(func).b.dtype) == (E4M3, E4M3)
    check(tvm_fp8.compile(func, "llvm"), gemm, 5, tvm.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("gemm", [of(E2M1, E3M2), of(E4M3, E2M1, **MX)], ids=["plain", "mx"])
def test_a_compiled_matmul_is_exact_on_any_gpu(gemm):
    check(tvm_fp8.compile(gemm_func(gemm)), gemm, 300, tvm.cuda())


@pytest.mark.parametrize(
    ("dtype", "block", "kind"), [(E4M3, 32, "mxf8f6f4"), (E2M1, 32, "mxf4"), (E2M1, 16, "mxf4nvf4")]
)
def test_one_sum_gets_the_block_scaled_instruction(dtype, block, kind):
    a, b = (te.placeholder((n, 256), dtype) for n in (64, 32))
    scale_dtype = E4M3 if block == 16 else "float8_e8m0fnu"
    scale_a, scale_b = (te.placeholder((n, 256 // block), scale_dtype) for n in (64, 32))
    k = te.reduce_axis((0, 256))

    def value(q, scale, row):
        return q[row, k].astype("float32") * scale[row, k // block].astype("float32")

    out = te.compute((64, 32), lambda i, j: te.sum(value(a, scale_a, i) * value(b, scale_b, j), k))
    func = te.create_prim_func([a, b, scale_a, scale_b, out])
    func = func.with_attr("fp8.unsigned_scales", True) if block == 16 else func
    assert f"kind::{kind}.block_scale" in tvm_fp8.assembly(func, "sm_100a")
