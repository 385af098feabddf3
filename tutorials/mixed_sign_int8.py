"""Unsigned activations times signed weights on INT8 tensor cores, with no conversion of either.

    python tutorials/mixed_sign_int8.py

It compiles for sm_80 anywhere, and runs on the local NVIDIA GPU, else on the CPU.
"""

import re

import numpy as np
import tvm
from tvm import s_tir, te

import tvm_fp8
from tvm_fp8.tensor_intrin import get_intrin_group


def matmul(m, n, k):
    a, b = te.placeholder((m, k), "uint8", "A"), te.placeholder((n, k), "int8", "B")
    r = te.reduce_axis((0, k), "k")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r].astype("int32") * b[j, r].astype("int32"), r), "C")
    return te.create_prim_func([a, b, c])


def instructions(mod):
    return sorted(set(re.findall(r"mma\.sync\S+", tvm_fp8.assembly(mod, "sm_80"))))


def saturating_tile(depth):
    """One warp, one 16×8 tile, by hand: the way to ask for sums that stop at int32's ends."""
    group = get_intrin_group("mma_m16n8k32_u8_s8_satfinite")
    sch = s_tir.Schedule(matmul(16, 8, depth))
    block = sch.get_sblock("C")
    i, j, k = sch.get_loops(block)
    tile, i = sch.split(i, [None, 16])
    step, k = sch.split(k, [None, 32])
    sch.reorder(tile, step, i, j, k)
    sch.bind(tile, "blockIdx.x")

    nests = {"store": sch.cache_write(block, 0, "local")}
    sch.reverse_compute_at(nests["store"], tile)
    for operand, key in enumerate(("load_a", "load_b")):  # global -> shared -> registers
        copy = sch.cache_read(block, operand, "shared")
        nests[key] = sch.cache_read(block, operand, "local")
        sch.compute_at(nests[key], step)
        sch.compute_at(copy, step)
        _, lane = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [None, 32])
        sch.bind(lane, "threadIdx.x")
    nests["init"] = sch.decompose_reduction(block, step)
    for key, nest in nests.items():
        sch.tensorize(sch.get_loops(nest)[-2], group[key])
    sch.tensorize(i, group["compute"])
    return sch.mod


def main():
    # 1. On arrays. The dtypes choose the instruction, and any shape will do.
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, (100, 208), "uint8"), random.integers(-128, 128, (72, 208), "int8")
    a[0], b[0] = 255, -128
    has_gpu = tvm_fp8.target().kind.name == "cuda"
    device = tvm.cuda() if has_gpu else tvm.cpu()
    c = tvm_fp8.gemm(tvm.runtime.tensor(a, device), tvm.runtime.tensor(b, device), out_dtype="int32").numpy()
    np.testing.assert_array_equal(c, a.astype("int64") @ b.astype("int64").T)
    print(f"gemm on {device} is exact; 208 times 255 × −128 is {c[0, 0]}")

    # 2. In TIR: a plain matmul gets the same schedule.
    print("a plain matmul uses", *instructions(matmul(100, 72, 208)))

    # 3. Sums wrap around, as they do in TIR. Past K = 65,793 they can, and `.satfinite` stops them instead.
    depth = 2**17
    tile = saturating_tile(depth)
    print("the tile by hand uses", *instructions(tile))
    if has_gpu:
        arrays = (
            np.full((16, depth), 255, "uint8"),
            np.full((8, depth), -128, "int8"),
            np.zeros((16, 8), "int32"),
        )
        tensors = [tvm.runtime.tensor(x, device) for x in arrays]
        tvm_fp8.compile(tile)["main"](*tensors)
        np.testing.assert_array_equal(tensors[2].numpy(), -(2**31))
        print(f"{255 * -128 * depth} saturates to {-(2**31)}")


if __name__ == "__main__":
    main()
