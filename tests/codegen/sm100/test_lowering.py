"""What can be read off the table and the lowered IR: descriptors, fences, tensor maps and refusals."""

import ctypes
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import tvm
from tvm import s_tir, te, tirx

import tvm_fp8
from tests.support.blackwell_cases import BLACKWELL, CASES, E2M1, E2M3, E3M2, MX, PAIR, SMALL, of, scheduled
from tests.support.gemm_oracle import E4M3
from tests.support.simulated import lowered
from tests.support.tile_cases import BLOCKS, HOPPER, spec
from tvm_fp8.codegen.sm100.tcgen05 import instruction_descriptor
from tvm_fp8.ir import Call, find, op_name
from tvm_fp8.tensor_intrin import INSTRUCTIONS, get_intrin
from tvm_fp8.tensor_intrin.ops import ENCODE_FP6_MAP

TYPE_CODES = {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}


def test_the_descriptor_of_e4m3_at_128_by_256():
    assert instruction_descriptor(INSTRUCTIONS["tcgen05_m128n256k32_e4m3_e4m3"]) == 0x08400010


@pytest.mark.parametrize(
    ("form", "rest"),
    [
        ("", 1 << 4 | 8 << 24),
        ("_ws", 1 << 4 | 8 << 24),
        ("_pair", 1 << 4 | 16 << 24),
        ("_mx", 1 << 23 | 8 << 24),
        ("_mx_pair", 1 << 23 | 16 << 24),
    ],
)
def test_descriptors_follow_the_isa(form, rest):
    """Bit 4 says FP32 sums, bit 23 e8m0 scales; A's type is at 7, B's at 10, N / 8 at 17 and M / 16 at 24."""
    for (a, of_a), (b, of_b), n in product(TYPE_CODES.items(), TYPE_CODES.items(), (64, 128, 256)):
        row = INSTRUCTIONS[f"tcgen05_m128n{n}k32_{a}_{b}{form}"]
        assert instruction_descriptor(row) == rest | of_a << 7 | of_b << 10 | n // 8 << 17


@pytest.mark.parametrize(
    ("form", "rest"),
    [("mx", 1 << 23 | 8 << 24), ("mx_pair", 1 << 23 | 16 << 24), ("nv", 8 << 24), ("nv_pair", 16 << 24)],
)
def test_descriptors_of_packed_fp4_follow_the_isa(form, rest):
    """In these kinds e2m1 is type 1, and e4m3 scales leave bit 23 clear."""
    for n in (32, 160, 256):
        row = INSTRUCTIONS[f"tcgen05_m128n{n}k64_e2m1_e2m1_{form}"]
        assert instruction_descriptor(row) == rest | 1 << 7 | 1 << 10 | n // 8 << 17


def events(name):
    """The kernel's steps in the order of its text, a letter each; "." is any store."""
    letters = {
        "mbarrier_wait": "W",
        "mbarrier_arrive": "A",
        "fence::after_thread_sync": "f",
        "fence::before_thread_sync": "b",
        "wait::ld": "w",
        "tcgen05_ld": "L",
        "tcgen05_mma": "M",
        "tcgen05_cp": "M",
    }
    text = ""
    for step in find(lowered(scheduled(*CASES[name]).mod, BLACKWELL).body, (tirx.Evaluate, tirx.BufferStore)):
        words = " ".join([op_name(step), *(x.value for x in find(step, tvm.ir.StringImm))])
        text += (
            "." if isinstance(step, tirx.BufferStore) else "".join(letters[x] for x in letters if x in words)
        )
    return text


@pytest.mark.parametrize("name", ["widest", "pair_blocks", "mxfp8"])
def test_the_two_fences_that_the_simulator_does_not_check(name):
    """A fence stands between a barrier and tensor memory, and nothing follows a load but its wait."""
    text = events(name)
    assert text.count("WfM") == 1 and text.count("WfL") == 1 and text.count("LwbA") == 1
    assert {text[at - 1] for at, x in enumerate(text) if x == "M"} == {"f", "M"}
    assert {text[at - 1] for at, x in enumerate(text) if x == "L"} <= {"f", "L"}
    assert {text[at + 1] for at, x in enumerate(text) if x == "L"} <= {"L", "w"}


def test_only_a_mixed_pair_with_fp4_has_its_neighbours_exchanged():
    for a, b, exchanged in ((E2M1, E2M1, []), (E4M3, E2M1, ["a"]), (E2M1, E3M2, ["a"]), (E2M3, E2M1, ["b"])):
        body = lowered(scheduled(of(a, b), SMALL).mod, BLACKWELL).body
        made = find(body, tirx.AllocBuffer, lambda s: s.buffer.scope() == "global")
        assert [s.buffer.name.removesuffix("_exchanged") for s in made] == exchanged


