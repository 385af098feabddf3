"""Hand schedules that cannot be lowered are refused, with the loop and the rule."""

import pytest
import tvm
from tvm import s_tir, te, tirx

import tvm_fp8
from tests.support.gemm_oracle import assert_equal, integers, product
from tests.support.tile_cases import FAST, HOPPER, ROWS, run, scheduled, spec
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.ir import find, rewrite, seq, substitute
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.schedule import TileConfig, schedule_matmul, stages
from tvm_fp8.tensor_intrin.ops import MMA_ASYNC

E4M3 = "float8_e4m3fn"


def matmul(k=512, transposed=False):
    a = te.placeholder((256, k), E4M3, "a")
    b = te.placeholder((k, 256) if transposed else (256, k), E4M3, "b")
    r = te.reduce_axis((0, k), "k")
    rows = te.compute((256, k), lambda j, x: b[x, j], "b_rows") if transposed else b
    total = te.compute(
        (256, 256), lambda i, j: te.sum(a[i, r].astype("float32") * rows[j, r].astype("float32"), r), "total"
    )
    return te.create_prim_func([a, b, te.compute((256, 256), lambda i, j: total[i, j] + 1, "out")])


def by_hand(fault="", stages=2, warpgroups=2, k_steps=4, depth=512):
    sch = s_tir.Schedule(matmul(depth, transposed=fault == "transposed"))
    total, out = sch.get_sblock("total"), sch.get_sblock("out")
    i, j, k = sch.get_loops(total)
    tile_row, warpgroup, i = sch.split(i, [None, warpgroups, 64])
    tile_column, j = sch.split(j, [None, 128])
    k_tile, k_step, k = sch.split(k, [None, k_steps, 32])
    sch.reorder(tile_row, tile_column, k_tile, warpgroup, k_step, i, j, k)
    sch.set_scope(total, 0, "local")
    sch.reverse_compute_at(out, tile_column, preserve_unit_loops=True)
    marks = []
    for operand in (0, 1):
        copy = sch.cache_read(total, operand, "shared.dyn")
        if fault == "transposed" and operand:
            sch.compute_inline(sch.get_sblock("b_rows"))
        sch.compute_at(copy, tile_column if fault == "copied once" else k_tile, preserve_unit_loops=True)
        marks += [(loop, "fp8.copy") for loop in sch.get_loops(copy)[-2:] if fault != "unmarked copy"]
    zero = sch.get_loops(sch.decompose_reduction(total, k_tile))[-3:]
    rows, columns = sch.get_loops(out)[-2:]
    group, rows = sch.split(rows, [None, 32 if fault == "low fragment" else 64])
    if fault == "columns first":
        sch.reorder(zero[2], zero[1])
    for first, *fragment in (zero, (group, rows, columns)):
        marks += [(first, "fp8.warpgroup")] * (fault != "one warpgroup" or first is zero[0])
        marks += [(loop, "fp8.fragment") for loop in fragment]
    marks += [(warpgroup, "fp8.warpgroup"), (tile_column, "fp8.tile")]
    marks += [(tile_row, "fp8.tile")] * (fault != "no tiles")
    for loop, mark in marks:
        sch.annotate(loop, mark, 1)
    if fault == "crowded ping-pong":
        sch.annotate(k_tile, "fp8.ping_pong", 1)
    if stages:
        sch.annotate(k_tile, "fp8.stages", stages)
    sch.tensorize(i, tvm_fp8.tensor_intrin.get_intrin("wgmma_m64n128k32_e4m3_e4m3"))
    return sch.mod


@pytest.mark.parametrize("k_steps", [1, 2, 4, 8])
def test_a_k_tile_of_any_width_builds(k_steps):
    assert tvm_fp8.assembly(by_hand(k_steps=k_steps), HOPPER).count("wgmma.mma_async") == k_steps


