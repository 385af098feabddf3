"""The package's ranges of versions, and those in the docs, admit only what works."""

import re
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement

import tvm_fp8
from tests.support.warp_kernels import matmul

REQUIRED = {x.name: x for x in map(Requirement, requires("tvm-fp8"))}


def test_the_torch_that_pins_cuda_12_is_left_out():
    assert [*REQUIRED["torch"].specifier.filter(["2.10.0", "2.10.1", "2.11.0"])] == ["2.11.0"]


def test_cuda_core_brings_the_bindings_that_it_needs():
    (extra,) = REQUIRED["cuda-core"].extras
    own = map(Requirement, requires("cuda-core"))
    bindings = [x for x in own if x.name == "cuda-bindings" and x.marker.evaluate({"extra": extra})]
    assert bindings and not any(x.specifier.contains("12.9") for x in bindings)


def test_the_docs_name_the_version_of_our_code_objects():
    text = tvm_fp8.assembly(matmul(16, 16, 64, "float16", "float16", "float32"), "gfx1201")
    version = re.search(r"code_object_version (\d+)", text)[1]
    page = (Path(__file__).parents[1] / "docs/amd.md").read_text()
    assert f"version {version}, which ROCm loads from 6.3 on" in page
