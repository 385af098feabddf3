"""Whole GEMMs from the shared schedule, against float64."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tvm import s_tir, te

import tvm_fp8
from tests.support import nvidia_stand_ins
from tests.support.gemm_oracle import E4M3, E5M2, assert_equal, product, scales, widened
from tests.support.spellings import SPELLINGS
from tests.support.warp_kernels import extremes, first_architecture, matmul, on_gpu, simulated
from tvm_fp8 import ir, tir
from tvm_fp8.hardware import targets
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import warp_family
from tvm_fp8.schedule.warp import WarpConfig
from tvm_fp8.tensor_intrin import warp

FNUZ = "float8_e4m3fnuz", "float8_e5m2fnuz"
GPU = pytest.mark.gpu.with_args(Feature.MMA_FP8)
NO_SHRINKING = [Phase.generate]  # each try is a compilation
PATHS = [  # one of each kind of code
    ("sm_89", (E4M3, E5M2)),
    ("sm_80", (E5M2, E4M3)),
    ("sm_80", ("int8", "uint8")),
    ("sm_90a", ("bfloat16", E4M3)),
    ("sm_86", ("bfloat16", "bfloat16")),
    ("gfx90a", ("float16", "float16")),
    ("gfx1200", ("bfloat16", "bfloat16")),
    ("gfx1201", (E4M3, E5M2)),
    ("gfx942", FNUZ),
    ("gfx950", (E5M2, E4M3)),
]
NVIDIA_PATHS = [path for path in PATHS if path[0].startswith("sm")]


def stored(kind, scale):
    """As `gemm_func` takes it."""
    if kind == "1x128":
        return np.pad(scale.T, ((0, 0), (0, -len(scale) % 4)), constant_values=np.nan)
    return scale.reshape(scale.shape or 1)


def check(run, arch, dtypes, shape, choose=None, kinds=("none", "none"), symbolic=True, **options):
    (m, n, k), target = shape, tvm_fp8.target(arch)
    plain_integers = "int" in dtypes[0] and kinds == ("none", "none")
    options = {"out_dtype": "int32" if plain_integers else "float32", "expected_rows": m, **options}
    spec = GemmSpec(n, k, *dtypes, scale_a=kinds[0], scale_b=kinds[1], m=None if symbolic else m, **options)
    sch = s_tir.Schedule(func := gemm_func(spec))
    found = recognize(func)
    warp_family.apply(sch, found, (choose or warp_family.heuristic)(found, target), target)

    operands = extremes((m, k), dtypes[0]), extremes((n, k), dtypes[1], seed=1)
    if not plain_integers and "int" in dtypes[0]:  # scaled sums are float32, and must stay exact there
        operands = [x // 16 for x in operands]
    factors = [
        scales(kind, x.shape, seed) for seed, (kind, x) in enumerate(zip(kinds, operands, strict=True))
    ]
    expected = product(*map(widened, operands, kinds, factors))
    inputs = [*operands, *[stored(kind, x) for kind, x in zip(kinds, factors, strict=True) if x is not None]]
    if spec.bias:
        inputs.append(extremes((1, n), spec.bias)[0])
        expected = expected + inputs[-1].astype("float64")
    got = run(tir.scheduled(sch.mod, target), arch, inputs, (m, n), spec.out_dtype)
    if plain_integers:
        np.testing.assert_array_equal(got, expected)
    else:
        assert_equal(got, expected, spec.out_dtype)


def forcing(row, config):
    def choose(found, target):
        return WarpConfig(*config, instruction=warp_family.instructions(found, target).index(row))

    return choose


@pytest.mark.parametrize("row", warp.RDNA4_WMMA + warp.CDNA_MFMA, ids=lambda row: row.name)
def test_each_amd_instruction_in_a_ragged_gemm(row):
    choose = forcing(row, (2 * row.shape.m, 2 * row.shape.n, 32, 1, 2, 2))
    check(simulated, first_architecture(row), (row.a.dtype, row.b.dtype), (37, 67, 80), choose)


@GPU
@pytest.mark.parametrize(
    "row", warp.MMA_FP8 + warp.MMA_INT8 + warp.MMA_HALVES + warp.MMA_WIDENING, ids=lambda row: row.name
)
def test_each_nvidia_instruction_in_a_ragged_gemm(row):
    choose = forcing(row, (64, 64, 64, 2, 2, 3))
    check(on_gpu, first_architecture(row), (row.a.dtype, row.b.dtype), (203, 333, 464), choose)


SCALINGS = [
    (("tensor", "row"), {"bias": "float32", "out_dtype": "bfloat16", "accumulate": "fast"}),
    (("1x128", "128x128"), {}),
    (("1x128", "1x128"), {"symbolic": False, "out_dtype": "float16"}),
]


@pytest.mark.parametrize(("arch", "dtypes"), PATHS)
@pytest.mark.parametrize(("kinds", "options"), SCALINGS[:2])
def test_scales_in_the_simulator(arch, dtypes, kinds, options):
    def choose(found, target):
        return WarpConfig(16, 32, 128, 1, 2, 2)

    check(simulated, arch, dtypes, (19, 40, 272), choose, kinds, **options)


@GPU
@pytest.mark.parametrize(("arch", "dtypes"), NVIDIA_PATHS)
@pytest.mark.parametrize(("kinds", "options"), SCALINGS)
def test_scales_on_the_gpu(arch, dtypes, kinds, options):
    check(on_gpu, arch, dtypes, (300, 392, 1152), None, kinds, **options)


def any_config(run, paths, largest, data):
    arch, dtypes = data.draw(st.sampled_from(paths))
    shape = [data.draw(st.integers(1, top)) for top in largest]
    shape[2] = data.draw(st.sampled_from([shape[2], -(-shape[2] // 16) * 16]))
    kinds, options = data.draw(st.sampled_from([(("none", "none"), {}), *SCALINGS]))

    def choose(found, target):
        return data.draw(st.sampled_from(warp_family.space(found, target)))

    check(run, arch, dtypes, shape, choose, kinds, **{"symbolic": data.draw(st.booleans()), **options})


@settings(max_examples=12, phases=NO_SHRINKING)
@given(st.data())
def test_any_config_in_the_simulator(data):
    any_config(simulated, PATHS, (40, 40, 200), data)


@GPU
@pytest.mark.parametrize("path", NVIDIA_PATHS, ids=str)
@settings(max_examples=5, phases=NO_SHRINKING)
@given(data=st.data())
def test_any_config_on_the_gpu(path, data):
    any_config(on_gpu, [path], (600, 600, 900), data)


@pytest.mark.parametrize("run", [simulated, pytest.param(on_gpu, marks=GPU)])
@pytest.mark.parametrize(("shape", "symbolic"), [((0, 24, 32), True), ((1, 1, 16), False)])
def test_degenerate_shapes(run, shape, symbolic):
    check(run, "sm_89", (E4M3, E4M3), shape, symbolic=symbolic)


@pytest.mark.parametrize(("accumulate", "expected"), [("precise", 2**16 + 128), ("fast", 2**16)])
def test_precise_sums_outlast_a_tensor_core_that_keeps_few_bits(accumulate, expected, monkeypatch):
    """The first block of K sums to 2^16, beside which a bfloat16 accumulator loses the second one's terms."""

    def coarse(warp, words, operands, writers):
        rounding = [lambda w, x, to=to: to(w, x.astype("bfloat16").astype("float32")) for to in writers[:4]]
        exact(warp, words, operands, rounding)

    exact = nvidia_stand_ins._INSTRUCTIONS["mma(_int)?"]
    monkeypatch.setitem(nvidia_stand_ins._INSTRUCTIONS, "mma(_int)?", coarse)
    a, b = np.ones((16, 256), E4M3), np.ones((8, 256), E4M3)
    a[:, :128], b[:, :128] = 32, 16
    func = gemm_func(GemmSpec(8, 256, out_dtype="float32", accumulate=accumulate, m=16))
    got = simulated(tir.scheduled(func, tvm_fp8.target("sm_89")), "sm_89", [a, b], (16, 8), "float32")
    assert_equal(got, np.full((16, 8), expected))


