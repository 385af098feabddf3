"""Each pass's docstring shows IR before and after it. Here the pass is held to that, on a real kernel."""

import functools
import re
from dataclasses import replace

import pytest
from tvm import tirx

from tests.support import blackwell_cases, tile_cases
from tests.support.gemm_oracle import E4M3
from tests.support.sketches import example, follows, sketch
from tests.support.tile_cases import FAST, spec
from tvm_fp8 import target, tir
from tvm_fp8.codegen import asynchronous, tile_passes
from tvm_fp8.kernels.attention.kernel import attention_func
from tvm_fp8.kernels.attention.spec import AttentionSpec, Tiling
from tvm_fp8.kernels.weights import Layout, WeightSpec
from tvm_fp8.schedule import TileConfig

LARGE, PLAIN = {"n": 4096, "k": 2048, "out_dtype": "bfloat16"}, TileConfig()
KERNELS = {
    "fast": (spec(**LARGE, **FAST), PLAIN),
    "narrow": (spec(n=40, m=128, **FAST), PLAIN),
    "widest": (spec(**LARGE, **FAST), TileConfig(n=256)),
    "precise": (spec(**LARGE), TileConfig(warpgroups=1)),
    "ping_pong": (spec(**LARGE, **FAST), replace(PLAIN, warpgroups=1, ping_pong=True)),
    "decoded": (
        spec(**LARGE, a_dtype="float16", b_dtype="float16", weight=WeightSpec("int4", 4, Layout.PAIRS)),
        TileConfig(swap=True),
    ),
    "mx": (
        blackwell_cases.of(E4M3, blackwell_cases.E2M1, **blackwell_cases.MX, out_dtype="bfloat16"),
        blackwell_cases.SMALL,
    ),
}
ATTENTION = tir.as_module(attention_func(AttentionSpec(4, 2, 128, 0.1, Tiling(2, 64, 64, 128, 3, True))))
SHOWN_ON = {
    "SelectInstructions": "attention",
    "SkewKLoop": "attention",
    "CopyByLanes": "attention_on_ada",
    "TidyTiles": "narrow",
    "DecodeOperands": "decoded",
    "PlaceWaits": "precise",
    "RotateKLoop": "precise",
    "AlternateTiles": "ping_pong",
    "OverlapEpilogue": "widest",
    **dict.fromkeys(["JoinBlocks", "OrderNibbles", "FoldScales", "UseTensorMemory"], "mx"),
}
TARGETS = {"mx": blackwell_cases.BLACKWELL, "attention_on_ada": target("sm_89")}
NAMES = [step.info.name.removeprefix("fp8.") for step in tile_passes()]


@functools.cache
def sketches(kernel):
    """Before the first pass, and after each."""
    cases = blackwell_cases if kernel == "mx" else tile_cases
    mod = cases.scheduled(*KERNELS[kernel]).mod if kernel in KERNELS else ATTENTION
    mods = [tirx.transform.BindTarget(TARGETS.get(kernel, tile_cases.HOPPER))(mod)]
    for step in tile_passes():
        mods.append(step(mods[-1]))
    return [[*sketch(mod["main"].body)] for mod in mods]


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name != "VerifyTiles"]
)  # see tests/test_passes.py
def test_a_pass_does_what_its_docstring_shows(name):
    function = getattr(asynchronous, re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower())
    shown_before, shown_after = example(function.__doc__)
    before, after = sketches(SHOWN_ON.get(name, "fast"))[NAMES.index(name) :][:2]
    assert follows(shown_before, before)
    assert follows(shown_after, after) and not follows(shown_after, before)
