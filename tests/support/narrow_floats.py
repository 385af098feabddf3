"""An oracle for narrow floats, and ways to build and run elementwise functions on them."""

import functools
import inspect
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import s_tir, tirx

import tvm_fp8
from tvm_fp8.codegen import narrow
from tvm_fp8.codegen.conversions import convert_natively
from tvm_fp8.codegen.cuda.vectors import split_vectors
from tvm_fp8.hardware.formats import FORMATS
from tvm_fp8.legalize import forced, pack, software, unpack
from tvm_fp8.legalize.storage import legalize_storage
from tvm_fp8.legalize.values import concatenate, convert

DTYPES, OTHER_DTYPES = list(FORMATS)[:8], list(FORMATS)[8:]  # no GPU converts the others
SUB_BYTE = [dtype for dtype in DTYPES if not dtype.startswith("float8")]
E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E8M0, E3M2, E2M3, E2M1 = DTYPES
LANES = (1, 2, 4, 8, 16)
POISON = 0x2B


def codes(dtype):
    """Every value of a type of at most 16 bits."""
    unsigned = f"uint{8 * np.dtype(dtype).itemsize}"
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(unsigned).view(dtype)


def finite(dtype):
    values = wide(codes(dtype))
    return np.unique(values[np.isfinite(values)])


def wide(array):
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype("float64")


def narrowed(exact, dtype):
    """The oracle: `np.clip(x, -max, max).astype(dtype)`, rounding once.

    ml_dtypes goes through float32, so a float64 first moves to the odd one of the two float32 around it.
    """
    top = float(ml_dtypes.finfo(dtype).max)
    x = np.clip(wide(exact), -top, top)
    if dtype in SUB_BYTE:
        x = np.where(np.isnan(x), top, x)  # as the PTX ISA has it
    if dtype == E8M0:
        x = settled(x)
    with np.errstate(all="ignore"):
        near = x.astype("float32")
        beyond = np.nextafter(near, np.where(x > near, np.inf, -np.inf).astype("float32"))
        odd = np.where((near == x) | (near.view("uint32") % 2 == 1), near, beyond)
        return odd.astype(dtype)


def settled(x):
    """Older ml_dtypes rounds all of e8m0's lowest interval up. Its lower half belongs to 2**-127."""
    return np.where((x > 2.0**-127) & (x < 1.5 * 2.0**-127), 2.0**-127, x).astype(x.dtype)


def assert_same(actual, expected, inputs=()):
    """Equal, with the same sign of zero. Any NaN matches any other."""
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    a, b = (x if x.dtype.kind in "iub" else wide(x) for x in (actual, expected))
    wrong = ~((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b))
    shown = [wide(x)[wrong][:6].tolist() for x in (*inputs, actual, expected)]
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} {actual.dtype} wrong; inputs, got, expected: {shown}"
    )


def elementwise(operations, dtypes, size):
    """A function of vectors with one output for each of the operations, which take the inputs' elements."""
    arguments = [tirx.decl_buffer((size,), str(dtype), f"in{k}") for k, dtype in enumerate(dtypes)]
    outputs, nests = [], []
    for k, operation in enumerate(operations):  # not through TE, which simplifies as if there were no NaN
        code, i, axis = operation.__code__, tirx.Var("i", "int32"), tirx.Var("vi", "int32")
        inputs = arguments[: None if code.co_flags & inspect.CO_VARARGS else code.co_argcount]
        value = operation(*(x[axis] for x in inputs))
        outputs.append(tirx.decl_buffer((size,), str(value.ty.dtype), f"out{k}"))
        regions = [
            tirx.BufferRegion(x, [tvm.ir.Range.from_min_extent(axis, 1)]) for x in (*inputs, outputs[k])
        ]
        store = tirx.BufferStore(outputs[k], value, [axis])
        axes = [tirx.IterVar((0, size), axis, tirx.IterVar.DataPar)]
        block = s_tir.SBlock(axes, regions[:-1], regions[-1:], f"out{k}", store)
        nests.append(tirx.For(i, 0, size, tirx.ForKind.SERIAL, s_tir.SBlockRealize([i], True, block)))
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*nests)))
    func = tirx.PrimFunc([*arguments, *outputs], root)
    return func.with_attr({"global_symbol": "main", "s_tir": True, "tirx.noalias": True})