def test_block_scales_on_a_matrix_narrower_than_a_tile():
    def choose(found, target):
        return WarpConfig(16, 32, 128, 1, 1, 2)

    check(simulated, "sm_80", ("int8", "uint8"), (14, 18, 139), choose, ("1x128", "128x128"))


@pytest.mark.parametrize(
    ("run", "arch"), [(simulated, "sm_80"), (simulated, "gfx1200"), pytest.param(on_gpu, "sm_89", marks=GPU)]
)
def test_a_batch_with_b_stored_transposed_and_a_transposed_epilogue(run, arch):
    a, b = te.placeholder((2, 21, 48), E4M3, "a"), te.placeholder((2, 48, 20), E5M2, "b")
    residual, k = te.placeholder((2, 20, 21), "float32", "residual"), te.reduce_axis((0, 48), "k")
    c = te.compute(
        (2, 21, 20), lambda g, i, j: te.sum(b[g, k, j].astype("float32") * a[g, i, k].astype("float32"), k)
    )
    d = te.compute((2, 20, 21), lambda g, j, i: te.max(c[g, i, j], 0.0) + residual[g, j, i], "d")
    mod = tir.scheduled(te.create_prim_func([a, b, residual, d]), tvm_fp8.target(arch))
    assert "fp8.mma_sync" in mod.script()
    x, y, z = (extremes(tuple(map(int, t.shape)), str(t.dtype)) for t in (a, b, residual))
    expected = np.maximum(product(y.swapaxes(1, 2), x), 0) + z
    assert_equal(run(mod, arch, [x, y, z], z.shape, "float32"), expected)


