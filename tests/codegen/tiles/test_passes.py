"""Each pass of the tile route alone, by what it leaves in the IR."""

import ast
import functools

import pytest
import tvm
from tvm import tirx

from tests.support.tile_cases import BLOCKS, FAST, HOPPER, ROWS, scheduled, spec
from tvm_fp8.codegen import tile_passes
from tvm_fp8.codegen.tiles import budget, marks, ops
from tvm_fp8.codegen.tiles.kernel import Kernel, role_of
from tvm_fp8.ir import Call, find, op_name
from tvm_fp8.schedule import TileConfig

LARGE = {"n": 4096, "k": 1024, "out_dtype": "bfloat16"}
KERNELS = {
    "fast": (spec(**LARGE, **FAST, **ROWS), TileConfig(n=256, cluster=2, prefetch=2)),
    "blocks": (spec(**LARGE, **BLOCKS), TileConfig(n=192)),
    "fours": (spec(n=22016, k=11008, **BLOCKS), TileConfig(n=192, cluster=4, across=True)),
    "m_repeats": (spec(**LARGE, **ROWS), TileConfig(m_repeats=2)),
    "split": (spec(**LARGE), TileConfig(n=32, warpgroups=1, swap=True, split_k=4)),
    "contiguous": (spec(**LARGE, **BLOCKS, grouping="contiguous", groups=4), TileConfig()),
    "ping_pong": (  # its panels would fill shared memory to the last byte
        spec(**LARGE, **FAST, **ROWS),
        TileConfig(n=192, warpgroups=1, m_repeats=2, ping_pong=True),
    ),
    "grouped": (spec(**LARGE, grouping="masked", groups=4), TileConfig()),
}


@functools.cache
def every_stage(name):
    mod, stages = tirx.transform.BindTarget(HOPPER)(scheduled(*KERNELS[name]).mod), {}
    for step in tile_passes():
        mod = stages[step.info.name.removeprefix("fp8.")] = step(mod)
    return stages


def after(step, name):
    (loop,) = find(every_stage(name)[step]["main"].body, tirx.For, Kernel.matches)
    return Kernel.parse(loop, HOPPER)


def steps(stmt):
    """The names of our ops in program order, with repeats run together and pins left out."""
    names = [op_name(call).removeprefix("tirx.fp8.") for call in find(stmt, Call) if ".fp8." in op_name(call)]
    names = [name for name in names if name != "pin"]
    return " ".join(name for name, before in zip(names, [None, *names], strict=False) if name != before)


def role(kernel, name):
    return next(x for x in find(kernel.body, tirx.AttrStmt) if role_of(x) == name)


def k_loop(stmt):
    return next(x for x in find(stmt, tirx.For) if marks.has(x, marks.STAGES))


@pytest.mark.parametrize("name", KERNELS)
def test_every_stage_prints_as_python(name):
    for mod in every_stage(name).values():
        (function,) = [x for x in ast.walk(ast.parse(mod.script())) if isinstance(x, ast.FunctionDef)]
        assert [x.arg for x in function.args.args] == [x.name for x in mod["main"].params]


def test_binding_leaves_one_threads_program():
    kernel = after("BindThreads", "fast")
    assert (kernel.cluster, kernel.warpgroups) == (2, 2)
    assert not kernel.loops(marks.WARPGROUP) and not kernel.loops(marks.CLUSTER)


def test_a_groups_rows_bound_its_tile_loop():
    _, rows, columns = after("BindThreads", "grouped").loops(marks.TILE)
    assert "rows" in {var.name for var in find(rows.extent, tvm.ir.Var)}
    assert int(columns.extent) == 32