def with_lanes(func, lanes, on_gpu):
    """Schedules each one-dimensional block by hand."""
    sch = s_tir.Schedule(func)
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        grid, threads, vector = sch.split(sch.get_loops(block)[0], [None, 64, lanes])
        sch.vectorize(vector)
        if on_gpu:
            sch.bind(grid, "blockIdx.x")
            sch.bind(threads, "threadIdx.x")
    return sch.mod["main"].with_attr("tirx.is_scheduled", True)


class SoftwarePairs:
    """Stands in for a vendor's instructions."""

    @staticmethod
    def widen(fmt, pair):
        return concatenate([software.decode(fmt.dtype, convert("uint8", pair >> at)) for at in (0, 8)])

    @staticmethod
    def narrow(fmt, first, second):
        low, high = (convert("uint16", software.encode(fmt.dtype, x)) for x in (first, second))
        return low | high << 8


def _store_as_on_cuda(func, emulated):
    paired = convert_natively(func, set(FORMATS.values()), SoftwarePairs)
    return legalize_storage(split_vectors(paired, emulated), emulated)


@dataclass(frozen=True)
class Backend:
    """Where a test runs. "split" is the CPU, with CUDA's pairing and splitting of vectors."""

    name: str

    @property
    def on_gpu(self):
        return self.name in ("native", "legalized")

    @functools.cached_property
    def target(self):
        target = tvm_fp8.target(None if self.on_gpu else "llvm")
        return forced(target) if self.name == "legalized" else target

    def compile(self, func, lanes=None):
        func = func if lanes is None else with_lanes(func, lanes, self.on_gpu)
        store = _store_as_on_cuda if self.name == "split" else legalize_storage
        with mock.patch.object(narrow, "legalize_storage", store):
            return tvm_fp8.compile(func, self.target)

    def tensor(self, array):
        device = tvm.cuda() if self.on_gpu else tvm.cpu()
        return pack(array, device) if str(array.dtype) in FORMATS else tvm.runtime.tensor(array, device)

    def call(self, executable, inputs, outputs):
        """`outputs` are (shape, dtype) pairs. They start poisoned."""
        results = [self.tensor(poisoned(*output)) for output in outputs]
        executable(*map(self.tensor, inputs), *results)
        return [unpack(x) if str(x.dtype) in FORMATS else x.numpy() for x in results]

    def run(self, func, *inputs, lanes=None):
        outputs = [([int(n) for n in p.shape], str(p.dtype)) for p in func.params[len(inputs) :]]
        return self.call(self.compile(func, lanes), inputs, outputs)

    def map(self, operations, *inputs, lanes=None):
        func = elementwise(operations, [x.dtype for x in inputs], len(inputs[0]))
        return self.run(func, *inputs, lanes=lanes)


def poisoned(shape, dtype):
    byte = 1 if dtype == "bool" else POISON % len(codes(dtype)) if dtype in SUB_BYTE else POISON
    return np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, byte, "uint8").view(dtype).reshape(shape)


CPU, SPLIT, NATIVE, LEGALIZED = map(Backend, ("cpu", "split", "native", "legalized"))


def backends(*chosen):
    params = [pytest.param(b, id=b.name, marks=[pytest.mark.gpu] * b.on_gpu) for b in chosen]
    return pytest.mark.parametrize("backend", params)


everywhere = backends(CPU, NATIVE, LEGALIZED)
on_gpu = backends(NATIVE, LEGALIZED)


def cast_to(dtype):
    return lambda x: x.astype(dtype)


def call(name):
    """A math function, without the type checks by which TVM's own builders refuse some narrow floats."""
    return lambda x: tirx.call_intrin(x.ty, f"tirx.{name}", x)
