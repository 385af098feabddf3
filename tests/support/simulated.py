"""Runs lowered tile kernels in tirx-harness, a simulator of NVIDIA GPUs with race and barrier checks.

What runs is the output of our passes, with the few changes below for what the simulator cannot read.
"""

import re

import numpy as np
import tvm
from tvm import tirx
from tvm.script import tirx as T

from tests.support.simt import bytes_of
from tests.support.tile_cases import Pitched
from tvm_fp8 import tir
from tvm_fp8.codegen.asynchronous import tile_passes
from tvm_fp8.codegen.cuda.lanes import HELPER
from tvm_fp8.ir import (
    Call,
    Load,
    Var,
    bits,
    dtype_of,
    find,
    op_name,
    rewrite,
    seq,
    statements,
    substitute,
    uses,
)
from tvm_fp8.tensor_intrin.ops import ENCODE_FP6_MAP

CHECKS = ("racecheck", "synccheck")


def with_plain_sigmoids(body):
    """In place of `activations.approximated`, since the simulator takes no inline CUDA."""
    return rewrite(
        body, Call, lambda x: 1 / (1 + tirx.exp(-x.args[0])) if op_name(x).endswith(".sigmoid") else x
    )


def with_multiprocessors(target, count):
    """A small GPU, so that each block has several tiles."""
    return tvm.target.Target({**target.export(), "keys": ["cuda", "gpu", f"fp8-sms-{count}"]})


def lowered(mod, target):
    mod = tirx.transform.BindTarget(target.with_host("llvm"))(tir.scheduled(mod, target))
    return tvm.transform.Sequential(tile_passes())(mod)["main"]


