"""The wgmma kernels that are assembled and, given the card, run."""

from dataclasses import replace

from tests.support.gemm_oracle import E4M3, E5M2
from tests.support.tile_cases import BLOCKS, FAST, ROWS, spec
from tvm_fp8.kernels.gemm import Order
from tvm_fp8.schedule import TileConfig

BF16, DEEP = {"out_dtype": "bfloat16"}, {"n": 2120, "k": 1168}
NARROW = TileConfig(n=16, warpgroups=1, swap=True, prefetch=4)
SWAPPED = TileConfig(swap=True, transpose_stores=True)
HALVES = {"a_dtype": "bfloat16", "b_dtype": "bfloat16"}
PING_PONG = TileConfig(warpgroups=1, ping_pong=True)
BORROW = TileConfig(preload=True, borrow=True)

CASES = {
    "fast": (spec(**FAST), TileConfig(n=256, cluster=2)),
    "held_panels": (spec(**DEEP, **FAST, **ROWS, **BF16, bias="bfloat16"), TileConfig(n=256, cluster=2)),
    "mixed_panels": (spec(**DEEP, **FAST, **BF16), TileConfig(n=248, cluster=2, across=True, band=3)),
    "precise_waves": (
        spec(**DEEP, **ROWS, out_dtype="float16"),
        TileConfig(m_repeats=2, cluster=2, unroll=2),
    ),
    "three_warpgroups": (spec(scale_a="tensor", scale_b="tensor"), TileConfig(n=120, warpgroups=3)),
    "fp8_out": (spec(n=208, **ROWS, a_dtype=E5M2, out_dtype=E4M3), TileConfig(n=112)),
    "unaligned_out": (spec(n=201, **BF16, bias="float32"), TileConfig(n=40, warpgroups=1)),
    "shallow": (spec(k=16, **FAST), TileConfig(n=24, stages=2)),
    "repacked": (spec(k=203), TileConfig(n=56)),
    "static_small": (spec(n=40, m=20, **BLOCKS), TileConfig(cluster=2)),
    "blocks": (
        spec(**DEEP, **BLOCKS, **BF16),
        TileConfig(m_repeats=2, stages=3, cluster=2, across=True, unroll=4),
    ),
    "blocks_192": (spec(n=520, **BLOCKS), TileConfig(n=192, cluster=2)),
    "blocks_176": (spec(n=1500, **BLOCKS), TileConfig(n=176, cluster=2, across=True)),
    "blocks_192_by_four": (spec(n=1500, **BLOCKS), TileConfig(n=192, cluster=4, across=True)),
    "wide": (spec(n=600, **BLOCKS, **BF16), TileConfig(n_repeats=2, cluster=4, across=True, unroll=4)),
    "wide_precise": (spec(n=300, **ROWS), TileConfig(n=96, n_repeats=2)),
    "blocks_both_sides": (spec(scale_a="1x128", scale_b="1x128"), TileConfig(n=96)),
    "rotated_both_sides": (
        spec(**DEEP, scale_a="1x128", scale_b="1x128"),
        TileConfig(n=48, n_repeats=2, stages=2),
    ),
    "rotated_held": (spec(**DEEP, **BLOCKS, **BF16), TileConfig(warpgroups=1, stages=8, unroll=2)),
    "swapped": (spec(**ROWS, **BF16, b_dtype=E5M2, bias="float32"), NARROW),
    "swapped_one_row": (spec(m=1, **FAST), replace(NARROW, n=8)),
    "swapped_blocks": (spec(**BLOCKS), replace(NARROW, n=32, warpgroups=2, cluster=2)),
    "split_k": (spec(k=1168, **FAST, **ROWS, **BF16), TileConfig(split_k=4)),
    "split_k_few_owners": (spec(k=1168, **ROWS), replace(NARROW, split_k=3)),
    "resident": (spec(n=2120, **ROWS, **BF16), replace(NARROW, stages=3, resident=4)),
    "split_k_blocks": (spec(**BLOCKS), replace(NARROW, n=64, m_repeats=2, split_k=2)),
    "ping_pong": (
        spec(**DEEP, **FAST, **ROWS, **BF16),
        replace(PING_PONG, n=176, m_repeats=2, stages=5, cluster=2),
    ),
    "ping_pong_shallow": (spec(n=2120, k=16, **FAST, bias="float32"), replace(PING_PONG, n=40, stages=3)),
    "ping_pong_groups": (
        spec(**DEEP, grouping="contiguous", groups=4, **ROWS, **FAST, **BF16),
        replace(PING_PONG, cluster=2, across=True),
    ),
    "swapped_wide": (spec(**DEEP, **FAST, **ROWS, **BF16), replace(SWAPPED, n=136, cluster=2, across=True)),
    "swapped_fullest": (
        spec(**DEEP, **ROWS, **BF16, bias="bfloat16"),
        replace(SWAPPED, n=136, m_repeats=2, stages=4, unroll=4),
    ),
    "swapped_held": (spec(**DEEP, **FAST, **BF16, bias="float32"), replace(SWAPPED, n=248)),
    "swapped_wide_blocks": (spec(n=520, **BLOCKS, **BF16), replace(SWAPPED, n=72, m_repeats=2, unroll=2)),
    "swapped_split": (spec(k=1168, **ROWS, out_dtype="float16"), replace(SWAPPED, n=144, split_k=3)),
    "split_k_overlaid": (spec(n=520, k=1168, **FAST, **BF16), TileConfig(n=256, split_k=2)),
    "split_k_ragged_blocks": (spec(k=1408, **BLOCKS, **BF16), TileConfig(n=64, split_k=5, unroll=2)),
    "split_k_ragged_rows": (
        spec(k=2432, scale_a="1x128", scale_b="1x128"),
        replace(NARROW, split_k=2, unroll=2),
    ),
    "residual": (spec(**DEEP, **ROWS, **BF16, residual="bfloat16"), TileConfig(cluster=2, preload=True)),
    "residual_small": (spec(n=40, m=20, residual="float32"), TileConfig(n=96, preload=True)),
    "residual_swapped": (spec(**FAST, **BF16, residual="float16"), replace(SWAPPED, n=72, preload=True)),
    "residual_ping_pong": (
        spec(**DEEP, **FAST, **ROWS, **BF16, activation="relu", residual="bfloat16"),
        replace(PING_PONG, m_repeats=2, preload=True),
    ),
    "residual_borrows": (
        spec(**DEEP, **ROWS, **FAST, **BF16, residual="bfloat16"),
        replace(BORROW, n=256, cluster=2),
    ),
    "residual_borrows_blocks": (
        spec(n=600, k=1408, **BLOCKS, **BF16, residual="bfloat16"),
        replace(BORROW, m_repeats=2, cluster=2, across=True, unroll=2),
    ),
    "residual_borrows_swapped": (
        spec(k=16, residual="float32"),
        replace(BORROW, n=64, warpgroups=3, swap=True, stages=3),
    ),
    "bf16": (spec(**DEEP, **HALVES, **BF16), TileConfig(n=256, cluster=2)),
    "bf16_b_transposed": (spec(**HALVES, b_order=Order(True)), TileConfig(n=192, cluster=2)),
    "bf16_both_transposed": (
        spec(**HALVES, a_order=Order(True), b_order=Order(True, 208)),
        replace(PING_PONG, n=96, m_repeats=2, cluster=2, across=True),
    ),
    "bf16_narrow_slabs": (spec(**HALVES, a_order=Order(True)), replace(NARROW, n=48, split_k=2)),
    "fp16_blocks": (spec(a_dtype="float16", b_dtype="float16", **BLOCKS), TileConfig(n=64, stages=3)),
    "int8": (spec(**DEEP, a_dtype="int8", b_dtype="uint8", **ROWS), TileConfig(n=224, cluster=2)),
    "int8_split": (spec(k=1168, a_dtype="uint8", b_dtype="int8"), replace(NARROW, split_k=2)),
    "int8_blocks": (spec(a_dtype="int8", b_dtype="int8", **BLOCKS), TileConfig(n=96)),
    "strided_rows": (spec(a_order=Order(pitch=480), b_order=Order(pitch=1024)), TileConfig(n=64)),
    "batched": (spec(grouping="batched", groups=3, **ROWS), TileConfig(n=64, split_k=2)),
    "masked": (spec(grouping="masked", groups=4, **BLOCKS, **BF16), TileConfig(cluster=2, across=True)),
    "masked_swapped": (spec(grouping="masked", groups=4, **ROWS), NARROW),
    "contiguous": (
        spec(grouping="contiguous", groups=5, **BLOCKS, **BF16),
        TileConfig(m_repeats=2, stages=3),
    ),
    "contiguous_held": (
        spec(**DEEP, grouping="contiguous", groups=4, **ROWS, **FAST, **BF16),
        TileConfig(n=256),
    ),
}
