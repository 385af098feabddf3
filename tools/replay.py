"""Builds some 250 varied kernels here and at another commit, and compares their PTX or AMDGCN. Needs no GPU.

    python tools/replay.py HEAD            # the working tree against its last commit
    python tools/replay.py main -k wgmma   # only the kernels whose names hold that word

A refactoring leaves every kernel the same. Each side runs its own copy of this file, so modules may move. The
assembly stays in build/replay/, a folder for each side, for `diff` to read.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from itertools import cycle, product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

FNUZ = "float8_e4m3fnuz"
SCALES = [("none", "none"), ("tensor", "row"), ("row", "row"), ("1x128", "128x128"), ("1x128", "1x128")]
FORMS = ("plain", "batched", "contiguous", "masked", "swiglu")


def kernels():
    """{name: (what makes its function, its target)}"""
    return matmuls() | others()


def matmuls():
    from tests.support import blackwell_cases, decode_cases, hopper_cases, tile_cases
    from tests.support.spellings import SPELLINGS
    from tvm_fp8.kernels.gemm import GemmSpec, gemm_func

    def scheduled(module, *case):
        return module.scheduled(*case).mod

    found = {}
    for name, case in hopper_cases.CASES.items():
        found[f"wgmma-{name}"] = partial(scheduled, tile_cases, *case), "sm_90a"
    for name, case in blackwell_cases.CASES.items():
        found[f"tcgen05-{name}"] = partial(scheduled, blackwell_cases, *case), "sm_100a"
    for at, (name, spelling) in enumerate(SPELLINGS.items()):
        target = ("sm_90a", "sm_89", "sm_100a", "gfx1201")[at % 4]
        found[f"spelling-{name}-{target}"] = lambda spelling=spelling: spelling().func, target

    draw, targets = random.Random(0), ("sm_90a", "sm_100a", "sm_120a", "sm_89", "sm_80", "gfx1201", "gfx942")
    for target, form, turn in product(targets, FORMS, range(2)):
        scale_a, scale_b = draw.choice(SCALES)
        dtype = FNUZ if target == "gfx942" else "float8_e4m3fn"
        spec = GemmSpec(
            n=256 * draw.randint(1, 8) if form == "swiglu" else 8 * draw.randint(1, 600),
            k=16 * draw.randint(1, 300),
            a_dtype=dtype,
            b_dtype=dtype,
            out_dtype=dtype if form == "swiglu" else draw.choice(["bfloat16", "float32", dtype]),
            scale_a=scale_a,
            scale_b=scale_b,
            accumulate=draw.choice(["fast", "precise"]),
            expected_rows=2 ** draw.randint(4, 12),
            grouping="plain" if form == "swiglu" else form,
            groups=1 if form in ("plain", "swiglu") else 4,
            swiglu=form == "swiglu",
        )
        found[f"gemm-{form}-{turn}-{target}"] = partial(gemm_func, spec), target
    pairs = [("int8", "uint8"), ("bfloat16", "float8_e4m3fn"), ("float4_e2m1fn", "float6_e2m3fn")]
    for target, (a, b) in product(("sm_80", "sm_89", "sm_90a", "sm_120a"), pairs):
        found[f"gemm-{a}-{b}-{target}"] = partial(gemm_func, GemmSpec(1000, 1024, a, b)), target
    for (name, (case, _)), target in zip(decode_cases.CASES.items(), cycle(("sm_90a", "sm_89", "gfx942"))):
        found[f"decode-{name}-{target}"] = lambda case=case: case().func, target
    found["gemm-llvm"] = partial(gemm_func, GemmSpec(100, 272, scale_a="row")), "llvm"
    return found


def others():
    import tvm_fp8
    from tests.support.narrow_floats import elementwise
    from tests.support.reduction_cases import PROGRAMS
    from tvm_fp8.kernels import copies, scaling
    from tvm_fp8.kernels.attention.kernel import attention_func
    from tvm_fp8.kernels.attention.spec import AttentionSpec, Tiling
    from tvm_fp8.ops import quantize
    from tvm_fp8.schedule.attention import tiling

    def attention(paged, target):
        tiles = Tiling(*tiling(128, 4 if paged else 4096, paged, False, tvm_fp8.target(target)))
        pages = {"page_size": 16, "token_scales": True, "packed": True} if paged else {}
        return attention_func(AttentionSpec(8, 2, 128, 0.1, tiles, causal=True, **pages))

    found = {"copy-sm_90a": (partial(copies.copy_func, "uint8", True, True), "sm_90a")}
    for paged, target in [*product((False, True), ("sm_90a", "sm_80")), (False, "gfx1201"), (False, "llvm")]:
        found[f"attention-{'paged' if paged else 'dense'}-{target}"] = (
            partial(attention, paged, target),
            target,
        )
    for name, target in zip(list(PROGRAMS)[::3], cycle(("sm_90a", "gfx942"))):
        found[f"reduction-{name}-{target}"] = partial(PROGRAMS[name].func, ("m", 1024), "bfloat16"), target
    for dtype, target in product(("float8_e4m3fn", "float4_e2m1fn"), ("sm_80", "sm_100a", "gfx950", "llvm")):
        found[f"add-{dtype}-{target}"] = partial(elementwise, [lambda x, y: x + y], [dtype] * 2, 1000), target
    for target, block in product(("sm_80", "sm_90a", "gfx950"), ((1, 128), (128, 128), (1, 7168))):
        spec = scaling.ScalingSpec(7168, block, "bfloat16", "float8_e4m3fn")
        name = f"quantize-{block[0]}x{block[1]}-{target}"
        found[name] = quantize.kernel(scaling.quantize_func, spec, True).func, target
    return found


def assembly(name):
    import tvm_fp8

    make, target = kernels()[name]
    try:
        with warnings.catch_warnings(record=True):
            return tvm_fp8.assembly(make(), target)
    except tvm_fp8.Error as error:
        return f"refused: {error}"


def write(folder, word):
    folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in kernels() if word in name and not (folder / name).exists()]
    with multiprocessing.get_context("fork").Pool() as pool:
        for name, text in zip(names, pool.imap(assembly, names), strict=True):
            (folder / name).write_text(text)


def compare(commit, word):
    commit = subprocess.check_output(["git", "rev-parse", "--short", commit], cwd=ROOT, text=True).strip()
    before, after = ROOT / "build/replay" / commit, ROOT / "build/replay/tree"
    with tempfile.TemporaryDirectory() as checkout:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
        command = [sys.executable, f"{checkout}/tools/replay.py", "--write", before, "-k", word]
        subprocess.run(command, check=True)
    shutil.rmtree(after, ignore_errors=True)
    write(after, word)
    old, new = ({x.name: x.read_text() for x in d.iterdir() if word in x.name} for d in (before, after))
    changed = [name for name in sorted(old) if new.get(name) != old[name]]
    for name in changed:
        print(f"diff {before / name} {after / name}")
    print(f"{len(changed)} of {len(old)} kernels differ, and {len(new.keys() - old)} are new")
    return bool(changed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("-k", default="", metavar="WORD", help="only the kernels whose names hold this")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="only write this tree's kernels there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TVM_FP8_RECORDS"] = empty
        return write(args.write, args.k) if args.write else compare(args.commit, args.k)


if __name__ == "__main__":
    sys.exit(main())
