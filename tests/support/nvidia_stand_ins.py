"""NVIDIA's instructions for `simt`, written from the PTX manual and from nothing of the package."""

import re

import numpy as np

from tests.support import packed_ptx
from tests.support.simt import POISON, Pointer
from tvm_fp8 import ir

DTYPES = {
    **{"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "f16": "float16", "bf16": "bfloat16"},
    **{"e2m3": "float6_e2m3fn", "e3m2": "float6_e3m2fn", "e2m1": "float4_e2m1fn"},
    **{"s8": "int8", "u8": "uint8", "f32": "float32", "s32": "int32"},
}
LANE = np.arange(32)[:, None]
GROUP, MEMBER = LANE // 4, LANE % 4  # the manual's groupID and threadID_in_group


def stand_ins(call, compiler):
    words = [str(arg.value) for arg in call.args if type(arg).__name__ == "StringImm"]
    operands = [arg for arg in call.args if type(arg).__name__ != "StringImm"]
    name = ir.op_name(call).rpartition(".")[2]
    name = words[0] if name in ("func_call", "call_pure_extern") else name
    values = [compiler.expression(arg) for arg in operands]
    writers = [compiler.writer(arg) if isinstance(arg, ir.Load) else None for arg in operands]
    function = next((f for pattern, f in _INSTRUCTIONS.items() if re.fullmatch(pattern, name)), None)
    assert function, f"no stand-in for {name}"
    return lambda warp: function(warp, words, [value(warp) for value in values], writers)


def _shared(warp, address):
    """The allocation that these addresses of the shared window lie in."""
    pointer = next(p for p in warp.shared.values() if address.min() < p.size)
    return Pointer(pointer.memory, address.astype(np.int64), pointer.size)


def _copy_async(warp, _words, operands, _writers):
    """The sink is undefined from now until its group has been waited for."""
    sink, source, size, *read = operands
    sink, size = _shared(warp, sink), size.item()
    data = warp.under(read[0] > 0 if read else True, lambda w: source.read(w, size))
    data = np.zeros((warp.size, size), np.uint8) if data is None else data
    cells = sink.cells(warp, 0, size)
    sink.memory[cells] = POISON
    warp.state.setdefault("open", []).append((sink.memory, cells, data[warp.active]))


def _commit(warp, *_):
    warp.state.setdefault("groups", []).append(warp.state.pop("open", []))


def _wait(warp, _words, operands, _writers):
    while len(warp.state["groups"]) > operands[0].item():
        for memory, cells, data in warp.state["groups"].pop(0):
            memory[cells] = data


def _load_matrices(warp, words, operands, writers):
    assert warp.active.all()
    rows = _shared(warp, operands[-1]).read(warp, 16).view(np.uint16)
    for matrix, write in zip(rows.reshape(4, 8, 8), writers[:-1], strict=False):
        write(warp, (matrix.T if "trans" in words else matrix)[GROUP, 2 * MEMBER + np.arange(2)])


def _mma(warp, words, operands, writers):
    assert warp.active.all() and warp.size == 32
    k = int(next(word for word in words if word.startswith("m16n8k"))[6:])
    d_type, a_type, b_type, _ = (np.dtype(DTYPES[word]) for word in words if word in DTYPES)
    packed = 4 // a_type.itemsize
    count, within = k // (4 * packed), MEMBER * packed + np.arange(packed)
    a, b = np.empty((16, k)), np.empty((8, k))
    for at, register in enumerate(operands[4 : 4 + 2 * count]):
        a[GROUP + at % 2 * 8, at // 2 * 4 * packed + within] = register.view(a_type).astype("float64")
    for at, register in enumerate(operands[4 + 2 * count : -4]):
        b[GROUP, at * 4 * packed + within] = register.view(b_type).astype("float64")
    products = a @ b.T
    for at, (write, old) in enumerate(zip(writers[:4], operands[-4:], strict=True)):
        total = old.view(d_type) + products[GROUP + at // 2 * 8, MEMBER * 2 + at % 2]
        if d_type == np.int32:
            total = (np.clip(total, -(2**31), 2**31 - 1) if "satfinite" in words else total).astype(np.int64)
        write(warp, total.astype(d_type))


def _mma_of_a_kind(warp, words, operands, _writers):
    """In kind::mxf4, a value has a nibble.

    Otherwise it has a byte, whose other bits must be zero: FP6 the low six, and FP4 the central four.
    """
    assert warp.active.all()
    pattern = (
        r"m16n8k(\d+)\.row\.col\.kind::(\w+)(?:\.block_scale\.scale_vec::(\d)X)?\.f32\.(\w+)\.(\w+)\.f32"
    )
    k, kind, blocks, a_name, b_name = re.search(pattern, words[-1]).groups()
    k, (sums, *registers) = int(k), operands
    a, b = np.empty((16, k)), np.empty((8, k))

    def decode(register, name):
        shift, mask = {"e2m1": (2, 0x3C), "e2m3": (0, 0x3F), "e3m2": (0, 0x3F)}.get(name, (0, 0xFF))
        codes = np.ascontiguousarray(register).view(np.uint8)
        if kind == "mxf4":
            codes, shift = np.stack([codes & 15, codes >> 4], -1).reshape(32, 8), 0
        assert kind == "mxf4" or (codes & mask == codes).all()
        return (codes >> shift).view(DTYPES[name]).astype("float64")

    within = MEMBER * (k // 8) + np.arange(k // 8)
    for at, register in enumerate(registers[:4]):
        a[GROUP + at % 2 * 8, at // 2 * (k // 2) + within] = decode(register, a_name)
    for at, register in enumerate(registers[4:6]):
        b[GROUP, at * (k // 2) + within] = decode(register, b_name)
    if blocks:
        assert ".ue8m0 " in words[-1] and (kind, k, blocks) in (("mxf8f6f4", 32, "1"), ("mxf4", 64, "2"))
        selectors = re.search(r"{%10}, {(\d), (\d)}, {%11}, {(\d), (\d)};", words[-1]).groups()
        byte_a, pair, byte_b, member = map(int, selectors)
        # The manual has A's rows only in a figure. These are those of SFALayout in CUTLASS.
        lanes = np.arange(16) % 8 * 4 + 2 * pair + np.arange(16) // 8, np.arange(8) * 4 + member
        for matrix, register, lane, byte in zip((a, b), registers[6:], lanes, (byte_a, byte_b), strict=True):
            scales = np.ascontiguousarray(register).view("float8_e8m0fnu")[lane, byte : byte + int(blocks)]
            matrix *= scales.astype("float64").repeat(32, 1)
    for at in range(4):
        total = (
            sums.read(warp, 4, 4 * at).view("float32") + (a @ b.T)[GROUP + at // 2 * 8, MEMBER * 2 + at % 2]
        )
        sums.write(warp, total.astype("float32"), 4 * at)


def _through_descriptor(group, descriptor, rows, dtype):
    descriptor = int(descriptor.flat[0])
    start, stride = (descriptor & 0x3FFF) * 16, (descriptor >> 32 & 0x3FFF) * 16
    span = {1: 128, 2: 64, 3: 32}[descriptor >> 62]
    row = np.arange(rows)[:, None]
    address = start + row // 8 * stride + row % 8 * span + np.arange(32)
    address ^= (address >> 7) % (span // 16) << 4
    return _shared(group, address).memory[address].view(dtype).astype("float64")


def _wgmma(group, words, operands, writers):
    assert group.active.all() and group.size == 128
    assert group.state.get("fenced"), "wgmma reads shared memory that no proxy fence has published"
    n = int(next(match[1] for word in words if (match := re.fullmatch(r"m64n(\d+)k\d+", word))))
    _, a_type, b_type = (DTYPES[word] for word in words if word in DTYPES)
    a = _through_descriptor(group, operands[n // 2], 64, a_type)
    b = _through_descriptor(group, operands[n // 2 + 1], n, b_type)
    products, thread = a @ b.T, np.arange(128)[:, None]
    for at in range(n // 2):
        row, column = (
            thread // 32 * 16 + thread % 32 // 4 + at // 2 % 2 * 8,
            at // 4 * 8 + thread % 4 * 2 + at % 2,
        )
        writers[at](group, (operands[at] + products[row, column]).astype("float32"))


def _permute(_warp, _words, operands, _writers):
    x, y, selector = np.broadcast_arrays(*operands)
    choices = [int(selector.flat[0]) >> 4 * at & 7 for at in range(4)]
    return np.ascontiguousarray(np.hstack([x, y]).view(np.uint8)[:, choices]).view(np.uint32)


def _converter(source, part, sink):
    def convert(_warp, _words, operands, _writers):
        pair = np.ascontiguousarray(operands[0]).view(source)[:, part]
        return np.ascontiguousarray(pair.astype("float32").astype(sink)).view(np.uint32)

    return convert


_INSTRUCTIONS = {
    "cvta_generic_to_shared": lambda _warp, _words, operands, _: operands[0].offset.astype(np.uint32),
    "cp_async_c[ag].*": _copy_async,
    "cp_async_commit_group": _commit,
    "cp_async_wait_group": _wait,
    "ldmatrix": _load_matrices,
    "mma(_int)?": _mma,
    "fp8_mma_.*_(f8f6f4|mx)": _mma_of_a_kind,
    "wgmma_(?!fence|commit|wait).*": _wgmma,
    "wgmma_(fence|commit|wait).*|fp8_pin_sum": lambda *_: None,
    "fence.*": lambda group, *_: group.state.update(fenced=True),
    "__byte_perm": _permute,
    "fp8_ptx_.*": lambda _warp, words, operands, _: packed_ptx.evaluate(words[0], operands),
    "tvm_fp8_e4m3x2_from_floats": lambda _warp, _words, operands, _: packed_ptx.evaluate(
        "cvt_rn_satfinite_e4m3x2_f32", operands[::-1]
    ),
    "expf": lambda _warp, _words, operands, _: np.exp(operands[0]),
    "fp8_widen_e4m3": _converter("float8_e4m3fn", slice(0, 2), "float16"),
    "fp8_widen_e4m3_high": _converter("float8_e4m3fn", slice(1, 4, 2), "float16"),
    "fp8_widen_to_bf16": _converter("float16", slice(0, 2), "bfloat16"),
}
