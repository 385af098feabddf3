"""Every pass of the package shows IR before and after in its docstring, and does what that shows."""

import ast
import functools
from pathlib import Path

import pytest
import tvm
from tvm import relax, s_tir, te
from tvm.script import tirx as T

import tvm_fp8
from tests.support.narrow_floats import E2M1, E4M3
from tests.support.pass_examples import Around, assert_as_documented, assert_refuses_as_documented, lower
from tests.support.warp_kernels import by_hand, one_warp
from tvm_fp8 import tir
from tvm_fp8.codegen import dependent_launch, division, tile_passes
from tvm_fp8.codegen.tiles.verify import verify_tiles
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.legalize import ComputeLegalize, StorageLegalize
from tvm_fp8.records import folders, lookup, record
from tvm_fp8.relax import pipeline, views

PACKAGE = Path(tvm_fp8.__file__).parent
MAKERS = ("prim_func_pass", "module_pass", "function_pass", "dataflowblock_pass")


def passes_in(source):
    """(name, docstring) for each definition that is made a pass by its decorator, or that makes one."""
    for node in ast.parse(source).body:
        for call in ast.walk(node):
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(MAKERS):
                arguments = [*call.args, *(x.value for x in call.keywords)]
                names = [x.value for x in arguments if isinstance(getattr(x, "value", 0), str)]
                is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
                text = (is_definition and ast.get_docstring(node, clean=False)) or ""
                yield (names[0].removeprefix("fp8.") if names else getattr(node, "name", "")), text


PASSES = {name: text for file in PACKAGE.rglob("*.py") for name, text in passes_in(file.read_text())}
AVX512 = tvm.target.Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"})


def built(func, arch):
    lower(tir.scheduled(func, tvm_fp8.target(arch)), arch)


@T.prim_func(s_tir=True)
def squares(x: T.Buffer((10,), E4M3), y: T.Buffer((10,), E4M3)):
    for i in range(3):
        for j in T.vectorized(4):
            if i * 4 + j < 10:
                y[i * 4 + j] = x[i * 4 + j] * x[i * 4 + j]


@T.prim_func(s_tir=True)
def halves(x: T.Buffer((1,), "bfloat16")):
    x[0] = x[0] * x[0]


@T.prim_func(s_tir=True)
def nibbles(x: T.Buffer((8,), E2M1), y: T.Buffer((8,), E2M1)):
    for i in T.vectorized(8):
        y[i] = x[i]


@T.prim_func(s_tir=True)
def indices(x: T.Buffer((10,)), y: T.Buffer((10,))):
    tile = T.sblock_alloc_buffer((12,))
    for i in range(3):
        for j in range(4):
            with T.sblock("load"):
                T.where(i * 4 + j < 10)
                tile[i * 4 + j] = x[(2 - j) % 4]
        for j in range(4):
            with T.sblock("store"):
                T.where(i * 4 + j < 10)
                y[i * 4 + j] = tile[i * 4 + j]


@T.prim_func(s_tir=True)
def quotients(x: T.Buffer((8,)), scale: T.float32):
    T.func_attr({division.SHARED_DIVISOR: True})
    for i in range(8):
        x[i] = x[i] / scale


@T.prim_func(s_tir=True)
def shuffle(x: T.Buffer((32,), E4M3)):
    T.func_attr({dependent_launch.WANTED: True, "tirx.noalias": True})
    for _block in T.thread_binding(1, "blockIdx.x"):
        for i in T.thread_binding(32, "threadIdx.x"):
            x[i] = T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), x[i], i ^ 1, 32, 32)


@T.prim_func(s_tir=True)
def product(a: T.Buffer((16, 32), E4M3), b: T.Buffer((8, 32), E4M3), c: T.Buffer((16, 8))):
    for _tile in T.serial(1, annotations={"fp8.tile": 1}):
        for i in T.serial(16, annotations={"fp8.mma": 1}):
            for j, k in T.grid(8, 32):
                c[i, j] += T.Cast("float32", a[i, k]) * T.Cast("float32", b[j, k])


def annotated():
    """As a tuning trace leaves it."""
    func, target = gemm_func(GemmSpec(8, 64, m=16)), tvm_fp8.target("sm_89")
    ((family, matmul),) = lookup.matmuls(func, target)
    text = str(record.Record.of(record.Problem.of(matmul, target), family, family.heuristic(matmul, target)))
    sch = s_tir.Schedule(func)
    sch.annotate(sch.get_sblock("root"), folders.CONFIG, text)
    lower(sch.mod, "sm_89")