def test_a_tile_stages_only_its_own_clusters_scales():
    (scales,) = [x for x in after("BindThreads", "fours").buffers if x.name == "scale_b"]
    assert [*map(int, scales.shape)] == [4 * 192 // 128, 11008 // 128]


def test_only_the_operand_that_a_cluster_shares_is_multicast():
    loads = ops.LoadTile.within(after("LowerCopies", "fast").body)
    assert {x.source.source.name: x.blocks for x in loads} == {"a": 1, "b": 2}


@pytest.mark.parametrize("name", ["blocks", "contiguous"])
def test_the_copy_engine_fetches_the_scales_of_each_k_tile(name):
    loads = ops.LoadTile.within(after("LowerCopies", name).body)
    assert {x.source.source.name for x in loads} == {"a", "b", "scale_a"}


def test_each_fragment_becomes_one_threads_registers():
    sums = [x for x in after("DistributeFragments", "m_repeats").buffers if x.name.startswith("sum")]
    assert [int(x.shape[0]) for x in sums] == [64] * 3  # two running sums, and one partial sum for both


def test_split_k_sends_each_slice_before_it_waits():
    assert steps(after("DistributeFragments", "split").body).endswith("send expect wait")


def test_zeroing_is_folded_into_the_first_mma():
    mmas = ops.Mma.within(after("PlaceWaits", "m_repeats").body)
    assert [bool(mma.accumulate.value) for mma in mmas] == [False, True, True, True] * 2


@pytest.mark.parametrize(("name", "runs"), [("fast", 1), ("blocks", 1), ("m_repeats", 2)])
def test_a_stage_is_released_only_when_its_last_mma_has_ended(name, runs):
    loop = k_loop(after("PipelineStages", name).body)
    readers = [x for x in loop.body.seq if role_of(x) == "compute"]
    assert steps(readers) == "wait " + "mma_begin mma mma_commit mma_wait " * runs + "release"


def test_panels_with_no_slot_leave_during_the_next_k_loop():
    kernel = after("OverlapEpilogue", "fast")
    (staging,) = [x for x in kernel.buffers if x.name == "panels"]
    assert len(ops.StorePanel.within(k_loop(role(kernel, "compute")))) == 4 - int(staging.shape[0]) > 0
    crowded = role(after("OverlapEpilogue", "m_repeats"), "compute")
    assert not ops.StorePanel.within(k_loop(crowded))  # no spare registers


def test_each_role_keeps_only_its_own_steps():
    kernel = after("SpecialiseWarps", "blocks")
    assert steps(role(kernel, "setup")) == "barrier_init"
    assert steps(role(kernel, "load")) == "wait fence_proxy expect load_tile"
    assert steps(role(kernel, "fetch")) == "wait arrive"
    assert "load_tile" not in steps(role(kernel, "compute"))


def test_a_warpgroup_hands_over_before_its_mmas_end_and_touches_no_barrier_of_the_others_tile():
    kernel = after("AlternateTiles", "ping_pong")
    turn = role(kernel, "compute").body.seq[-1].body.body.seq[0]
    assert kernel.warpgroups == 2
    assert steps(turn.then_case).startswith("wait mma_begin mma mma_commit mma_wait release mma_wait release")
    assert steps(turn.else_case) == ""


def test_only_the_promotion_lies_between_a_rotated_loops_mmas():
    loop = k_loop(role(after("RotateKLoop", "m_repeats"), "compute"))
    assert int(loop.extent) == LARGE["k"] // 128 - 1
    assert (
        steps(loop.body) == "wait mma_wait mma_begin mma mma_commit release mma_wait mma_begin mma mma_commit"
    )


def test_only_prefetches_precede_the_wait_for_the_previous_kernel():
    kernel = after("MakePersistent", "fast")
    assert steps(role(kernel, "prefetch")) == "prefetch_tile"
    assert steps(role(kernel, "load")).startswith("wait_for_grid start_next_grid wait")
    assert all(steps(role(kernel, name)).startswith("wait_for_grid") for name in ("fetch", "compute"))


@pytest.mark.parametrize("name", KERNELS)
def test_the_arena_is_aligned_and_nothing_in_it_overlaps(name):
    kernel = after("PlanArena", name)
    spans = sorted((x.offset, budget.size(buffer), buffer.name) for buffer, x in kernel.storage.items())
    ends = [start + size for start, size, _ in spans]
    assert all(end <= start for end, (start, _, _) in zip(ends, spans[1:], strict=False))
    assert ends[-1] <= budget.layout(kernel)[1] <= 232448
    assert all(start % 1024 == 0 for start, _, name in spans if name[:2] in ("a_", "b_", "pa"))


@pytest.mark.parametrize("name", KERNELS)
def test_emission_leaves_none_of_our_ops(name):
    assert steps(every_stage(name)["EmitInstructions"]["main"].body) == ""
