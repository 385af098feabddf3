"""Builds kernels on the synchronous instructions, and runs them in the simulator or on the local GPU."""

import subprocess

import numpy as np
import pytest
import tvm
from cuda.pathfinder import find_nvidia_binary_utility
from tvm import s_tir, te

import tvm_fp8
from tests.support import amd_stand_ins, nvidia_stand_ins, simt
from tests.support.gemm_oracle import poison
from tests.support.tile_cases import tensor
from tvm_fp8.codegen import build, overrides
from tvm_fp8.codegen.cuda import nvrtc
from tvm_fp8.hardware import targets
from tvm_fp8.schedule import WarpConfig, schedule_matmul
from tvm_fp8.tensor_intrin import INSTRUCTIONS, get_intrin_group

GUARD_ROWS = 8


def matmul(m, n, k, a_dtype, b_dtype, sum_dtype="float32"):
    a, b = te.placeholder((m, k), a_dtype, "a"), te.placeholder((n, k), b_dtype, "b")
    r = te.reduce_axis((0, k), "k")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r].astype(sum_dtype) * b[j, r].astype(sum_dtype), r), "c")
    return te.create_prim_func([a, b, c]).with_attr("global_symbol", "main")


def first_architecture(row):
    return next(arch.name for arch in targets.ARCHITECTURES.values() if arch.has(row.needs))


def by_hand(
    name,
    tiles=(1, 1, 1),
    *,
    steps=1,
    warps=1,
    scope="shared",
    store="global",
    threads=None,
    swap=None,
    tweak=None,
):
    """A matmul of so many instructions, tensorized with the group alone. A stage is `steps` of them deep.

    The last three plant faults: other threads, other intrinsics, and a change to the copies.
    """
    row = INSTRUCTIONS[name]
    group = get_intrin_group(name, load_scope=scope, store_scope=store) | (swap or {})
    m, n, k = row.shape
    shape = m * tiles[0] * warps, n * tiles[1], k * tiles[2] * steps
    sch = s_tir.Schedule(matmul(*shape, row.a.dtype, row.b.dtype, row.d.dtype))
    block = sch.get_sblock("c")
    i, j, r = sch.get_loops(block)
    down, warp, i = sch.split(i, [None, warps, m])
    across, j = sch.split(j, [None, n])
    stage, step, r = sch.split(r, [None, steps, k])
    sch.reorder(down, across, warp, stage, step, i, j, r)
    for loop, tag in ((down, "blockIdx.y"), (across, "blockIdx.x"), (warp, "threadIdx.y")):
        sch.bind(loop, tag)
    way_out = [] if store == "global" else [sch.cache_write(block, 0, store)]
    tensorized = {"store": sch.cache_write(block, 0, "local")}
    sch.reverse_compute_at(tensorized["store"], warp)
    for copy in way_out:
        sch.reverse_compute_at(copy, warp)
        _, x = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [None, row.d.layout.threads])
        sch.bind(x, "threadIdx.x")
    for index, key in enumerate(("load_a", "load_b")):
        copy = sch.cache_read(block, index, scope)
        if key in group:
            tensorized[key] = sch.cache_read(block, index, "local")
            sch.compute_at(tensorized[key], step)
        sch.compute_at(copy, stage)
        factors = [None, warps, threads or row.d.layout.threads, 4]
        _, y, x, vector = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), factors)
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")
        sch.vectorize(vector)
        if tweak:
            tweak(sch, copy)
    tensorized["init"] = sch.decompose_reduction(block, stage)
    for key, member in tensorized.items():
        if group[key]:
            sch.tensorize(sch.get_loops(member)[-2], group[key])
    sch.tensorize(i, group["compute"])
    return sch.mod, shape


def simulated(mod, arch, inputs, shape, dtype):
    target, out = tvm_fp8.target(arch), poison(shape, dtype)
    stand_ins = nvidia_stand_ins.stand_ins if target.kind.name == "cuda" else amd_stand_ins.stand_ins(arch)
    simt.run(mod, target, [*map(np.ascontiguousarray, inputs), out], stand_ins)
    return out


def on_gpu(mod, arch, inputs, shape, dtype):
    """Lowers for `arch`, and assembles that code for the card that is there."""
    target, local = tvm_fp8.target(arch), targets.architecture(targets.local_gpu())
    if targets.architecture(target).shared_memory > local.shared_memory:
        pytest.skip(f"{local.name} has less shared memory than {arch}")
    with (
        overrides.callback("tvm_callback_cuda_compile", lambda x: nvrtc.compile_source(x, local.name).cubin),
        target,
    ):
        main = tvm.tirx.build(mod, target, "fp8")["main"]
    size = int(np.prod(shape))
    before = poison(size + GUARD_ROWS * shape[-1], dtype)
    room = tvm.runtime.tensor(before, tvm.cuda())
    main(*[tensor(x, tvm.cuda()) for x in inputs], room._create_view(shape))
    after = room.numpy()
    assert after[size:].tobytes() == before[size:].tobytes(), "the kernel wrote past its output"
    return after[:size].reshape(shape)


def sass(mod, arch, folder):
    binary = build.build(mod, tvm_fp8.target(arch)).binary
    assert binary.spilled_bytes == 0
    (path := folder / "kernel.cubin").write_bytes(binary.cubin)
    tool = find_nvidia_binary_utility("nvdisasm")
    return subprocess.run([tool, "-c", path], capture_output=True, text=True, check=True).stdout


def extremes(shape, dtype, seed=0):
    """Integers whose sums are exact: all of an 8-bit integer's range, and its two ends in the first rows."""
    random = np.random.default_rng([seed, *shape])
    if "int" not in dtype:
        return random.integers(-3, 4, shape).astype("float32").astype(dtype)
    ends = np.iinfo(dtype)
    values = random.integers(ends.min, ends.max + 1, shape).astype(dtype)
    values[..., :1, :], values[..., 1:2, :] = ends.min, ends.max
    return values


def one_warp(m=16, k=256):
    """The smallest kernel that has a ring of stages."""
    func = matmul(m, 8, k, "int8", "int8", "int32")
    return schedule_matmul(func, "sm_80", WarpConfig(16, 8, 64, 1, 1, 3)).mod
