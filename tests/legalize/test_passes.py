"""The passes by themselves, and what the pipeline must leave as it is."""

import numpy as np
import pytest
import tvm
from tvm import s_tir, te, tirx
from tvm.script import tirx as T

import tvm_fp8
from tests.support.narrow_floats import (
    CPU,
    E2M1,
    E4M3,
    E5M2,
    NATIVE,
    assert_same,
    backends,
    cast_to,
    codes,
    elementwise,
    narrowed,
    wide,
    with_lanes,
)
from tvm_fp8.codegen import synchronous
from tvm_fp8.ir import Call, find, op_name, rewrite
from tvm_fp8.legalize import ComputeLegalize, StorageLegalize
from tvm_fp8.legalize.values import formats_in


def flat(func):
    """Plain vectorised loops over flat buffers."""
    steps = [s_tir.transform.ConvertBlocksToOpaque(), s_tir.transform.LowerOpaqueBlock()]
    steps += [tirx.transform.FlattenBuffer(), tirx.transform.VectorizeLoop()]
    return tvm.transform.Sequential(steps)(tvm.IRModule({"main": with_lanes(func, 4, on_gpu=False)}))


@tirx.transform.prim_func_pass(opt_level=0)
def without_parentheses(func, _mod, _context):
    """Drops the calls of the function with no name, which CUDA needs around what is reinterpreted."""

    def rule(call):
        nameless = op_name(call) == "tirx.call_extern" and call.args[0].value == ""
        return call.args[1] if nameless else call

    return func.with_body(rewrite(func.body, Call, rule))


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        (arch, dtype)
        for arch in ("llvm", "sm_75", "sm_90a", "gfx942")
        for dtype in ("float32", "bfloat16", "int8")
        if (arch, dtype) != ("gfx942", "bfloat16")  # it is ours there, for the matrix instructions
    ],
)
def test_a_function_with_no_narrow_floats_comes_out_as_stock_tvm_makes_it(arch, dtype):
    target = tvm_fp8.target(arch)
    func = elementwise([lambda a, b: tirx.max(a * b, a), cast_to("float16")], [dtype, dtype], 1003)
    module = tvm.IRModule({"main": with_lanes(func, 4, on_gpu=arch != "llvm")})
    module = tirx.transform.BindTarget(target.with_host("llvm"))(module)
    with target:
        ours, stock = synchronous.lower()(module), tirx.get_tir_pipeline("s_tir")[0](module)
    assert without_parentheses(ours).script() == stock.script()


@pytest.mark.parametrize("staged", [False, True])
def test_a_cast_to_bfloat16_rounds_even_with_no_narrow_float_near(staged):
    x = te.placeholder((4,), "float32")
    half = te.compute((4,), lambda i: x[i].astype("bfloat16"))
    y = te.compute((4,), lambda i: (half[i] if staged else x[i].astype("bfloat16")).astype("float32") + 1)
    (actual,) = CPU.call(
        CPU.compile(te.create_prim_func([x, y])), [np.float32([257, 259, 343, 1])], [((4,), "float32")]
    )
    assert actual.tolist() == [257, 261, 345, 2]


def test_compute_legalization_leaves_only_casts():
    module = ComputeLegalize()(flat(elementwise([lambda a, b: a * b + a], [E4M3, E4M3], 256)))
    arithmetic = find(module["main"], (tirx.Add, tirx.Mul), lambda node: "int" not in str(node.ty.dtype))
    assert [str(node.ty.dtype) for node in arithmetic] == ["float32x4"] * 2
    assert len(find(module["main"], tirx.Cast, lambda cast: str(cast.ty.dtype) == f"{E4M3}x4")) == 2


@pytest.mark.parametrize("dtype", [E5M2, E2M1])
def test_after_both_passes_stock_tvm_is_exact(dtype):
    a = np.resize(codes(dtype), 256)
    module = StorageLegalize()(ComputeLegalize()(flat(elementwise([lambda a, b: a * b], [dtype] * 2, 256))))
    assert not formats_in(find(module["main"], tirx.BufferStore))
    (actual,) = CPU.call(tvm.compile(module, "llvm"), [a, a[::-1]], [((256,), dtype)])
    with np.errstate(invalid="ignore"):
        assert_same(actual, narrowed(wide(a) * wide(a[::-1]), dtype))


