"""Our small kernels start before their predecessor ends. A user's own do not, unless they ask."""

import re

import pytest

import tvm_fp8
from tvm_fp8.codegen import dependent_launch
from tvm_fp8.kernels.norm import rms_norm_func


@pytest.mark.parametrize(
    ("target", "wanted", "waits"), [("sm_90a", True, True), ("sm_90a", False, False), ("sm_89", True, False)]
)
def test_a_kernel_that_starts_early_reads_nothing_before_its_wait(target, wanted, waits):
    func = rms_norm_func("bfloat16", 256, 1e-5).with_attr(dependent_launch.WANTED, wanted)
    steps = re.findall(r"griddepcontrol\.\w+|ld\.global(?:\.nc)?", tvm_fp8.assembly(func, target))
    early = ["griddepcontrol.launch_dependents", "griddepcontrol.wait", "ld.global"]
    assert [*dict.fromkeys(steps)] == (early if waits else ["ld.global.nc"])
