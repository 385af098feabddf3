"""Hopper's FP8 tensor cores, by hand: one 64×64 tile, tensorized with wgmma m64n64k32.

    python tutorials/wgmma_by_hand.py

It compiles anywhere. On an H100 it also checks all 4096 outputs, and times the tile beside BF16.
"""

import functools

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its dtypes)
import numpy as np
import tvm
from tvm import s_tir, te

import tvm_fp8
from tvm_fp8 import timing
from tvm_fp8.tensor_intrin import INSTRUCTIONS, get_intrin_group

FP8, BF16 = "wgmma_m64n64k32_e4m3_e4m3", "wgmma_m64n64k16_bf16_bf16"
TILE, WARPGROUP = 64, 128


def matmul(size, depth, dtype):
    """A plain matmul. wgmma wants k innermost in both operands, so B is stored [n, k]."""
    a, b = te.placeholder((size, depth), dtype, "A"), te.placeholder((size, depth), dtype, "B")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute(
        (size, size), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k), "C"
    )
    return te.create_prim_func([a, b, c])


def schedule(instruction, size, depth, steps):
    """One block for each 64×64 tile. It stages `steps` instructions' worth of k at a time."""
    row = INSTRUCTIONS[instruction]
    group = get_intrin_group(instruction)  # {"init": ..., "compute": ..., "store": ...}
    sch = s_tir.Schedule(matmul(size, depth, row.a.dtype))
    block = sch.get_sblock("C")

    # 1. Make the three innermost loops the instruction's shape.
    i, j, k = sch.get_loops(block)
    tile_row, i = sch.split(i, [None, TILE])
    tile_column, j = sch.split(j, [None, TILE])
    stage, step, k = sch.split(k, [None, steps, row.shape.k])
    sch.reorder(tile_row, tile_column, stage, step, i, j, k)
    sch.bind(tile_row, "blockIdx.y")
    sch.bind(tile_column, "blockIdx.x")

    # 2. The sums live in registers. The intrinsics know which thread holds which.
    store = sch.cache_write(block, 0, "local")
    sch.reverse_compute_at(store, tile_column)

    # 3. The operands live in shared memory, and the 128 threads copy them there, 16 bytes each.
    #    Lowering adds the rest: rows of 32, 64 or 128 bytes get the swizzle of that width, and the copies
    #    get their barriers and the fence that wgmma needs.
    for operand in (0, 1):
        copy = sch.cache_read(block, operand, "shared")
        sch.compute_at(copy, stage)
        elements = sch.fuse(*sch.get_loops(copy)[-2:])
        turn, thread, vector = sch.split(elements, [None, WARPGROUP, 16 // np.dtype(row.a.dtype).itemsize])
        sch.unroll(turn)
        sch.bind(thread, "threadIdx.x")
        sch.vectorize(vector)

    # 4. Replace the three loop nests.
    init = sch.decompose_reduction(block, stage)
    sch.tensorize(sch.get_loops(init)[-2], group["init"])
    sch.tensorize(i, group["compute"])
    sch.tensorize(sch.get_loops(store)[-2], group["store"])
    return sch.mod


def checked(instruction, size, depth, steps):
    """A launch of the kernel, whose every output has been compared. Small integers make the sums exact."""
    dtype, random = INSTRUCTIONS[instruction].a.dtype, np.random.default_rng(0)
    a, b = (random.integers(-2, 3, (size, depth)).astype("float32") for _ in range(2))
    arrays = a.astype(dtype), b.astype(dtype), np.full((size, size), np.nan, "float32")
    tensors = [tvm.runtime.tensor(x, tvm.cuda()) for x in arrays]
    kernel = tvm_fp8.compile(schedule(instruction, size, depth, steps), "sm_90a")
    launch = functools.partial(kernel["main"], *tensors)
    launch()
    np.testing.assert_array_equal(tensors[2].numpy(), a @ b.T)
    return launch


def main():
    one_tile = schedule(FP8, TILE, 32, steps=1)
    print(one_tile.script())
    print("Its tensor-core instructions, for sm_90a:")
    for line in tvm_fp8.assembly(one_tile, "sm_90a").splitlines():
        if "wgmma" in line or "fence.proxy" in line:
            print("   ", line.strip()[:90])

    if tvm_fp8.target().attrs.get("arch") != "sm_90a":
        tvm_fp8.compile(schedule(BF16, TILE, 32, steps=2), "sm_90a")
        print("Both kernels compile. Running them needs a Hopper GPU.")
        return

    for steps in (1, 2, 4):
        checked(FP8, TILE, 32 * steps, steps)
        print(f"{32 * steps}-byte swizzle: all {TILE * TILE} outputs are right")

    # One instruction is over before a launch is, so a long tile and a whole matrix say more.
    for size, depth in ((TILE, 32), (TILE, 4096), (2048, 2048)):
        launches = {
            name: checked(name, size, depth, steps=min(depth // INSTRUCTIONS[name].shape.k, 4))
            for name in (FP8, BF16)
        }
        seconds = timing.compare(
            {name: timing.cuda_replay([launch] * 32) for name, launch in launches.items()}
        )
        print(
            f"{size}×{size}×{depth}: FP8 {seconds[FP8] * 1e6:.1f} µs, BF16 {seconds[BF16] * 1e6:.1f} µs, "
            f"{seconds[BF16] / seconds[FP8]:.2f}× as fast"
        )
    print("Each wgmma here waits for its result. `tvm_fp8.compile` on the plain matmul keeps many in flight.")


if __name__ == "__main__":
    main()
