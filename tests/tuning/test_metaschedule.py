"""Our parts in a user's own MetaSchedule run."""

import logging
import sys
import types

import numpy as np
import pytest
import tvm
from tvm import relax, s_tir, te, tirx
from tvm.s_tir import meta_schedule as ms

import tvm_fp8
from tests.support import gemm_oracle
from tvm_fp8 import tuning
from tvm_fp8.ir import find
from tvm_fp8.records import annotations
from tvm_fp8.tuning import rules

M, N, K, H = 32, 64, 128, 32


@pytest.fixture(autouse=True)
def _without_stock_intrinsics(monkeypatch):
    """TuneContext imports them, which takes half a minute, and these rules use none."""
    if "tvm.s_tir.tensor_intrin" not in sys.modules:
        monkeypatch.setitem(sys.modules, "tvm.s_tir.tensor_intrin", types.ModuleType("empty"))


@pytest.fixture(autouse=True)
def _forget_loggers():
    """MetaSchedule cannot set up its logger again once pytest has added handlers to it."""
    yield
    logger = logging.getLogger("tvm.s_tir.meta_schedule")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="module")
def parts():
    return {"builder": tuning.Builder(workers=1), "runner": tuning.Runner()}


def few():
    return ms.search_strategy.EvolutionarySearch(
        population_size=24, init_min_unmeasured=2, genetic_num_iters=1
    )


def linear(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute(
        (a.shape[0], b.shape[0]),
        lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k),
        "linear",
    )


def two_layers():
    """An FP8 matmul with a ReLU, then a float32 one, which is for TVM's rules."""
    a, b = te.placeholder((M, K), "float8_e4m3fn", "a"), te.placeholder((N, K), "float8_e4m3fn", "b")
    c, first = te.placeholder((H, N), "float32", "c"), linear(a, b)
    relu = te.compute(first.shape, lambda i, j: te.max(first[i, j], 0.0), "relu")
    return te.create_prim_func([a, b, c, linear(relu, c)])


def operands():
    (a, b, *_), wide = gemm_oracle.problem((M, K), (N, K))
    c = gemm_oracle.integers((H, N), "float32")
    return (a, b, c), np.maximum(gemm_oracle.product(*wide), 0) @ c.T


def test_tune_tir_leaves_other_blocks_to_tvm(parts, records):
    target, func = tvm_fp8.target("llvm"), two_layers()
    space, model = tuning.space_generator(target), tuning.CostModel(seeds=2)
    database = ms.tune_tir(
        func, target, str(records), 3, space=space, strategy=few(), cost_model=model, **parts
    )

    trials = database.get_all_tuning_records()
    assert len(trials) == 3 and all(float(x.run_secs[0]) < 1 for x in trials)
    sch = ms.tir_integration.compile_tir(database, func, target)
    assert "SamplePerfectTile" in [x.kind.name for x in sch.trace.insts]
    assert [x.source for x in tvm_fp8.explain(sch.mod, target)] == ["trace"]
    arrays, expected = operands()
    for kernel in (tvm_fp8.compile(sch.mod, target), tvm.compile(sch.mod, target, tir_pipeline="fp8")):
        tensors = [tvm.runtime.tensor(x) for x in (*arrays, gemm_oracle.poison((M, H)))]
        kernel(*tensors)
        np.testing.assert_array_equal(tensors[-1].numpy(), expected)
    # The plain function finds the matmul's config in MetaSchedule's own files.
    assert [x.source for x in tvm_fp8.explain(func, target)] == ["user", "heuristic"]


def test_tune_relax_tunes_our_tasks_and_tvms(parts, tmp_path):
    target = tvm_fp8.target("llvm")
    arrays, expected = operands()
    a, b, c = (
        relax.Var(n, relax.TensorType(x.shape, str(x.dtype))) for n, x in zip("abc", arrays, strict=True)
    )
    builder = relax.BlockBuilder()
    with builder.function("main", [a, b, c]):
        first = relax.op.nn.relu(relax.op.linear(a, b, out_dtype="float32"))
        builder.emit_func_output(relax.op.linear(first, c))
    mod = relax.transform.LegalizeOps()(builder.get())

    settings = {"space": tuning.space_generator(target), "strategy": few(), "cost_model": tuning.CostModel()}
    database = ms.relax_integration.tune_relax(
        mod, {}, target, str(tmp_path), 2, 1, ["matmul"], **settings, **parts
    )
    trials = database.get_all_tuning_records()
    assert all(float(x.run_secs[0]) < 1 for x in trials)
    assert sorted("fp8.config" in str(x.trace) for x in trials) == [False, True]

    with target, database:
        mod = relax.transform.MetaScheduleApplyDatabase()(mod)
    machine = relax.VirtualMachine(tvm.compile(mod, target, tir_pipeline="fp8"), tvm.cpu())
    np.testing.assert_array_equal(machine["main"](*map(tvm.runtime.tensor, arrays)).numpy(), expected)


def first_candidate(target):
    context = ms.TuneContext(
        two_layers(), target=tvm_fp8.target(target), space_generator=rules.with_stock_rules("cuda"),
        search_strategy=few(), num_threads=1, rand_state=1,
    )  # fmt: skip
    context.pre_tuning(4, 4, cost_model=tuning.CostModel())
    candidate = context.generate_measure_candidates()[0]
    (features,) = tuning.MatmulFeatures().extract_from(context, [candidate])
    (func,) = candidate.sch.mod.functions.values()
    (choice, *_), (heuristic, *_) = (tvm_fp8.explain(x, target) for x in (func, two_layers()))
    assert (choice.source, choice.config) == ("trace", heuristic.config)
    return func, features.numpy()


def test_a_gpu_candidate_has_our_tensor_cores_beside_tvms_threads():
    func, features = first_candidate("sm_89")
    theirs = find(annotations.erase(func), tirx.For, lambda x: x.thread_binding is not None)
    assert theirs and not find(theirs, s_tir.SBlock, lambda block: block.name_hint == "relu")
    assert len(features) > 1
    ptx = tvm_fp8.assembly(func, "sm_89")
    assert "mma.sync" in ptx and ptx.count(".entry") == 2


@pytest.mark.parametrize(("arch", "instruction"), [("sm_90a", "wgmma.mma_async"), ("sm_100a", "tcgen05.mma")])
def test_tvms_rules_keep_out_of_a_function_with_a_tile_kernel(arch, instruction):
    func, features = first_candidate(arch)
    assert len(features) == 1
    assert instruction in tvm_fp8.assembly(func, arch)
    with pytest.raises(tvm_fp8.Error, match="compile it for the target that it was tuned for"):
        tvm_fp8.assembly(func, "llvm")