def test_storage_legalization_asks_for_what_must_come_first():
    with pytest.raises(tvm_fp8.Error, match="run ComputeLegalize before StorageLegalize"):
        StorageLegalize()(flat(elementwise([lambda a: a + a], [E4M3], 256)))
    x = te.placeholder((4, 4), E2M1)
    with pytest.raises(tvm_fp8.Error, match="run FlattenBuffer first"):
        StorageLegalize()(
            tvm.IRModule({"main": te.create_prim_func([x, te.compute((4, 4), lambda i, j: x[j, i])])})
        )


def test_a_caller_must_still_pass_the_narrow_dtype():
    executable = CPU.compile(elementwise([cast_to("float32")], [E4M3], 256))
    with pytest.raises(TypeError, match=E4M3):
        CPU.call(executable, [codes(E5M2)], [((256,), "float32")])


@backends(CPU, NATIVE)
def test_tvm_compile_with_our_pipeline_is_the_same_lowering(backend):
    """On a GPU that is under TVM's --use_fast_math."""
    a, b = np.repeat(codes(E4M3), 256), np.tile(codes(E4M3), 256)
    func = with_lanes(elementwise([lambda a, b: a / b], [E4M3] * 2, len(a)), 8, backend.on_gpu)
    (actual,) = backend.call(tvm.compile(func, backend.target, tir_pipeline="fp8"), [a, b], [(a.shape, E4M3)])
    with np.errstate(all="ignore"):
        assert_same(actual, narrowed(wide(a) / wide(b), E4M3))


def test_a_long_chain_over_bound_variables_compiles():
    @T.prim_func(s_tir=True)
    def chain(A: T.Buffer((256,), "float8_e5m2"), B: T.Buffer((256,), "float8_e5m2")):
        for i in range(256):
            with T.sblock("B"):
                v = T.axis.spatial(256, i)
                x: T.let = A[v]
                y: T.let = T.min(x * x + x, x)
                B[v] = ((y * x + x) * y + x) * x - y

    def fp8(value):
        return wide(narrowed(value, E5M2))

    x = wide(codes(E5M2))
    with np.errstate(invalid="ignore"):
        y = np.minimum(fp8(fp8(x * x) + x), x)
        expected = fp8(fp8(fp8(fp8(fp8(fp8(y * x) + x) * y) + x) * x) - y)
    np.testing.assert_array_equal(wide(*CPU.run(chain, codes(E5M2))), expected)
    for arch, instruction in [("sm_80", "st.global"), ("sm_90a", "f16x2"), ("gfx90a", "global_store")]:
        assert instruction in tvm_fp8.assembly(with_lanes(chain, 2, on_gpu=True), arch)


def test_the_cpu_converts_in_vector_registers():
    source = CPU.compile(elementwise([lambda a, b: a + b], [E4M3] * 2, 4096)).mod.inspect_source("ll")
    assert "fadd <16 x float>" in source
    assert "alloca <" not in source and "AllocWorkspace" not in source


@pytest.mark.parametrize(("dtype", "byte"), [(E4M3, 8), (E2M1, 4)])
def test_addresses_survive(dtype, byte):
    @T.prim_func(s_tir=True)
    def copy(A: T.Buffer((32,), dtype), B: T.Buffer((12,), "uint8")):
        T.call_extern("handle", "memcpy", B.data, A.data, T.int64(4))
        T.call_extern("handle", "memcpy", T.address_of(B[4]), T.address_of(A[8]), T.int64(4))
        T.call_extern("handle", "memcpy", T.address_of(B[8]), A.access_ptr("r", offset=16), T.int64(4))

    a = np.resize(codes(dtype)[3:], 32)
    raw = CPU.tensor(a)._create_view([4 * byte], "uint8").numpy()
    assert_same(*CPU.run(copy, a), np.concatenate([raw[k * byte :][:4] for k in range(3)]))


def test_an_element_in_the_middle_of_a_byte_has_no_address():
    @T.prim_func(s_tir=True)
    def point(A: T.Buffer((32,), "float4_e2m1fn")):
        T.call_extern("int32", "use", T.address_of(A[3]))

    with pytest.raises(tvm_fp8.Error, match="has no address: use a multiple of 2"):
        tvm_fp8.compile(point, "llvm")
