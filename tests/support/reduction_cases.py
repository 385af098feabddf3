"""Reductions as users write them, each with its value in NumPy, and a simulated GPU to run them on."""

from dataclasses import dataclass

import numpy as np
import pytest
from tvm import te, tirx, topi

import tvm_fp8
from tests.support import simt
from tests.support.narrow_floats import E4M3, NATIVE, narrowed, poisoned
from tvm_fp8 import ir, tir
from tvm_fp8.legalize import forced

F32 = "float32"
_MATH = {
    "": lambda x: x,
    "fabs": np.abs,
    "habs": np.abs,
    "exp": np.exp,
    "hexp": np.exp,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fdiv_rn": np.divide,
    "fma": lambda a, b, c: (a.astype("float64") * b + c).astype(F32),
}


def _stand_ins(call, compiler):
    name, operands = ir.op_name(call).rpartition(".")[2], call.args
    if name.endswith("extern"):
        name, operands = operands[0].value, operands[1:]
    name, values = name.removeprefix("__"), [compiler.expression(x) for x in operands]

    def shuffle(group):
        assert group.active.all() and group.size % 32 == 0, "a shuffle that not all lanes reach"
        value, lane = (np.broadcast_to(x(group), (group.size, 1))[:, 0] for x in values[1:3])
        return value[np.arange(group.size) // 32 * 32 + lane, None]

    if name == "shfl_sync":
        return shuffle
    return lambda group: _MATH[name.removesuffix("f")](*(value(group) for value in values))


class Simulated:
    """A `Backend` that runs the kernels of an H100, with its conversions in software."""

    name = "simulated"

    def compile(self, func):
        return tir.scheduled(func, self.target)

    @property
    def target(self):
        return forced("sm_90a")

    def call(self, mod, inputs, outputs):
        results = [poisoned(*output) for output in outputs]
        simt.run(mod, self.target, [*inputs, *results], _stand_ins)
        return results


on_simulated_and_real_gpu = pytest.mark.parametrize(
    "backend",
    [pytest.param(Simulated(), id="simulated"), pytest.param(NATIVE, id="gpu", marks=pytest.mark.gpu)],
)


def kernels(func):
    """How many a GPU launches."""
    loops = ir.find(
        tir.scheduled(func, tvm_fp8.target("sm_90a")), tirx.For, lambda x: x.thread_binding is not None
    )
    return sum(loop.thread_binding.thread_tag == "threadIdx.x" for loop in loops)


@dataclass(frozen=True)
class Program:
    """From a tensor to a list of them, in te and on float64 arrays."""

    define: object
    oracle: object
    exact: bool = True  # on small integers

    def func(self, shape, dtype):
        x = te.placeholder([te.var(n) if isinstance(n, str) else n for n in shape], dtype, "x")
        return te.create_prim_func([x, *self.define(x)])


def widened(x):
    return topi.cast(x, F32)


def quantized(y, block):
    """The last block may be ragged."""
    m, n = y.shape
    block = block or n
    k = te.reduce_axis((0, block))
    size = lambda i, j: tirx.if_then_else(j < n, tirx.abs(y[i, j]), 0.0)  # noqa: E731
    amax = te.compute((m, (n + block - 1) // block), lambda i, g: te.max(size(i, g * block + k), k), "amax")
    scale = te.compute(amax.shape, lambda i, g: (amax[i, g] + 1) / 256, "scale")
    return [scale, te.compute(y.shape, lambda i, j: (y[i, j] / scale[i, j // block]).astype(E4M3), "q")]


def quantized_oracle(y, block):
    block, n = block or y.shape[1], y.shape[1]
    scale = (np.maximum.reduceat(abs(y), np.arange(0, n, block), 1) + 1).astype(F32) / 256
    return [scale, narrowed(y.astype(F32) / scale.repeat(block, 1)[:, :n], E4M3)]


def centred(x):
    """As a norm does it, but exactly."""
    y = widened(x)
    return y * 3 - topi.sum(y, 1, keepdims=True)


def centred_oracle(x):
    return 3 * x - x.sum(1, keepdims=True)


def weight(x):
    return te.compute(x.shape[-1:], lambda j: (j % 3 + 1).astype(x.dtype), "weight")


def weight_oracle(x):
    return np.arange(x.shape[-1]) % 3 + 1


def norm_oracle(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight_oracle(x)


def softmax_oracle(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x):
    y = widened(x)
    return [topi.nn.layer_norm(y, weight(y), weight(y), [-1])]


def reshaped_quantization(x):
    """As Relax's ops spell it."""
    blocks = topi.reshape(centred(x), (x.shape[0], x.shape[1] // 128, 128))
    scale = (topi.max(topi.abs(blocks), 2, keepdims=True) + 1.0) / 256.0
    return [topi.squeeze(scale, 2), topi.reshape(topi.cast(blocks / scale, E4M3), x.shape)]


def by_tensor(x):
    scale = (topi.max(topi.abs(widened(x))) + 1.0) / 256.0
    return [scale, topi.cast(widened(x) / scale, E4M3)]


def by_tensor_oracle(x):
    scale, q = quantized_oracle(x.reshape(1, -1), None)
    return [scale.reshape(()), q.reshape(x.shape)]


def quantization(block, before=widened, before_oracle=lambda x: x):
    return Program(lambda x: quantized(before(x), block), lambda x: quantized_oracle(before_oracle(x), block))


def total(name, axis):
    return Program(lambda x: [getattr(topi, name)(x, axis)], lambda x: [getattr(x, name)(axis)])


PROGRAMS = {
    **{f"{name} {axis}": total(name, axis) for name in ("sum", "max", "min") for axis in (None, 0, 1, -1)},
    "amax": Program(lambda x: [topi.max(topi.abs(widened(x)))], lambda x: [abs(x).max()]),
    "moments": Program(lambda x: [topi.sum(x), topi.sum(x * x)], lambda x: [x.sum(), (x * x).sum()]),
    "rms_norm": Program(lambda x: [topi.nn.rms_norm(x, weight(x), [-1])], lambda x: [norm_oracle(x)], False),
    "layer_norm": Program(
        layer_norm, lambda x: [norm_oracle(x - x.mean(-1, keepdims=True)) + weight_oracle(x)], False
    ),
    "softmax": Program(lambda x: [topi.nn.softmax(x)], lambda x: [softmax_oracle(x, -1)], False),
    "softmax 0": Program(lambda x: [topi.nn.softmax(x, 0)], lambda x: [softmax_oracle(x, 0)], False),
    **{f"quantize {block}": quantization(block) for block in (None, 16, 100, 128)},
    **{f"norm, quantize {block}": quantization(block, centred, centred_oracle) for block in (None, 32, 128)},
    "norm, reshape, quantize": Program(
        reshaped_quantization, lambda x: quantized_oracle(centred_oracle(x), 128)
    ),
    "quantize the tensor": Program(by_tensor, by_tensor_oracle),
}