class Simulation:
    """One call of a lowered function, whose last argument is its output."""

    def __init__(self, func, arrays):
        shapes = [(*x.storage.shape[:-1], x.columns) if isinstance(x, Pitched) else x.shape for x in arrays]
        arrays = [x.storage if isinstance(x, Pitched) else x for x in arrays]
        sizes = {
            extent: size
            for param, shape in zip(func.params, shapes, strict=True)
            for extent, size in zip(param.shape, shape, strict=True)
            if isinstance(extent, Var)
        }
        sizes |= {
            stride: step // x.itemsize
            for param, x in zip(func.params, arrays, strict=True)
            for stride, step in zip(param.strides, np.empty_like(x, order="C").strides, strict=False)
            if isinstance(stride, Var)
        }
        self.sizes, self.out, self.like = sizes, func.params[-1], arrays[-1]
        self.memory = {param: bytes_of(x).copy() for param, x in zip(func.params, arrays, strict=True)}
        self.kernels, host = [], []
        for step in statements(func.body):
            if isinstance(step, tirx.AllocBuffer):
                self.memory[step.buffer] = np.full(
                    self.count(step.buffer) * bits(step.buffer.dtype) // 8, 255, "u1"
                )
            elif isinstance(step, tirx.Bind | tirx.Evaluate):
                host.append(step)
            else:
                self.kernels.append(seq(*host, step.then_case if isinstance(step, tirx.IfThenElse) else step))
                host = []

    def run(self, checks=()):
        """(the output, []), or with checks (None, what they found)."""
        import tirx_harness
        from tirx_harness import numsim

        findings = []
        for kernel in self.kernels:
            func, buffers, maps = self.standalone(kernel)

            def inputs(buffers=buffers, maps=maps):
                arrays = {y.name: _aligned(self.memory[x]).view(str(y.dtype)) for x, y in buffers.items()}
                return arrays | {var.name: self.fp6_map(call, arrays) for var, call in maps.items()}

            for check in checks:
                report = getattr(tirx_harness, check)(func, inputs())
                findings += [f"{x.status} {x.kind}: {x.message}" for x in report.findings]
                assert report.findings or report.verdict == "clean"
            if checks and kernel is self.kernels[-1]:
                return None, findings
            result = numsim.Engine(max_workers=2).run(numsim.transpile(func), inputs())
            for x, y in buffers.items():
                self.memory[x] = np.asarray(result.outputs[y.name]).ravel().view("uint8")
        return self.memory[self.out].view(self.like.dtype).reshape(self.like.shape), findings

    def constant(self, extent):
        return tvm.sym.Analyzer().simplify(substitute(extent, self.sizes))

    def count(self, buffer):
        extents = (buffer.shape[0], buffer.strides[0]) if buffer.strides else buffer.shape
        return int(np.prod([int(self.constant(extent)) for extent in extents]))

    def standalone(self, kernel):
        """One kernel as a function, with constant extents and flat arguments of the simulator's types."""
        used = set(find(kernel, Var))
        flat, stored = {}, {store.buffer for store in find(kernel, tirx.BufferStore)}
        for x in (x for x in self.memory if x in used):
            dtype = str(x.dtype) if str(x.dtype) in _KNOWN or x in stored else "uint8"
            count = self.count(x) * bits(x.dtype) // bits(dtype)
            flat[x] = tirx.decl_buffer((count,), dtype, x.name, layout=None)
        for view in find(kernel, tirx.DeclBuffer, lambda s: s.buffer.scope() == "global"):
            (x,) = find(view.data, Var, lambda x: x in flat)
            flat[x] = tirx.decl_buffer((self.count(view.buffer),), view.buffer.dtype, x.name, layout=None)
            kernel = rewrite(
                kernel, tirx.DeclBuffer, lambda s, view=view: seq() if s.buffer.same_as(view.buffer) else s
            )
            kernel = self.flattened(kernel, {view.buffer: flat[x]})
        kernel = self.flattened(kernel, flat)
        kernel = rewrite(substitute(kernel, self.sizes), Var, lambda x: flat.get(x, x))
        *host, device = statements(
            _wgmma_as_mma_sync(rewrite(_helpers_as_ptx(kernel), tirx.Evaluate, self.plainer))
        )
        device = tirx.AttrStmt(0, "tirx.device_entry", True, rewrite(device, tirx.AttrStmt, self.launch))
        encodes = find(
            host, Call, lambda x: op_name(x).endswith("call_packed") and x.args[0].value == ENCODE_FP6_MAP
        )
        maps = {call.args[1]: call for call in encodes}
        host = [step for step in host if not uses(step, *maps)]
        func = tirx.PrimFunc([*flat.values(), *maps], seq(*host, device)).with_attr(
            "tirx.cuda_arch", "sm_100a"
        )
        return tirx.transform.ConvertSSA()(tvm.IRModule({"main": func}))["main"], flat, maps

    def flattened(self, kernel, flat):
        def index(buffer, indices):
            total = tirx.const(0, "int64")
            for at, extent in zip(indices, buffer.shape, strict=True):
                total = total * int(self.constant(extent)) + at.astype("int64")
            return total

        def on_store(s):
            return (
                tirx.BufferStore(flat[s.buffer], s.value, [index(s.buffer, s.indices)])
                if s.buffer in flat
                else s
            )

        kernel = rewrite(
            kernel, Load, lambda x: flat[x.source][index(x.source, x.indices)] if x.source in flat else x
        )
        return rewrite(kernel, tirx.BufferStore, on_store)

    def launch(self, s):
        if s.attr_key != "thread_extent":
            return s
        extent = self.constant(s.value)
        axis = tirx.IterVar(tvm.ir.Range(0, extent), s.node.var, tirx.IterVar.ThreadIndex, s.node.thread_tag)
        return tirx.AttrStmt(axis, s.attr_key, extent, s.body)

    def plainer(self, s):
        """It knows one spelling of a tensor map, and no inline CUDA."""
        name, args = op_name(s), list(getattr(s.value, "args", ()))
        if name == "tirx.cuda.func_call" and args[0].value.startswith("fp8_pin"):
            return seq()
        if name != "tirx.tensormap_encode_tiled":
            return s
        (var, data, *numbers), a = args, s.value.attrs
        dtype, numbers = str(a.descriptor_dtype), map(self.constant, numbers)
        rest = a.interleave, a.swizzle, a.l2_promotion, a.oob_fill, *[_PADDED_FP4] * (bits(dtype) == 4)
        return seq(
            tirx.call_packed("runtime.cuTensorMapEncodeTiled", var, dtype, a.rank, data, *numbers, *rest)
        )

    def fp6_map(self, call, arrays):
        """It takes these only as arguments."""
        from tirx_harness.numsim import TensorMap

        _, _, data, rank, *numbers = call.args
        rank, numbers = int(rank), tuple(int(self.constant(x)) for x in numbers)
        shape, strides, box = numbers[:rank], numbers[rank : 2 * rank - 1], numbers[2 * rank - 1 :]
        base = arrays[find(data, Var)[0].name]
        return TensorMap(base, shape, strides, box, (1,) * rank, tma_dtype="uint6", swizzle="128B").numpy()


