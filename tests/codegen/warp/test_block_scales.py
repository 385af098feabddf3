"""The instructions that apply MX scales themselves: assembled, simulated, and run given an sm_120 card."""

import dataclasses
import re

import numpy as np
import pytest
from tvm import te

import tvm_fp8
from tests.support.blackwell_cases import E2M1, E2M3, E3M2, MX
from tests.support.gemm_oracle import E4M3, E5M2, assert_equal, integers, product, scales, widened
from tests.support.tile_cases import problem, spec
from tests.support.warp_kernels import first_architecture, on_gpu, sass, simulated
from tvm_fp8 import tir
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import WarpConfig, schedule_matmul, warp_family
from tvm_fp8.tensor_intrin import INSTRUCTIONS, get_intrin_group, synchronous, warp
from tvm_fp8.tensor_intrin.layout import FragmentLayout

E8M0 = "float8_e8m0fnu"
ARCHITECTURES = ("sm_120a", "gfx950")
GPU = pytest.mark.gpu.with_args(Feature.MMA_F8F6F4)
PAIRS = {(E4M3, E2M3), (E3M2, E5M2), (E2M1, E2M1)}  # each format, and each kind of instruction


def sample(rows):
    return [
        pytest.param(x, id=x.name, marks=() if (x.a.dtype, x.b.dtype) in PAIRS else pytest.mark.exhaustive)
        for x in rows
    ]


def with_row(row, gemm, tiling):
    func, target = gemm_func(gemm), tvm_fp8.target(first_architecture(row))
    at = warp_family.instructions(recognize(func), target).index(row)
    return tir.scheduled(schedule_matmul(func, target, WarpConfig(*tiling, at)).mod, target)


def any_finite(shape, dtype, seed):
    """Every bit of FP6 and FP4 is used, and sums stay exact."""
    if dtype in (E4M3, E5M2):
        return integers(shape, dtype, seed)
    return np.random.default_rng(seed).integers(0, 1 << int(dtype[5]), shape, np.uint8).view(dtype)


def ragged(run, row):
    """(the result, float64's)"""
    m, n, k, tiling = 37, 41, 384, (32, 32, 128, 1, 2, 2)
    operands = any_finite((m, k), row.a.dtype, 0), any_finite((n, k), row.b.dtype, 1)
    factors = [(scales("1x32", x.shape).astype("float32").clip(0.5, 2)).astype(E8M0) for x in operands]
    mod = with_row(row, spec(n, k, a_dtype=row.a.dtype, b_dtype=row.b.dtype, **MX), tiling)
    got = run(mod, first_architecture(row), [*operands, *factors], (m, n), "float32")
    return got, product(*map(widened, operands, ("1x32",) * 2, factors))


@pytest.mark.parametrize("row", sample(warp.MMA_SCALED + warp.MFMA_SCALED))
def test_a_ragged_gemm_in_the_simulator(row):
    assert_equal(*ragged(simulated, row))


@GPU
@pytest.mark.parametrize("row", warp.MMA_SCALED, ids=lambda row: row.name)
def test_a_ragged_gemm_on_the_gpu(row):
    assert_equal(*ragged(on_gpu, row))


@pytest.mark.parametrize("name", ["mma_m16n8k32_e4m3_e4m3_mx", "mfma_m16n16k128_e4m3_e4m3_mx"])
def test_scales_in_the_wrong_lanes_are_noticed(name, monkeypatch):
    row = INSTRUCTIONS[name]
    layout = FragmentLayout(row.scales[0].layout.thread_digits[::-1], row.scales[0].layout.value_digits)
    wrong = dataclasses.replace(
        row, scales=(dataclasses.replace(row.scales[0], layout=layout), row.scales[1])
    )
    monkeypatch.setitem(synchronous._ROWS, name, wrong)
    assert not np.array_equal(*ragged(simulated, row))