def graph(make, *types):
    variables = [relax.Var(name, relax.TensorType(*ty)) for name, ty in zip("xw", types, strict=False)]
    builder = relax.BlockBuilder()
    with builder.function("main", variables, attrs={"num_input": 1}):
        with builder.dataflow():
            y = builder.emit_output(make(*variables))
        builder.emit_func_output(y)
    return builder.get()


def layer():
    mod = graph(lambda x, w: relax.op.nn.relu(relax.op.linear(x, w)), *[((128, 128), "float16")] * 2)
    tvm_fp8.relax.FuseMatmuls("llvm")(tvm_fp8.relax.QuantizeLinears(None)(mod))


def narrowing():
    flat = relax.TensorType((128,), "float32")
    mod = graph(lambda x: views.view(x, flat).astype(E2M1), ((4, 32), "float32"))
    pipeline.scheduled(mod, tvm_fp8.target("llvm"))


SHOWN_BY = {
    "Lower ComputeLegalize PeelTails LowerNarrowFloats": lambda: lower(squares, "llvm"),
    "StorageLegalize": lambda: StorageLegalize()(ComputeLegalize()(tir.as_module(squares))),
    "BF16ComputeLegalize": lambda: lower(halves, "llvm"),
    "PackSubByte": lambda: lower(nibbles, "llvm"),
    "HideGuards CompactBuffers HideShifts ShowHidden": lambda: lower(indices, "llvm"),
    "ShareDivisions": lambda: lower(quotients, "llvm"),
    "LowerSynchronous ShuffleWords WaitForPredecessor KeepLoadsInOrder": lambda: lower(shuffle, "sm_90a"),
    "KeepDecoded LowerCpuTiles": lambda: built(gemm_func(GemmSpec(32, 64, m=20)), AVX512),
    "LowerPlainTiles": lambda: lower(product, "llvm"),
    "AllowDependentLaunch": lambda: built(gemm_func(GemmSpec(128, 128, m=128)), "sm_90a"),
    "LowerWarpTiles": lambda: lower(one_warp(), "sm_80"),
    "SettleGrids": lambda: lower(one_warp(m=te.var("m")), "sm_80"),
    "JoinRamps": lambda: built(gemm_func(GemmSpec(8, 256, "float16", m=16)), "sm_80"),
    "CompleteAmdBarriers": lambda: built(by_hand("mfma_m16n16k16_f16_f16")[0], "gfx90a"),
    "AllocateInStreamOrder": lambda: built(one_warp(k=255), "sm_80"),
    "ExpandConfigs": annotated,
    "QuantizeLinears FuseMatmuls": layer,
    "ViewsAsReshapes LaunchEarly AllocateBytes": narrowing,
}
RUNS = {name: run for names, run in SHOWN_BY.items() for name in names.split()}


@T.prim_func(s_tir=True)
def on_the_host(x: T.Buffer((1,))):
    x[0] = T.float32(1)


REFUSALS = {
    "VerifyThreads": lambda: lower(on_the_host, "sm_89"),
    "VerifyTiles": lambda: verify_tiles(tir.as_module(squares)),
}


@functools.cache
def seen_in(run):
    with tvm.transform.PassContext(instruments=[Around(seen := {})]):
        run()
    return seen


@pytest.mark.parametrize("name", RUNS)
def test_a_pass_does_what_its_docstring_shows(name):
    assert_as_documented(PASSES[name], *seen_in(RUNS[name])[f"fp8.{name}"])


@pytest.mark.parametrize("name", REFUSALS)
def test_a_verifier_refuses_what_its_docstring_shows(name):
    with tvm.transform.PassContext(instruments=[Around(seen := {})]), pytest.raises(tvm_fp8.Error) as raised:
        REFUSALS[name]()
    (refused,) = seen[f"fp8.{name}"]
    assert_refuses_as_documented(PASSES[name], refused, raised.value)


def test_no_pass_is_left_out():
    """The tile passes are shown in a shorter notation, and tests/codegen/tiles holds them to that."""
    tiles = {step.info.name.removeprefix("fp8.") for step in tile_passes()}
    wrappers = {"function_pass", "named_pass"}  # which make a pass of what they are given
    ran = {x.removeprefix("fp8.") for run in RUNS.values() for x in seen_in(run) if x.startswith("fp8.")}
    assert {*PASSES, *ran} - tiles - wrappers - {"LowerTiles"} == {*RUNS, *REFUSALS} - tiles