_PADDED_FP4 = 14  # the driver's number for the type that TVM's runtime gives FP4
_KNOWN = ("float32", "float16", "bfloat16", "int32", "uint32", "float8_e8m0fnu")


def _aligned(data):
    room = np.empty(data.size + 64, "uint8")
    copy = room[-room.ctypes.data % 64 :][: data.size]
    copy[:] = data
    return copy


def _u32(value):
    return tirx.const(value, "uint32") if isinstance(value, int) else tirx.Cast("uint32", value)


def _helpers_as_ptx(kernel):
    """Packed arithmetic is inline CUDA that holds one instruction. Here it is that instruction."""

    def on_store(store):
        before = []

        def on_call(call):
            if op_name(call) != "tirx.cuda.func_call" or not call.args[0].value.startswith(HELPER):
                return call
            _, *operands, source = call.args
            if "_twice_" in call.args[0].value:  # a conversion for each half of the word
                instruction, count = re.search(r"; (cvt\S+)", source.value)[1], len(operands) // 2
                halves = tirx.decl_buffer((2,), "uint16", "halves", scope="local", layout=None)
                each = [T.ptx[instruction](halves[at], *operands[at * count :][:count]) for at in range(2)]
                before.extend([tirx.AllocBuffer(halves), *each])
                return _u32(halves[0]) | _u32(halves[1]) << _u32(16)
            if "_mov_" in call.args[0].value:  # one half, in both
                return (operands[0] >> _u32(16 * ("high" in call.args[0].value)) & _u32(0xFFFF)) * _u32(
                    0x10001
                )
            instruction, places = re.search(r'asm\("(\S+) (.*?);"', source.value).groups()
            immediates = [int(x) for x in places.split(", ") if not x.startswith("%")]
            result = tirx.decl_buffer((1,), dtype_of(call), "y", scope="local", layout=None)
            before.extend([tirx.AllocBuffer(result), T.ptx[instruction](result[0], *operands, *immediates)])
            return result[0]

        store = rewrite(store, Call, on_call)
        return seq(*before, store)

    def on_cast(cast):
        """Nor can it reinterpret an e8m0. Neither the least code nor NaN is among the tests' scales."""
        if op_name(cast.value) != "tirx.reinterpret":
            return cast
        (x,) = cast.value.args
        if dtype_of(cast.value) == "float8_e8m0fnu":
            return tirx.reinterpret("float32", _u32(x) << _u32(23)).astype(dtype_of(cast))
        if dtype_of(x) == "float8_e8m0fnu":
            return (tirx.reinterpret("uint32", x.astype("float32")) >> _u32(23)).astype(dtype_of(cast))
        return cast

    return rewrite(rewrite(kernel, tirx.Cast, on_cast), tirx.BufferStore, on_store)