def in_orders(orders, shape, dtype, through_views):
    """relu(a @ b.T) + bias, whose operands have the axes that `orders` names; g is a batch."""
    extents, k = dict(zip("gmnk", shape, strict=True)), te.reduce_axis((0, shape[-1]), "k")
    stored = [te.placeholder([extents[x] for x in order], dtype, order) for order in orders]

    def reader(x, order, rows):
        def read(g, i, r):
            return x[tuple({"g": g, rows: i, "k": r}[axis] for axis in order)]

        return te.compute([extents[axis] for axis in ("g", rows, "k")], read) if through_views else read

    (a, b), bias = map(reader, stored, orders, "mn"), te.placeholder(shape[2:3], dtype, "bias")
    c = te.compute(
        shape[:3], lambda g, i, j: te.sum(a(g, i, k).astype("float32") * b(g, j, k).astype("float32"), k)
    )
    d = te.compute(
        c.shape, lambda g, i, j: (te.max(c[g, i, j], 0.0) + bias[j].astype("float32")).astype(dtype)
    )
    return te.create_prim_func([*stored, bias, d])


# (architecture, the axes of a and b, (batch, M, N, K), dtype, through views, kernels)
ORDERS = [
    ("sm_80", ("gmk", "gkn"), (2, 19, 40, 72), "bfloat16", False, 1),
    ("sm_86", ("gkm", "gnk"), (1, 24, 21, 40), "float16", True, 1),
    ("sm_89", ("gkm", "kn"), (2, 40, 24, 37), "bfloat16", True, 1),
    ("sm_80", ("gkm", "gkn"), (1, 21, 24, 40), "float16", False, 2),  # rows of a are not aligned
    ("gfx942", ("gmk", "gkn"), (1, 19, 24, 40), "bfloat16", False, 2),
    ("gfx1201", ("gkm", "gnk"), (1, 24, 19, 40), "float16", True, 2),
]


