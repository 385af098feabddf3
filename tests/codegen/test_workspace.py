"""The temporaries of a compiled CUDA function: across streams, in graphs, and in an exported library."""

import gc
import json
import subprocess
import sys

import pytest
import tvm
import tvm_ffi
from tvm import te, tirx
from tvm.support import cc

import tvm_fp8
from tests.support.gemm_oracle import E4M3, assert_equal, integers, poison, product
from tvm_fp8 import graph, ir
from tvm_fp8.graph import streams
from tvm_fp8.hardware import targets

M, N, K = 1024, 1024, 2043  # rows of K are not aligned, so both operands are repacked
gpu = pytest.mark.gpu

# Stands in for the driver, and prints what it is asked.
DRIVER = r"""
#include <cstdio>
static int mode; static unsigned long threshold;
extern "C" {
int cuThreadExchangeStreamCaptureMode(int* m) { int old = mode; mode = *m; *m = old; return 0; }
int cuDeviceGetMemPool(long* pool, int device) { *pool = 100 + device; return 0; }
int cuMemPoolGetAttribute(long, int, unsigned long* value) { *value = threshold; return 0; }
int cuMemPoolSetAttribute(long pool, int name, unsigned long* value) {
  printf("[\"set\", %ld, %d, %lu]\n", pool, name, threshold = *value); return 0; }
int cuMemAllocAsync(long* p, long size, long stream) {
  printf("[\"allocate\", %ld, %ld, %d]\n", size, stream, mode); *p = 4096; return size > 1000 ? 2 : 0; }
int cuMemFreeAsync(long p, long stream) { printf("[\"free\", %ld, %ld, %d]\n", p, stream, mode); return 0; }
int capture_mode() { return mode; }
}
"""
CALLER = """
import ctypes, sys, tvm_ffi
driver = ctypes.CDLL(sys.argv[1])
runtime = ctypes.CDLL(sys.argv[3], ctypes.RTLD_GLOBAL)
used, main = [], tvm_ffi.load_module(sys.argv[2])["main"]
tvm_ffi.register_global_func("use", lambda p: used.append(p.value) or 0)
tvm_ffi.register_global_func("__tvm_set_device", lambda *_: 0, override=True)
with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 77):
    main(10), main(0)
    try:
        main(1000)
    except RuntimeError as error:  # with this package, a tvm_fp8.Error
        used.append(str(error)[:21])
assert used == [4096, 4096, "the GPU has no memory"] and driver.capture_mode() == 0, used
"""


@pytest.mark.skipif(cc.get_cc() is None, reason="needs a C++ compiler")
def test_a_library_asks_the_driver_on_the_current_stream_and_needs_only_tvms_runtime(tmp_path):
    size = tirx.Var("size", "int64")
    temporary = tirx.decl_buffer((size,), "float32", "temporary", layout=None)
    body = ir.seq(tirx.AllocBuffer(temporary), tirx.call_packed("use", temporary.data))
    for key, value in (("device_type", 2), ("device_id", 1)):
        body = tirx.AttrStmt("default", key, tirx.const(value), body)
    func = tirx.PrimFunc([size], body).with_attr("tirx.is_scheduled", True)
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):  # it would hoist it
        tvm_fp8.export(func, tmp_path / "a.so", "llvm")
    (tmp_path / "driver.cc").write_text(DRIVER)
    cc.create_shared(str(tmp_path / "driver.so"), [str(tmp_path / "driver.cc")], ["-Wl,-soname,libcuda.so.1"])
    libraries = [tmp_path / "driver.so", tmp_path / "a.so", f"{tvm.__path__[0]}/lib/libtvm_runtime.so"]
    caller = "import sys; sys.modules['torch'] = None" + CALLER
    done = subprocess.run([sys.executable, "-c", caller, *libraries], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    relaxed = 2
    assert [*map(json.loads, done.stdout.splitlines())] == [
        ["set", 101, 4, 2**64 - 1],
        *(["allocate", 40, 77, relaxed], ["free", 4096, 77, relaxed]),
        *(["allocate", 1, 77, relaxed], ["free", 4096, 77, relaxed]),
        ["allocate", 4000, 77, relaxed],
    ]


def repacking():
    a, b = te.placeholder((M, K), E4M3, "a"), te.placeholder((K, N), E4M3, "b")
    k = te.reduce_axis((0, K), "k")
    c = te.compute((M, N), lambda i, j: te.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), k))
    return te.create_prim_func([a, b, c])


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_neither_route_uses_tvms_pool(arch):
    host = tvm_fp8.compile(repacking(), arch).mod.inspect_source("ll")
    assert "cuMemAllocAsync" in host and "TVMBackendAllocWorkspace" not in host


@pytest.fixture(scope="module", params=["tiles", "warps"])
def main(request):
    name = targets.architecture(targets.local_gpu()).name
    return tvm_fp8.compile(repacking(), name if request.param == "tiles" else name.removesuffix("a"))["main"]


def problem(seed):
    a, b = integers((M, K), seed=seed), integers((K, N), seed=seed + 10)
    return [tvm.runtime.tensor(x, tvm.cuda()) for x in (a, b, poison((M, N)))], product(a, b.T)


def on(stream):
    return tvm_ffi.use_raw_stream(tvm.cuda(), streams.handle(stream))


@gpu
def test_two_streams_do_not_share_temporaries(main):
    problems, both = [problem(0), problem(1)], [streams.device().create_stream() for _ in range(2)]
    for _ in range(30):
        for stream, (arguments, _) in zip(both, problems, strict=True):
            with on(stream):
                main(*arguments)
    streams.device().sync()
    for arguments, expected in problems:
        assert_equal(arguments[-1].numpy(), expected)


@gpu
@pytest.mark.parametrize("mode", streams.MODES)
def test_a_graph_holds_its_temporaries_while_direct_calls_go_on(main, mode):
    (inside, expected), (outside, other) = problem(0), problem(1)
    main(*outside)
    gc.collect()
    with graph.capture(mode=mode) as captured:
        main(*inside)
    both = [streams.device().create_stream() for _ in range(2)]
    with captured.instantiate() as executable:
        for _ in range(30):
            executable.launch(both[0])
            with on(both[1]):
                main(*outside)
        streams.device().sync()
    assert_equal(inside[-1].numpy(), expected)
    assert_equal(outside[-1].numpy(), other)


@gpu
def test_a_cached_graph_with_temporaries_follows_its_arguments(main):
    problems, fast = [problem(seed) for seed in range(3)], graph.cached(main, strategy="prebuilt")
    for arguments, expected in problems:
        fast(*arguments)
        streams.device().sync()
        assert_equal(arguments[-1].numpy(), expected)
    fast.close()


@gpu
def test_an_exported_library_with_temporaries_runs(tmp_path):
    tvm_fp8.export(repacking(), tmp_path / "a.so")
    arguments, expected = problem(0)
    tvm.runtime.load_module(str(tmp_path / "a.so"))["main"](*arguments)
    assert_equal(arguments[-1].numpy(), expected)
