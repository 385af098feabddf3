"""`demo`, `doctor` and `show`, as a user meets them."""

import subprocess
import sys

import pytest

from tvm_fp8 import Error, cli
from tvm_fp8.codegen.cuda import nvrtc
from tvm_fp8.runtime import cache


def run(capsys, line):
    status = cli.main(line.split())
    return status, *capsys.readouterr()


def test_the_demo_checks_a_gemm_and_names_hoppers_instructions(tmp_path):
    command = [sys.executable, "-m", "tvm_fp8", "demo"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    for word in ("correct", "FLOP/s", "wgmma.mma_async", "e4m3.e4m3", "cp.async.bulk.tensor"):
        assert word in done.stdout


def test_an_amd_build_prints_no_warnings_and_hides_nothing_else():
    code = """import os; from tvm_fp8 import cli; from tvm_fp8.hardware import stderr
cli.main("show assembly --target gfx1201 --shape 16x64x64".split())
with stderr.without_rocm_warnings(): os.write(2, b"kept")"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "v_wmma" in done.stdout and done.stderr == "kept"


def test_doctor_names_what_is_missing_and_its_cure(capsys, monkeypatch, tmp_path):
    def no_nvrtc(*_):
        raise Error("install the `cuda` extra")

    (tmp_path / "file").touch()
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(nvrtc, "version", no_nvrtc)
    monkeypatch.setitem(sys.modules, "xgboost", None)
    status, out, _ = run(capsys, "doctor")
    lines = {line.split()[0]: line for line in out.splitlines()}
    assert status == 0 and " ok " in lines["CPU"]
    assert "missing" in lines["NVRTC"] and "`cuda` extra" in lines["NVRTC"]
    assert "missing" in lines["xgboost"] and "tvm-fp8[tune]" in lines["xgboost"]
    assert "missing" in lines["cache"] and cache.FOLDER_VARIABLE in lines["cache"]


def test_doctor_fails_on_the_wrong_ffi(capsys, monkeypatch):
    monkeypatch.setattr("tvm_ffi.__version__", "0.1.16")
    status, out, _ = run(capsys, "doctor")
    assert status == 1 and "pip install 'apache-tvm-ffi" in out


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("show definition --mode block", "@T.prim_func"),
        ("show --target sm_90a", "wgmma"),
        ("show cuda --target sm_90a --shape 16x256x200", "__global__"),
        ("show ptx --target sm_90a --mode fast --shape 16x256x200", ".target sm_90a"),
        ("show assembly --target gfx942 --shape 16x64x64", "v_mfma"),
        ("show assembly --target llvm --shape 1x8x16", ".text"),
    ],
)
def test_show(capsys, line, expected):
    status, out, _ = run(capsys, line)
    assert status == 0 and expected in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show --target sm_1", "unknown target"),
        ("show ptx --target llvm", "use `show assembly`"),
        ("bench nothing", "no suite 'nothing'"),
        ("bench basic --mode quick", "choose from fast, precise, block"),
        ("bench basic --group tiny", "no group 'tiny'"),
        ("bench basic --json no/such/folder.json", "cannot write"),
        ("bench basic --chart chart.bmp", "must end in .png"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(capsys, line, message):
    status, out, err = run(capsys, line)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


@pytest.mark.parametrize("line", ["", "frobnicate", "show --shape 4096", "show --shape 0x1x1"])
def test_bad_usage(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        run(capsys, line)
    assert "usage: tvm-fp8" in capsys.readouterr().err


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        run(capsys, f"{command} --help")
    assert f"tvm-fp8 {command}" in capsys.readouterr().out
