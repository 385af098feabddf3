"""wgmma with an operand that the threads decode. tests/simulator runs the same cases with no GPU."""

import re

import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_fp8
from tests.support import machine_code
from tests.support.decode_cases import BF16, CASES, GATED, SMALL, by_table, gated, packed
from tests.support.gemm_oracle import E4M3, assert_equal
from tests.support.tile_cases import HOPPER, run, spec, tensor
from tests.support.weights import FORMATS
from tvm_fp8 import tir
from tvm_fp8.codegen.build import build
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import TileConfig, hopper, schedule_matmul

FROM_REGISTERS = re.compile(r"wgmma\.mma_async\S+ \{[^}]*\}, \{")


def assert_is_one_sound_kernel(mod, folder):
    binary = build(mod, HOPPER).binary
    code = machine_code.instructions(binary.cubin, folder)
    assert (binary.ptx.count(".entry"), binary.spilled_bytes) == (1, 0), binary.log
    assert FROM_REGISTERS.search(binary.ptx)
    assert machine_code.overwritten_operands(code) == []
    return code


def assert_is_exact(kernel, case, device):
    got = run(kernel, case.inputs, case.expected.shape, case.out_dtype, device)
    assert_equal(got, case.expected, case.out_dtype)


@pytest.mark.parametrize("name", CASES)
def test_it_is_one_kernel_that_leaves_operands_in_flight_alone(name, tmp_path):
    make, config = CASES[name]
    assert_is_one_sound_kernel(schedule_matmul(make().func, HOPPER, config).mod, tmp_path)


@pytest.mark.parametrize("name", ["split_k", "by_fp8"])
def test_a_gate_and_its_quantizer_join_it(name, tmp_path):
    make, config = GATED[name]
    assert_is_one_sound_kernel(schedule_matmul(make()[0].func, HOPPER, config).mod, tmp_path)


@pytest.mark.parametrize("rows, count", [(32, 1), (33, 2)])
def test_on_wgmma_many_rows_leave_the_gate_to_a_second_kernel(rows, count):
    assert tvm_fp8.assembly(gated("int4", rows)[0].func, HOPPER).count(".entry") == count


@pytest.mark.gpu.with_args(Feature.WGMMA)
@pytest.mark.memcheck
@pytest.mark.parametrize("name", GATED)
def test_a_gate_and_its_quantizer_on_the_gpu(name):
    make, config = GATED[name]
    case, results, check = make()
    results = [tensor(x, tvm.cuda()) for x in results]
    kernel = tvm_fp8.compile(schedule_matmul(case.func, HOPPER, config).mod)
    kernel(*[tensor(x, tvm.cuda()) for x in case.inputs], *results)
    check(*[x.numpy() for x in results])


def test_the_check_of_machine_code_sees_a_missing_wait(tmp_path):
    code = assert_is_one_sound_kernel(schedule_matmul(packed("int4").func, HOPPER, SMALL).mod, tmp_path)
    assert machine_code.overwritten_operands([x for x in code if "WARPGROUP.DEPBAR" not in x])
    # Packed INT4 is two instructions and a shift for two values, and a thread loads 16 bytes at a time.
    assert sum("HFMA2" in x for x in code) == 32 and sum("LDS.128" in x for x in code) == 2


@pytest.mark.parametrize("name", ["mxfp4", "int4_by_fp8", "gptq"])
def test_the_schedule_without_tensorize_runs_on_the_cpu(name):
    make, config = CASES[name]
    case = make()
    kernel = tvm_fp8.compile(schedule_matmul(case.func, HOPPER, config, tensorize=False).mod, "llvm")
    assert_is_exact(kernel, case, tvm.cpu())


@st.composite
def problems(draw):
    """A case, scheduled by the heuristic or by any config of its space."""
    name = draw(st.sampled_from([*FORMATS]))
    in_fp8 = name in ("mxfp4", "int4", "int4_64") and draw(st.booleans())
    a_dtype = E4M3 if in_fp8 else draw(st.sampled_from([BF16, "float16"]))
    scale_a = draw(st.sampled_from(["none", "row", "1x128"])) if in_fp8 else "none"
    m, n, k = draw(st.integers(1, 600)), draw(st.integers(2, 600)), 16 * draw(st.integers(1, 130))
    case = packed(name, m, n, k, a_dtype, scale_a, draw(st.sampled_from(["float32", BF16])))
    space = hopper.space(recognize(case.func), HOPPER)
    config = space[draw(st.integers(0, 2**20)) % len(space)] if draw(st.booleans()) else None
    return case, schedule_matmul(case.func, HOPPER, config).mod


@pytest.mark.exhaustive
@settings(max_examples=60)
@given(problems())
def test_any_format_shape_and_config_assembles(tmp_path, problem):
    assert_is_one_sound_kernel(problem[1], tmp_path)


@pytest.mark.gpu.with_args(Feature.WGMMA)
@settings(max_examples=40)
@given(problems())
def test_any_format_shape_and_config_is_exact_on_the_gpu(problem):
    assert_is_exact(tvm_fp8.compile(problem[1]), problem[0], tvm.cuda())


@pytest.mark.parametrize("rows", [1, 32])
def test_a_plain_fp8_weight_goes_to_wgmma(rows):
    func = gemm_func(spec(1024, 1024, a_dtype=BF16, b_dtype=E4M3, expected_rows=rows))
    assert type(tir.scheduled_with_choices(func, HOPPER)[1][0].config) is TileConfig


def test_the_decoded_operand_must_give_the_rows():
    with pytest.raises(tvm_fp8.Error, match="a decoded operand gives the rows"):
        schedule_matmul(by_table().func, HOPPER, TileConfig(n=16))


@pytest.mark.gpu.with_args(Feature.WGMMA)
@pytest.mark.memcheck
@pytest.mark.parametrize("name", CASES)
def test_it_is_exact_on_the_gpu(name):
    make, config = CASES[name]
    case = make()
    assert_is_exact(tvm_fp8.compile(schedule_matmul(case.func, HOPPER, config).mod), case, tvm.cuda())