def _wgmma_as_mma_sync(kernel):
    """The simulator has no wgmma. This stand-in decodes the descriptors, and reads and multiplies when the
    wgmma is issued, so it cannot see a missing fence, commit or wait of wgmma itself."""
    arenas = find(kernel, tirx.AllocBuffer, lambda s: s.buffer.scope() == "shared.dyn")

    def load(register, descriptor, row, word):
        def field(shift):
            return _u32(descriptor >> T.uint64(shift) & T.uint64(0x3FFF)) * _u32(16)

        # A descriptor lacks the bits that say which block of the cluster.
        window = T.cuda.cvta_generic_to_shared(T.address_of(arenas[0].buffer[0])) & _u32(0xFFFC0000)
        mode, byte = _u32(descriptor >> T.uint64(62)), word * _u32(4)
        width = tirx.Select(mode == _u32(0), _u32(16), _u32(256) >> mode)  # of a row, and so of the swizzle
        at = field(0) + row // _u32(8) * field(32) + row % _u32(8) * width
        at += tirx.Select(mode == _u32(0), byte // _u32(16) * field(16) + byte % _u32(16), byte)
        return T.ptx["ld.shared.b32"](register, window + (at ^ (at // _u32(8) & width - _u32(16))))

    def on_step(s):
        name = op_name(s)
        if name in ("tirx.ptx.wgmma_fence", "tirx.ptx.wgmma_wait_group"):
            return seq()
        if name == "tirx.ptx.wgmma_commit_group":  # the stand-in reads through the generic proxy
            return seq(T.ptx["fence.proxy.async.shared::cta"](), T.cuda.warp_sync())
        if not re.fullmatch(r"tirx.ptx.wgmma_(fp8|bf16|f16)_[rs]s", name):
            return s
        words = [x.value for x in s.value.args if isinstance(x, tvm.ir.StringImm)]
        values = [x for x in s.value.args if not isinstance(x, tvm.ir.StringImm)]
        n, k = map(int, re.search(r"m64n(\d+)k(\d+)", " ".join(words)).groups())
        sums, rest, from_registers = values[: n // 2], values[n // 2 :], name.endswith("rs")
        of_a, (of_b, keep, *_) = (rest[:4], rest[4:]) if from_registers else (rest[0], rest[1:])
        types = ".".join(word for word in words if word in ("e4m3", "e5m2", "bf16", "f16"))
        r = tirx.decl_buffer((7,), "uint32", "r", scope="local", layout=None)
        d = tirx.decl_buffer((2,), "uint64", "d", scope="local", layout=None)
        thread, j = r[6] % _u32(128), tirx.Var("j", "int32")
        row, word, top = thread % _u32(32) // _u32(4), thread % _u32(4), thread // _u32(32) * _u32(16)
        c = [sums[0].source[4 * j + i] for i in range(4)]
        step = seq(
            tirx.IfThenElse(
                tirx.Not(keep), seq(*[tirx.BufferStore(x.source, T.float32(0), x.indices) for x in c]), None
            ),
            *[load(r[4 + i], d[1], _u32(j * 8) + row, word + _u32(4 * i)) for i in range(2)],
            T.ptx[f"mma.sync.aligned.m16n8k{k}.row.col.f32.{types}.f32"](*c, *[r[i] for i in range(6)], *c),
        )
        if from_registers:
            first = [tirx.BufferStore(r, of_a[i], [i]) for i in range(4)]
        else:
            first = [tirx.BufferStore(d, of_a, [0])]
            first += [
                load(r[i], d[0], top + row + _u32(i % 2 * 8), word + _u32(i // 2 * 4)) for i in range(4)
            ]
        return seq(
            *map(tirx.AllocBuffer, (r, d)),
            tirx.BufferStore(d, of_b, [1]),
            tirx.BufferStore(r, _u32(T.cuda.thread_rank()), [6]),
            *first,
            tirx.For(j, 0, len(sums) // 4, tirx.ForKind.SERIAL, step),
        )

    return rewrite(kernel, tirx.Evaluate, on_step)
