"""Builds a random Relax function from a seed, and evaluates each of its ops in NumPy as it goes."""

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from tests.support.gemm_oracle import rounded
from tests.support.random_tir import BF16, COLUMNS, DEPTHS, E4M3, E5M2, F16, F32, LARGEST, ROWS


class Program:
    """A value is a pair: its expression in float32, and its array in float64."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.parameters, self.arguments, self.values = [], [], []
        self.rows = self.choice(ROWS)
        self.m = tvm.tirx.Var("m", "int64") if self.choice([False, False, True]) else self.rows
        self.lead = self.choice([(), (), (2,)])
        x, value = self.input([*self.lead, None, self.choice(DEPTHS)], self.choice([E4M3, E4M3, E5M2, BF16]))
        self.values.append((op.astype(x, F32), value))
        self.matmul(x, value)
        for _ in range(self.random.integers(0, 6)):
            self.choice([self.unary, self.binary, self.binary, self.cast, self.reduce, self.layer])()
        self.results = [self.values[-1], *self.choice([[], [], [self.choice(self.values[1:])]])]

    def __str__(self):
        return f"# m = {self.rows}\n{self.module().script()}"

    def module(self):
        builder = relax.BlockBuilder()
        with builder.function("main", self.parameters):
            with builder.dataflow():
                out = builder.emit_output(relax.Tuple([x for x, _ in self.results]))
            builder.emit_func_output(out)
        return builder.get()

    def check(self, executable, device):
        main = relax.VirtualMachine(executable, device)["main"]
        results = main(*(tvm.runtime.tensor(x, device) for x in self.arguments))
        for result, (_, value) in zip(results, self.results, strict=True):
            np.testing.assert_array_equal(result.numpy().astype("float64"), value, strict=True)

    def choice(self, options):
        return options[self.random.integers(len(options))]

    def input(self, shape, dtype):
        """None stands for the number of rows. Some inputs are constants."""
        value = self.random.integers(-2, 3, [x or self.rows for x in shape]).astype("float64")
        array = value.astype(F32).astype(dtype)
        if None not in shape and self.choice([False, False, True]):
            return relax.const(tvm.runtime.tensor(array)), value
        ty = relax.TensorType([x or self.m for x in shape], dtype)
        self.parameters.append(relax.Var(f"x{len(self.parameters)}", ty))
        self.arguments.append(array)
        return self.parameters[-1], value

    def recent(self, limit=LARGEST):
        x, value = self.choice([self.values[-1]] * 4 + self.values[1:])
        return (
            (x, value)
            if abs(value).max() <= limit
            else (op.clip(x, -limit, limit), value.clip(-limit, limit))
        )

    def matmul(self, x, value):
        n, k, dtype = self.choice(COLUMNS), value.shape[-1], self.choice([E4M3, E4M3, E5M2])
        transposed = self.choice([False, True])
        w, weight = self.input([n, k] if transposed else [k, n], dtype)
        w, weight = (op.permute_dims(w), weight.T) if transposed else (w, weight)
        if wide := self.choice([None, None, F32, F16]):
            x, w = op.astype(x, wide), op.astype(w, wide)
        self.values.append((op.matmul(x, w, out_dtype=F32), value @ weight))

    def layer(self):
        x, value = self.recent(2)
        x = op.astype(x, E4M3)
        for _ in range(self.choice([1, 2])):
            self.matmul(x, value)

    def unary(self):
        x, v = self.recent()
        self.values.append(
            self.choice([(op.nn.relu(x), v.clip(0)), (op.negative(x), -v), (x * op.abs(x), v * abs(v))])
        )

    def binary(self):
        x, v = self.recent()
        known = [pair for pair in self.values if pair[1].shape == v.shape and abs(pair[1]).max() <= LARGEST]
        if known and self.choice([False, True]):
            y, w = self.choice(known)
        else:
            y, w = self.input(self.choice([[], [v.shape[-1]], [None, 1], [None, v.shape[-1]]]), F32)
        self.values.append(
            self.choice([(x + y, v + w), (x * y, v * w), (op.maximum(x, y), np.maximum(v, w))])
        )

    def cast(self):
        (x, v), dtype = self.recent(), self.choice([E4M3, E5M2, BF16, F16])
        self.values.append((op.astype(op.astype(x, dtype), F32), rounded(v, dtype).astype("float64")))

    def reduce(self):
        (x, v), axis = self.recent(), self.choice([-1, -2])
        ours, theirs = self.choice([(op.sum, np.sum), (op.max, np.max)])
        self.values.append((x - ours(x, axis, keepdims=True), v - theirs(v, axis, keepdims=True)))
