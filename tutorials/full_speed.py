"""From one hand-tensorized tile to the schedule that beats cuBLASLt. Read wgmma_by_hand.py first.

    python tutorials/full_speed.py

It compiles anywhere, and checks the schedule on the CPU. On an H100 it also checks and times each step.
"""

import functools

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its dtypes)
import numpy as np
import tvm
from tvm import s_tir, te

import tvm_fp8
from tvm_fp8 import timing
from tvm_fp8.schedule import TileConfig, schedule_matmul

E4M3 = "float8_e4m3fn"


def matmul(size, accumulate="fast"):
    a, b = (te.placeholder((size, size), E4M3, name) for name in "ab")
    k = te.reduce_axis((0, size), "k")
    total = te.compute(
        (size, size), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k), "total"
    )
    out = te.compute((size, size), lambda i, j: total[i, j].astype("bfloat16"), "out")
    return te.create_prim_func([a, b, out]).with_attr("fp8.accumulate", accumulate)


def by_hand(func, n=256, warpgroups=2, stages=4, cluster=2):
    """Only the MMA is tensorized. Marks say what the other loops are for; barriers and swizzles follow."""
    sch = s_tir.Schedule(func)
    total, out = sch.get_sblock("total"), sch.get_sblock("out")

    # A block's tile is 64 rows a warpgroup by n columns. A cluster's tiles lie one below the other.
    i, j, k = sch.get_loops(total)
    tile_row, rank, warpgroup, i = sch.split(i, [None, cluster, warpgroups, 64])
    tile_column, j = sch.split(j, [None, n])
    k_tile, k_step, k = sch.split(k, [None, 4, 32])
    sch.reorder(tile_row, tile_column, rank, k_tile, warpgroup, k_step, i, j, k)
    sch.annotate(tile_row, "fp8.tile", 1)
    sch.annotate(tile_row, "fp8.band", 8)
    sch.annotate(tile_column, "fp8.tile", 1)

    # The sums stay in registers until the epilogue.
    sch.reverse_compute_at(out, rank, preserve_unit_loops=True)
    sch.set_scope(total, 0, "local")

    # These copies become TMA loads of a producer warp. b's is the same for the whole cluster: a multicast.
    for operand in (0, 1):
        copy = sch.cache_read(total, operand, "shared.dyn")
        sch.compute_at(copy, k_tile, preserve_unit_loops=True)
        for loop in sch.get_loops(copy)[-2:]:
            sch.annotate(loop, "fp8.copy", 1)

    # Zeroing and the epilogue are ordinary loops too, cut into the same fragments as the MMA.
    zero = sch.get_loops(sch.decompose_reduction(total, k_tile))[-3:]
    rows, columns = sch.get_loops(out)[-2:]
    for group, *fragment in (zero, [*sch.split(rows, [warpgroups, 64]), columns]):
        sch.annotate(group, "fp8.warpgroup", 1)
        for loop in fragment:
            sch.annotate(loop, "fp8.fragment", 1)

    sch.annotate(rank, "fp8.cluster", 1)
    sch.annotate(k_tile, "fp8.stages", stages)
    sch.annotate(warpgroup, "fp8.warpgroup", 1)
    sch.tensorize(i, tvm_fp8.tensor_intrin.get_intrin(f"wgmma_m64n{n}k32_e4m3_e4m3"))
    return sch.mod


def checked(kernel, size, device):
    """A launch of the kernel, once it has given the exact product of small integers."""
    a, b = np.random.default_rng(0).integers(-2, 3, (2, size, size)).astype("float32")
    out = tvm.runtime.tensor(np.full((size, size), np.nan, "bfloat16"), device)
    kernel(*(tvm.runtime.tensor(x.astype(E4M3), device) for x in (a, b)), out)
    np.testing.assert_array_equal(
        out.numpy().astype("float32"), (a @ b.T).astype("bfloat16").astype("float32")
    )
    normal = np.random.default_rng(1).standard_normal(
        (2, size, size), "float32"
    )  # as real data, it draws power
    return functools.partial(kernel, *(tvm.runtime.tensor(x.astype(E4M3), device) for x in normal), out)


def main():
    size = 2048
    steps = {
        "64×64 tiles, two stages": by_hand(matmul(size), n=64, warpgroups=1, stages=2, cluster=1),
        "128×256 tiles, four stages": by_hand(matmul(size), cluster=1),
        "multicast in pairs": by_hand(matmul(size)),
        # The same from a config. It also pads ragged shapes, stages scales and promotes precise sums.
        "precise, from a TileConfig": schedule_matmul(
            matmul(size, "precise"),
            "sm_90a",
            TileConfig(n=128, m_repeats=2, cluster=2, across=True, unroll=4),
        ).mod,
        "precise, with no schedule": matmul(size, "precise"),
    }

    print("Each pass takes the schedule one step towards PTX:")
    mod = tvm.tirx.transform.BindTarget(tvm_fp8.target("sm_90a"))(steps["multicast in pairs"])
    for step in tvm_fp8.codegen.tile_passes():
        mod = step(mod)
        print(
            f"  {step.info.name:28} {len(mod.script().splitlines()):4} lines"
        )  # print mod.script() to read it

    reference = schedule_matmul(matmul(300, "precise"), "sm_90a", TileConfig(), tensorize=False)
    checked(tvm_fp8.compile(reference.mod, "llvm"), 300, tvm.cpu())
    print("Without `tensorize`, the same schedule gives the exact product on the CPU.")

    kernels = {name: tvm_fp8.compile(mod, "sm_90a") for name, mod in steps.items()}
    if tvm_fp8.target().attrs.get("arch") != "sm_90a":
        print(f"All {len(kernels)} kernels compile. Running them needs a Hopper GPU.")
        return
    launches = {name: checked(kernel, size, tvm.cuda()) for name, kernel in kernels.items()}
    times = timing.compare({name: timing.cuda_replay([launch] * 32) for name, launch in launches.items()})
    for name, seconds in times.items():
        print(f"{name:28} {seconds * 1e6:6.1f} µs  {2 * size**3 / seconds / 1e12:5.0f} TFLOP/s")


if __name__ == "__main__":
    main()
