"""Exported libraries, loaded by a process that has neither this package nor a compiler."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_fp8
from tvm_fp8 import cli
from tvm_fp8.hardware import cuda_runtime, targets

SHAPE = "16x128x256"
BARE = """
import importlib.metadata, sys
sys.modules["tvm_fp8"] = sys.modules["torch"] = None
found = importlib.metadata.entry_points
importlib.metadata.entry_points = lambda **which: [x for x in found(**which) if x.name != "tvm_fp8"]
import ml_dtypes, numpy as np, tvm, tvm_ffi
tvm_ffi.registry.remove_global_func("tvm_callback_cuda_compile")
device, m = tvm.device(sys.argv[2]), 37
a, b = (np.random.default_rng(n).integers(-2, 3, (n, 256)).astype("float8_e4m3fn") for n in (m, 128))
scale_a, scale_b = (2.0 ** (np.arange(n, dtype="float32") % 3) for n in (m, 128))
out = tvm.runtime.tensor(np.full((m, 128), np.nan, "bfloat16"), device)
inputs = [tvm.runtime.tensor(x, device) for x in (a, b, scale_a, scale_b)]
tvm.runtime.load_module(sys.argv[1])["gemm_16x128x256"](*inputs, out)
expected = a.astype("float64") @ b.astype("float64").T * scale_a[:, None] * scale_b
np.testing.assert_array_equal(out.numpy().astype("float32"), expected.astype("bfloat16").astype("float32"))
"""


def run_bare(library, device):
    cudart = cuda_runtime.wheel_runtime()
    paths = os.pathsep.join(filter(None, (cudart and str(cudart.parent), os.environ.get("LD_LIBRARY_PATH"))))
    environment = {**os.environ, "PATH": "", "LD_LIBRARY_PATH": paths}
    command = [sys.executable, "-c", BARE, str(library), device]
    done = subprocess.run(command, cwd=library.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_library_runs_on_its_own(tmp_path, capsys, device):
    target = "llvm" if device == "cpu" else targets.architecture(targets.local_gpu()).name
    arguments = ["export", str(tmp_path / "a.so"), "--shape", SHAPE, "512x128x256", "--target", target]
    assert cli.main(arguments) == 0
    assert f"gemm_{SHAPE}(a: float8_e4m3fn[m, 256]" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["a.so"]
    run_bare(tmp_path / "a.so", device)


def test_a_cuda_library_holds_machine_code_and_no_source(tmp_path):
    assert cli.main(["export", str(tmp_path / "a.so"), "--shape", SHAPE, "--target", "sm_90a"]) == 0
    data = (tmp_path / "a.so").read_bytes()
    assert data.count(b"\x7fELF") == 2 and b"\5\0\0\0\0\0\0\0cubin" in data and b"__global__" not in data


def test_a_relax_module(tmp_path):
    x, builder = relax.Var("x", relax.TensorType((4,), "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output((x * relax.const(np.arange(4, dtype="float32"))).astype("float8_e4m3fn"))
    tvm_fp8.export(builder.get(), tmp_path / "gpu.so", "sm_90a")
    assert b"__global__" not in (tmp_path / "gpu.so").read_bytes()
    tvm_fp8.export(builder.get(), tmp_path / "cpu.so", "llvm")
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "cpu.so")), tvm.cpu())
    result = machine["main"](tvm.runtime.tensor(np.full(4, 200, "float32"))).numpy()
    assert result.astype("float32").tolist() == [0, 192, 384, 448]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.txt", [], ".so file"),
        ("missing/a.so", [], "folder that exists"),
        pytest.param("a" * 300 + ".so", ["--target", "llvm"], "check the folder", id="too long"),
        ("a.so", ["--target", "gfx942"], "save_code_object"),
        ("a.so", ["--shape", "1x8x24"], "multiple of 16"),
    ],
)
def test_refusals(tmp_path, capsys, name, options, message):
    assert cli.main(["export", str(tmp_path / name), "--shape", SHAPE, *options]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