def test_an_fp6_map_reaches_the_driver_packed(monkeypatch):
    from cuda.bindings import driver

    func = lowered(scheduled(of(E4M3, E3M2, m=8), SMALL).mod, BLACKWELL)
    (call,) = find(func.body, Call, lambda x: op_name(x).endswith("call_packed"))
    assert call.args[0].value == ENCODE_FP6_MAP
    seen, image, sink = [], ctypes.create_string_buffer(bytes(range(128))), ctypes.create_string_buffer(128)

    def encode(*arguments):
        seen.extend(arguments)
        return status, SimpleNamespace(getPtr=lambda: ctypes.addressof(image))

    def launch():
        pointers = ctypes.c_void_p(ctypes.addressof(sink)), ctypes.c_void_p(4096)
        numbers = [int(tvm.sym.Analyzer().simplify(x)) for x in call.args[3:]]
        tvm.get_global_func(ENCODE_FP6_MAP)(*pointers, *numbers)

    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", encode)
    status = driver.CUresult.CUDA_SUCCESS
    launch()
    assert seen[:3] == [driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B, 2, 4096]
    assert [list(map(int, x)) for x in seen[3:7]] == [[512, 200], [384], [128, 64], [1, 1]]
    assert sink.raw == bytes(range(128))
    status = driver.CUresult.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(tvm_fp8.Error, match="aligned to 32 bytes"):
        launch()


@pytest.mark.parametrize(
    ("gemm", "config", "message"),
    [
        (spec(), replace(SMALL, n=24), "n must be one of 16, 32"),
        (spec(), replace(SMALL, n=32, weight_stationary=True), "n must be one of 64, 128, 256"),
        (spec(), replace(PAIR, cluster=1), "a pair is a cluster of 2"),
        (spec(**MX), replace(SMALL, weight_stationary=True), "goes with neither"),
        (spec(**MX), replace(SMALL, split_k=2), "split-K cannot take MX"),
        (spec(**BLOCKS), replace(SMALL, n=256), "registers"),
        (spec(), replace(SMALL, stages=12), "shared memory"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(gemm, config, message):
    with pytest.raises(tvm_fp8.Error, match=message):
        scheduled(gemm, config)


def by_hand(name, start=0.0):
    """One tile of two K tiles, whose sums start from `start`."""
    a, b = (te.placeholder((rows, 256), E4M3) for rows in (128, 64))
    k = te.reduce_axis((0, 256))
    add = te.comm_reducer(lambda x, y: x + y, lambda dtype: tirx.const(start, dtype))
    out = te.compute(
        (128, 64), lambda i, j: add(a[i, k].astype("float32") * b[j, k].astype("float32"), k), "out"
    )
    sch = s_tir.Schedule(te.create_prim_func([a, b, out]))
    block = sch.get_sblock("out")
    i, j, k = sch.get_loops(block)
    (down, i), (along, j) = sch.split(i, [None, 128]), sch.split(j, [None, 64])
    k_tiles, k_steps, k = sch.split(k, [None, 4, 32])
    sch.reorder(down, along, k_tiles, k_steps, i, j, k)
    store = sch.cache_write(block, 0, "local")
    sch.reverse_compute_at(store, along, preserve_unit_loops=True)
    copies = [sch.cache_read(block, at, "shared.dyn") for at in range(2)]
    for copy in copies:
        sch.compute_at(copy, k_tiles, preserve_unit_loops=True)
    zero = sch.decompose_reduction(block, k_tiles)
    for mark, blocks in (("fp8.copy", copies), ("fp8.fragment", (zero, store))):
        for loop in (x for each in blocks for x in sch.get_loops(each)[-2:]):
            sch.annotate(loop, mark, 1)
    for loop, mark, value in ((down, "fp8.tile", 1), (along, "fp8.tile", 1), (k_tiles, "fp8.stages", 2)):
        sch.annotate(loop, mark, value)
    sch.tensorize(i, get_intrin(name))
    return sch.mod


def test_a_schedule_by_hand_assembles():
    assert "tcgen05.mma.ws" in tvm_fp8.assembly(by_hand("tcgen05_m128n64k32_e4m3_e4m3_ws"), BLACKWELL)


@pytest.mark.parametrize(
    ("form", "start", "message"),
    [
        ("", 1.0, "sums in tensor memory start from zero"),
        ("_pair", 0.0, "needs a cluster of 2"),
        ("_mx", 0.0, "must be all that the loop computes"),
    ],
)
def test_a_schedule_that_breaks_a_rule_is_refused(form, start, message):
    with pytest.raises(tvm_fp8.Error, match=message):
        tvm_fp8.assembly(by_hand(f"tcgen05_m128n64k32_e4m3_e4m3{form}", start), BLACKWELL)


def test_hopper_refuses_a_tcgen05_schedule():
    with pytest.raises(tvm_fp8.Error, match=r"compile for sm_100a, .*sm_103a"):
        tvm_fp8.assembly(scheduled(spec(), SMALL).mod, HOPPER)
