"""The kernel cache: what tells kernels apart, and what the folder survives."""

import os
import subprocess
import sys
import time
from dataclasses import fields, replace

import numpy as np
import pytest
import tvm

import tvm_fp8
from tests.support.gemm_oracle import assert_equal, problem, product
from tests.support.places import on_each_device
from tvm_fp8 import gemm, tir
from tvm_fp8.kernels import copies
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.runtime import archive, cache, precompile, workers
from tvm_fp8.runtime.cache import Kernel

CPU = tvm_fp8.target("llvm")
STORE = Kernel(copies.number_func, (False,))

# Stores STORE, in a process that has no compiler or linker on its path.
WRITER = """
import sys; sys.modules["torch"] = None
import os, pathlib, tvm, tvm_fp8
from tvm_fp8.kernels import copies
from tvm_fp8.runtime import cache
kernel, target = cache.Kernel(copies.number_func, (False,)), tvm_fp8.target("llvm")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    cache.forget()
    return tmp_path / "cache"


def python(code):
    return subprocess.Popen([sys.executable, "-c", WRITER + code], env={**os.environ, "PATH": ""})


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(tir, "compile", lambda *_: pytest.fail("compiled a kernel"))


def assert_works():
    out = tvm.runtime.tensor(np.float32([0]))
    cache.load(STORE, CPU)(2.5, out)
    assert out.numpy() == [2.5]


@on_each_device
def test_a_kernel_comes_back_from_disk(place, folder, monkeypatch):
    arguments, wide = problem((5, 32), (8, 32))
    place.call(gemm, *arguments)
    cache.forget()
    forbid_compiling(monkeypatch)
    assert_equal(place.call(gemm, *arguments), product(*wide), "bfloat16")
    assert len([*folder.glob("*.zip")]) == 1


def test_all_that_shapes_the_code_is_in_the_key(monkeypatch):
    spec = GemmSpec(64, 64)
    kernel, hopper = Kernel(gemm_func, (spec,)), tvm_fp8.target("sm_90a")
    specs = [spec, *(replace(spec, **{field.name: "other"}) for field in fields(spec))]
    paths = [cache.path(Kernel(gemm_func, (other,)), CPU) for other in specs]
    fewer_multiprocessors = tvm.target.Target({**hopper.export(), "keys": ["cuda", "gpu", "fp8-sms-114"]})
    other_cpu = tvm.target.Target({"kind": "llvm", "mcpu": "generic"})
    paths += [cache.path(kernel, target) for target in (hopper, fewer_multiprocessors, other_cpu)]
    for owner, name, value in (
        (cache, "_package_digest", lambda: "edited"),
        (cache, "_nvrtc_version", lambda: "13.9"),
        (tvm, "__version__", "0.99"),
    ):
        monkeypatch.setattr(owner, name, value)
        paths.append(cache.path(kernel, hopper))
    assert len(set(paths)) == len(paths)


def test_the_packages_digest_follows_any_file(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    monkeypatch.setattr(cache, "_digest", cache._digest.__wrapped__)
    (tmp_path / "deep").mkdir()
    digests = []
    for name, text in (("a.py", "1"), ("a.py", "2"), ("deep/records.json", "3")):
        (tmp_path / name).write_text(text)
        digests.append(cache._package_digest.__wrapped__())
    assert len(set(digests)) == 3


def test_two_writers_and_a_reader(folder, monkeypatch):
    code = "entry = cache.compile_entry(kernel, target)\nfor _ in range(500): cache._write(cache.path(kernel, target), entry)"  # noqa: E501
    writers, path = [python(code), python(code)], cache.path(STORE, CPU)
    while any(writer.poll() is None for writer in writers):
        if path.exists():
            archive.members(path.read_bytes())  # raises on half an entry
        time.sleep(0.001)
    assert [writer.returncode for writer in writers] == [0, 0]
    assert [*folder.iterdir()] == [path]
    forbid_compiling(monkeypatch)
    assert_works()


def test_a_killed_writer(folder):
    dying = """
def write_half(path, data):
    path.write_text("half")
    os.kill(os.getpid(), 9)
pathlib.Path.write_bytes = write_half
cache.load(kernel, target)
"""
    assert python(dying).wait() == -9
    (litter,) = folder.iterdir()
    os.utime(litter, (0, 0))
    assert_works()
    assert [*folder.iterdir()] == [cache.path(STORE, CPU)]


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:500] + b"\xff\xff" + x[502:]],
    ids=["empty", "cut", "altered"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    assert_works()
    path = cache.path(STORE, CPU)
    path.write_bytes(damage(path.read_bytes()))
    cache.forget()
    assert_works()
    assert archive.members(path.read_bytes())


def test_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # a file: permissions would not stop root
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv(cache.FOLDER_VARIABLE)
    cache.forget()
    with pytest.warns(RuntimeWarning, match="set TVM_FP8_CACHE_DIR"):
        assert_works()
    forbid_compiling(monkeypatch)
    assert_works()


def test_an_entry_holds_the_device_module():
    entry = cache.compile_entry(Kernel(copies.number_func, (True,)), tvm_fp8.target("sm_90a"))
    module = archive.members(entry)["cuda"]
    length = int.from_bytes(module[:8], "little")
    assert module[8 : 8 + length] in (b"cubin", b"cuda")  # with no GPU, TVM keeps the source


@on_each_device
def test_after_warm_no_number_of_rows_compiles(place, folder, monkeypatch):
    def call(m):
        arguments, wide = problem((m, 136), (8, 136), ("1x128", "128x128"))
        return [*map(place.put, arguments)], product(*wide)

    if workers.cores() > 1:
        forbid_compiling(monkeypatch)  # here: other processes do it
    tvm_fp8.warm(gemm, *call(1)[0], out_dtype="float32")
    forbid_compiling(monkeypatch)
    for m in (1, 2, 4, 17, 64, 100, 200, 500, 1000, 2000, 4000, 9001):
        arguments, expected = call(m)
        assert_equal(place.get(gemm(*arguments, out_dtype="float32")), expected)


def test_with_no_folder_for_temporary_files_a_kernel_is_refused(folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder / "missing"))
    with pytest.raises(tvm_fp8.Error, match="set TMPDIR"):
        cache.load(STORE, CPU)


def test_a_kernel_that_fails_in_another_process_raises_here(folder):
    with pytest.raises(TypeError, match="number_func"):
        precompile.compile_all([(STORE, CPU), (Kernel(copies.number_func, ()), CPU)])
    assert cache.path(STORE, CPU).exists()
