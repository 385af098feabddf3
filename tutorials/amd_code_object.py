"""An FP8 GEMM for AMD's matrix cores, built on any machine and saved as a code object.

    python tutorials/amd_code_object.py [folder]

The assembly needs nothing but TVM, and the code objects need a linker (Debian: apt install lld-22).
Launching them needs HIP, or a TVM that was built with ROCm: see docs/amd.md.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tvm import te

import tvm_fp8

# CDNA3's FP8 is the FNUZ flavour, which has another bias and no negative zero.
CARDS = {"gfx1201": "float8_e4m3fn", "gfx942": "float8_e4m3fnuz", "gfx950": "float8_e4m3fn"}


def linear(dtype, n=1024, k=512):
    """x @ weight.T with a scale for each weight row, for any number of rows of x."""
    m = te.var("m", "int32")
    x, weight = te.placeholder((m, k), dtype, "x"), te.placeholder((n, k), dtype, "weight")
    scale, r = te.placeholder((n,), "float32", "scale"), te.reduce_axis((0, k), "k")
    sums = te.compute(
        (m, n), lambda i, j: te.sum(x[i, r].astype("float32") * weight[j, r].astype("float32"), r), "sums"
    )
    y = te.compute((m, n), lambda i, j: (sums[i, j] * scale[j]).astype("float16"), "y")
    return te.create_prim_func([x, weight, scale, y]).with_attr("fp8.expected_rows", 256)


def main(folder):
    for arch, dtype in CARDS.items():
        text = tvm_fp8.assembly(linear(dtype), arch)
        print(arch, dict(Counter(re.findall(r"v_(?:wmma|mfma)\w+", text))))

    try:
        tvm_fp8.assembly(linear("float8_e4m3fn"), "gfx942")
    except tvm_fp8.Error as error:
        print("The wrong flavour is refused:", error)

    path = Path(folder, "linear.hsaco")
    try:
        description = tvm_fp8.save_code_object(linear(CARDS["gfx1201"]), "gfx1201", path)
    except tvm_fp8.Error as error:
        print("No code object:", error)
        return
    print(f"{path} has {path.stat().st_size} bytes. To launch it:")
    print(json.dumps(description["functions"]["main"]["launches"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
