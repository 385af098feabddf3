"""The tcgen05 kernels that are assembled, simulated and, given the card, run."""

from dataclasses import replace

from tvm import s_tir

import tvm_fp8
from tests.support.gemm_oracle import E4M3, E5M2
from tests.support.tile_cases import BLOCKS, FAST, ROWS, spec
from tvm_fp8.kernels.gemm import GemmSpec, Order, gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import blackwell
from tvm_fp8.schedule.blackwell import Tcgen05Config as Config

BLACKWELL = tvm_fp8.target("sm_100a")
E2M3, E3M2, E2M1 = "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"
FORMATS = (E4M3, E5M2, E2M3, E3M2, E2M1)
BF16, MX, WHOLE = {"out_dtype": "bfloat16"}, {"scale_a": "1x32", "scale_b": "1x32"}, {"k": 512}
NVFP4 = {"nvfp4": True, "scale_a": "tensor", "scale_b": "tensor"}
SMALL = Config(n=64, stages=2)
PAIR = replace(SMALL, cluster=2, pair=True)


def of(a, b, **fields):
    return spec(**WHOLE, a_dtype=a, b_dtype=b, **fields)


CASES = {
    "dense": (spec(), SMALL),
    "widest": (spec(n=520, **ROWS, **BF16, bias="bfloat16"), Config(n=256, stages=3)),
    "odd_width": (spec(n=201, scale_a="tensor", scale_b="tensor", a_dtype=E5M2), replace(SMALL, n=48)),
    "weight_stationary": (spec(b_dtype=E5M2), replace(SMALL, weight_stationary=True)),
    "pair": (spec(**ROWS, **BF16), replace(PAIR, stages=3)),
    "pair_blocks": (spec(**BLOCKS), PAIR),
    "pair_swapped": (spec(n=520), replace(PAIR, n=32, swap=True)),
    "multicast": (spec(), replace(SMALL, cluster=2, across=True)),
    "blocks": (spec(**BLOCKS, **BF16), replace(SMALL, n=96, stages=3)),
    "swapped": (spec(**ROWS, bias="float32"), replace(SMALL, n=48, swap=True)),
    "split_k": (spec(k=1168, **ROWS), replace(SMALL, split_k=2)),
    "contiguous": (spec(grouping="contiguous", groups=3, **BLOCKS, **BF16), SMALL),
    "masked": (spec(grouping="masked", groups=3, **ROWS), PAIR),
    "shallow": (spec(n=24, k=48, m=20, **FAST), SMALL),
    "bf16": (spec(a_dtype="bfloat16", b_dtype="bfloat16", **BF16), PAIR),
    "fp16_transposed": (
        spec(a_dtype="float16", b_dtype="float16", a_order=Order(True), b_order=Order(True)),
        replace(PAIR, n=192),
    ),
    "residual": (spec(**BF16, residual="bfloat16"), replace(SMALL, preload=True)),
    "split_k_overlaid": (spec(k=1168, **BLOCKS), replace(SMALL, split_k=3)),
    "fp4": (of(E2M1, E2M1), SMALL),
    "fp6": (of(E2M3, E3M2), SMALL),
    "fp8_by_fp4": (of(E4M3, E2M1), PAIR),
    "fp6_by_fp4": (of(E3M2, E2M1, **BLOCKS), SMALL),
    "mxfp8": (spec(**MX, b_dtype=E5M2), replace(SMALL, n=160)),
    "mxfp6": (of(E3M2, E2M3, **MX), replace(SMALL, n=48, swap=True)),
    "mxfp4": (of(E2M1, E2M1, **MX, **BF16, n=520), Config(n=256, stages=2, cluster=2)),
    "mxfp8_by_mxfp4": (of(E4M3, E2M1, **MX, grouping="contiguous", groups=3), SMALL),
    "mxfp8_pair": (spec(**MX, n=328), replace(PAIR, n=160, stages=3)),
    "mxfp6_by_mxfp4_pair": (of(E2M3, E2M1, **MX, n=520), replace(PAIR, n=32, swap=True)),
    "mxfp4_pair": (of(E2M1, E2M1, **MX, grouping="masked", groups=3), PAIR),
    "nvfp4": (of(E2M1, E2M1, **NVFP4, n=328), replace(SMALL, n=144, stages=3)),
    "nvfp4_pair": (of(E2M1, E2M1, **NVFP4, **BF16, n=520, bias="float32"), replace(PAIR, n=256)),
    "nvfp4_swapped": (of(E2M1, E2M1, **NVFP4), replace(SMALL, n=48, swap=True, cluster=2)),
    "nvfp4_contiguous": (of(E2M1, E2M1, **ROWS, nvfp4=True, grouping="contiguous", groups=3), PAIR),
}


def scheduled(func, config, tensorize=True):
    func = gemm_func(func) if isinstance(func, GemmSpec) else func
    sch = s_tir.Schedule(func)
    blackwell.apply(sch, recognize(func), config, BLACKWELL, tensorize)
    return sch