@pytest.mark.parametrize("row", sample(warp.MMA_SCALED + warp.MFMA_SCALED))
def test_each_row_becomes_its_instruction(row, tmp_path):
    gemm = spec(16, 128, a_dtype=row.a.dtype, b_dtype=row.b.dtype, m=16, **MX)
    mod = with_row(row, gemm, (16, 16, 128, 1, 1, 2))
    if row.family == "mma":
        opcode = "OMMA.SF.16864" if row.a.packed else "QMMA.SF.16832"
        expected = f"{opcode}.F32.{row.a.short_name}.{row.b.short_name}.E8".upper()
        assert set(re.findall(r"\b\wMMA\S+", sass(mod, "sm_120a", tmp_path))) == {expected}
        return
    (line,) = re.findall(r"v_mfma.*", tvm_fp8.assembly(mod, "gfx950"))
    spans = [int(last) - int(first) + 1 for first, last in re.findall(r"\[(\d+):(\d+)\]", line)]
    assert line.startswith("v_mfma_scale_f32_16x16x128_f8f6f4 ")
    assert spans[:3] == [4, int(row.a.dtype[5]), int(row.b.dtype[5])]  # a register for each bit of a value


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    ("m", "fields"),
    [
        (21, {"grouping": "contiguous", "groups": 3, "b_dtype": E2M1, "out_dtype": "bfloat16"}),
        (1, {"m": 1, "k": 80, "bias": "float32"}),
        pytest.param(5, {"m": 5, "n": 1}, marks=pytest.mark.exhaustive),
        pytest.param(19, {"grouping": "masked", "groups": 3}, marks=pytest.mark.exhaustive),
        pytest.param(19, {"grouping": "batched", "groups": 2, "a_dtype": E2M3}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_compile_picks_them(arch, m, fields):
    gemm = spec(**{"n": 24, "k": 256, "expected_rows": 32, **MX, **fields})
    mod = tir.scheduled(gemm_func(gemm), tvm_fp8.target(arch))
    assert re.search(r'mma_sync\("\w+_mx"', mod.script())
    inputs, expected = problem(gemm, m)
    assert_equal(simulated(mod, arch, inputs, expected.shape, gemm.out_dtype), expected, gemm.out_dtype)


def own_spelling(blocks, rising):
    """B comes first, and its scales are stored transposed. A third factor may rise with the block."""
    a, b = (te.placeholder((rows, blocks * 32), E4M3) for rows in (20, 24))
    scale_a, scale_b = te.placeholder((20, blocks), E8M0), te.placeholder((blocks, 24), E8M0)
    k, block = te.reduce_axis((0, 32)), te.reduce_axis((0, blocks))

    def term(g, i, j):
        return te.sum(b[j, g * 32 + k].astype("float32") * a[i, g * 32 + k].astype("float32"), k)

    def scaled(i, j):
        value = (
            scale_b[block, j].astype("float32") * partial[block, i, j] * scale_a[i, block].astype("float32")
        )
        return te.sum(value * (block + 1).astype("float32") if rising else value, block)

    partial = te.compute((blocks, 20, 24), term)
    return te.create_prim_func([a, b, scale_a, scale_b, te.compute((20, 24), scaled)])


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    ("blocks", "rising", "native"), [(8, False, True), (3, False, False), (4, True, False)]
)
def test_a_matmul_of_ones_own(arch, blocks, rising, native):
    mod = tir.scheduled(own_spelling(blocks, rising), tvm_fp8.target(arch))
    assert re.search(r'mma_sync\("(\w+)"', mod.script())[1].endswith("_mx") == native
    a, b = integers((20, blocks * 32)), integers((24, blocks * 32))
    scale_a, scale_b = scales("1x32", a.shape), scales("1x32", b.shape)
    scale_a[3, 1] = np.nan
    expected = product(
        widened(a, "1x32", scale_a) * (np.arange(blocks * 32) // 32 * rising + 1), widened(b, "1x32", scale_b)
    )
    assert_equal(simulated(mod, arch, [a, b, scale_a, scale_b.T], (20, 24), "float32"), expected)


def test_a_large_gemm_stages_only_packed_bytes_and_does_not_spill(tmp_path):
    func = gemm_func(spec(4096, 4096, b_dtype=E2M1, **MX))
    text = sass(tir.scheduled(func, tvm_fp8.target("sm_120a")), "sm_120a", tmp_path)
    assert set(re.findall(r"\b(LDGSTS|LDG|STS|FMUL|FFMA)\b", text)) == {"LDGSTS"}
    text = tvm_fp8.assembly(func, "gfx950")
    assert "v_mfma_scale" in text and re.findall(r"\.private_segment_fixed_size: (\d+)", text) == ["0"]


@pytest.mark.parametrize(("arch", "name"), [("sm_120a", "mma_m16n8k32"), ("gfx950", "mfma_m16n16k32")])
def test_a_record_from_before_these_rows_keeps_its_instruction(arch, name):
    sch = schedule_matmul(gemm_func(spec(**MX)), arch, WarpConfig(32, 32, 32, 1, 2, 2, 0))
    assert f'mma_sync("{name}_e4m3_e4m3"' in sch.mod.script()


def test_refusals():
    with pytest.raises(tvm_fp8.Error, match="takes block scales"):
        get_intrin_group("mma_m16n8k64_e2m1_e2m1_mx")
    with pytest.raises(tvm_fp8.Error, match="a multiple of 128 deep that divides K"):
        with_row(warp.MFMA_SCALED[0], spec(k=384, **MX), (32, 32, 256, 1, 2, 2))