@pytest.mark.gpu.with_args(Feature.WGMMA)
@pytest.mark.parametrize(
    "choices", [*({"k_steps": x} for x in (1, 2, 4, 8)), {"fault": "copied once", "depth": 256}], ids=str
)
def test_each_swizzle_and_several_slabs_are_exact(choices):
    a, b = (integers((256, choices.get("depth", 512)), E4M3, seed) for seed in (0, 1))
    got = run(tvm_fp8.compile(by_hand(**choices)), [a, b], (256, 256), "float32", tvm.cuda())
    assert_equal(got, product(a, b) + 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fault": "transposed"}, "loop ax0.*K is contiguous"),
        ({"fault": "copied once"}, "a 131072, b 131072.*a smaller tile"),
        ({"fault": "unmarked copy"}, 'loop ax1.*marked "fp8.copy"'),
        ({"fault": "low fragment"}, "loop ax0_0.*1 to 3 iterations"),
        ({"fault": "columns first"}, "loop j_1_init.*64 rows, outermost"),
        ({"fault": "crowded ping-pong"}, "loop k_0.*tiles of one warpgroup"),
        ({"fault": "one warpgroup"}, 'loop ax0_1.*"fp8.warpgroup" loop of 2'),
        ({"fault": "no tiles"}, 'loop i_0.*marked "fp8.tile"'),
        ({"stages": 0}, 'exactly one loop must be marked "fp8.stages"'),
        ({"stages": 1}, "loop k_0.*at least 2 stages"),
        ({"stages": 8}, "loop k_0: 8 stages need \\d+ bytes of shared memory.*fewer stages"),
        ({"warpgroups": 4}, "1 to 3 iterations"),
    ],
    ids=str,
)
def test_each_fault_is_named(arguments, message):
    with pytest.raises(tvm_fp8.Error, match=message):
        tvm_fp8.compile(by_hand(**arguments), HOPPER)


@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_100a", "gfx942", "llvm"])
def test_another_architecture_is_refused(target):
    with pytest.raises(tvm_fp8.Error, match=f"loop k_1: {target} has no wgmma_m64n128k32.*sm_90a"):
        tvm_fp8.compile(by_hand(), target)


def lowered_blocks():
    """Loops and stores, where faults that no primitive can make are easy to plant."""
    first, *_ = tvm_fp8.codegen.tile_passes()
    return tvm.tirx.transform.StmtSimplify()(first(by_hand()))


def with_after_the_mma(extra):
    """The module, with `extra(the MMA's statement, the zeroing nest)` after the MMA."""
    func = lowered_blocks()["main"]
    zero = next(x for x in find(func.body, tirx.For) if x.loop_var.name == "i_2_init")
    body = rewrite(func.body, tirx.Evaluate, lambda mma: seq(mma, extra(mma, zero)))
    return func.with_body(body)


def test_accumulators_touched_in_flight_are_refused():
    def zero_again(mma, zero):
        (warpgroup,) = [v for v in set(find(mma, tvm.ir.Var)) if v.name == "i_1"]
        return substitute(zero, {v: warpgroup for v in find(zero, tvm.ir.Var) if v.name == "i_1_init"})

    with pytest.raises(tvm_fp8.Error, match=r"loop i_2_init.*while MMAs into it are in flight"):
        tvm_fp8.compile(with_after_the_mma(zero_again), HOPPER)


def test_ping_pong_with_split_k_is_refused():
    sch = scheduled(spec(k=1168, **FAST), TileConfig(n=32, warpgroups=1, split_k=2))
    loops = (loop for block in sch.get_child_blocks(stages.root(sch)) for loop in sch.get_loops(block))
    sch.annotate(next(x for x in loops if "fp8.stages" in sch.get(x).annotations), "fp8.ping_pong", 1)
    with pytest.raises(tvm_fp8.Error, match="cannot go with split-K"):
        tvm_fp8.compile(sch.mod, HOPPER)


def test_mixed_variants_are_refused():
    def another(mma, _):
        return MMA_ASYNC("wgmma_m64n128k32_e5m2_e4m3", *mma.value.args[1:])

    with pytest.raises(tvm_fp8.Error, match=r"loop k_1.*one instruction, not .*e4m3_e4m3 and .*e5m2_e4m3"):
        tvm_fp8.compile(with_after_the_mma(another), HOPPER)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TileConfig(n=20), "multiple of 8"),
        (TileConfig(warpgroups=1, ping_pong=True), "ping_pong.*fast accumulation"),
        (TileConfig(n=256), "registers.*lower n"),
        (TileConfig(stages=9), "shared memory.*fewer stages"),
        (TileConfig(stages=1), "at least 2 stages"),
        (TileConfig(cluster=2, split_k=2), "either `cluster` or `split_k`"),
        (TileConfig(warpgroups=4), "at most 3 warpgroups"),
        ({"n": 128}, "takes a TileConfig, not a dict"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused(config, message):
    with pytest.raises(tvm_fp8.Error, match=message):
        schedule_matmul(gemm_func(spec(**ROWS)), HOPPER, config)