def check_orders(run, arch, orders, shape, dtype, through_views):
    mod = tir.scheduled(in_orders(orders, shape, dtype, through_views), tvm_fp8.target(arch))
    extents = dict(zip("gmnk", shape, strict=True))
    a, b = (extremes([extents[axis] for axis in order], dtype) for order in orders)
    bias = extremes(shape[2:3], dtype)
    sums = np.einsum("{},{}->gmn".format(*orders), a.astype("float64"), b.astype("float64"))
    got = run(mod, arch, [a, b, bias], sums.shape, dtype)
    assert_equal(got, np.maximum(sums, 0) + bias.astype("float64"), dtype)
    return mod


@pytest.mark.parametrize("case", ORDERS, ids=str)
def test_16_bit_operands_in_either_major_order(case):
    (func,) = check_orders(simulated, *case[:-1]).functions.values()
    assert len(ir.statements(func.body.block.body)) == case[-1]


@GPU
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("orders", [(a, b) for a in ("gmk", "gkm") for b in ("gnk", "gkn")], ids=str)
def test_either_major_order_on_the_gpu(orders, dtype):
    check_orders(on_gpu, "sm_80", orders, (2, 520, 392, 264), dtype, False)


@pytest.mark.parametrize(("run", "arch"), [(simulated, "gfx1201"), pytest.param(on_gpu, "sm_89", marks=GPU)])
def test_contiguous_groups(run, arch):
    spec = GemmSpec(24, 144, out_dtype="float32", grouping="contiguous", groups=3, expected_rows=16)
    a, b, offsets = (
        extremes((45, 144), E4M3),
        extremes((3, 24, 144), E4M3),
        np.array([0, 19, 19, 40], "int32"),
    )
    expected = np.full((45, 24), np.nan)  # the last rows are in no group
    for group, rows in enumerate(map(slice, offsets, offsets[1:])):
        expected[rows] = product(a[rows], b[group])
    mod = tir.scheduled(gemm_func(spec), tvm_fp8.target(arch))
    assert_equal(run(mod, arch, [a, b, offsets], expected.shape, "float32"), expected)


@GPU
@pytest.mark.parametrize("name", ["weight_first", "half_activations", "scales_of_32", "quantized_on_the_way"])
def test_other_spellings(name):
    """On an H100, sm_90 has no wgmma and so takes this family."""
    local = targets.architecture(targets.local_gpu()).name
    SPELLINGS[name]().check(local.removesuffix("a"))


def test_the_space_never_saturates_and_holds_the_heuristics_choice():
    found, target = (
        recognize(gemm_func(GemmSpec(512, 512, "int8", "int8", "int32"))),
        tvm_fp8.target("sm_86"),
    )
    space, rows = warp_family.space(found, target), warp_family.instructions(found, target)
    assert warp_family.heuristic(found, target) in space
    assert {rows[config.instruction].name for config in space} == {"mma_m16n8k32_s8_s8", "mma_m16n8k16_s8_s8"}
    assert not any(warp_family.why_unfit(found, config, target) for config in space[::20])
    assert warp_family.why_unfit(found, WarpConfig(instruction=1), target)


@pytest.mark.parametrize(("run", "arch"), [(simulated, "sm_80"), pytest.param(on_gpu, "sm_80", marks=GPU)])
def test_all_extents_symbolic(run, arch):
    mod = tir.scheduled(matmul(*map(te.var, "mnk"), "uint8", "int8", "int32"), tvm_fp8.target(arch))
    a, b = extremes((9, 70), "uint8"), extremes((21, 70), "int8")
    np.testing.assert_array_equal(run(mod, arch, [a, b], (9, 21), "int32"), product(a, b))


@pytest.mark.parametrize(("run", "batch"), [(simulated, 3), pytest.param(on_gpu, 70_000, marks=GPU)])
def test_a_symbolic_batch(run, batch):
    spec = GemmSpec(8, 16, out_dtype="float32", grouping="batched", expected_rows=16)
    a, b = extremes((batch, 17, 16), E4M3), extremes((batch, 8, 16), E4M3)
    mod = tir.scheduled(gemm_func(spec), tvm_fp8.target("sm_89"))
    assert_equal(run(mod, "sm_89", [a, b], (batch, 17, 8), "float32"), product(a, b))
