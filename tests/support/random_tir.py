"""Writes a random TVMScript function from a seed, and evaluates each of its statements in NumPy as it goes.

Every value is an integer that float32 holds, so any order of summing gives the same result.
"""

from dataclasses import dataclass

import numpy as np
import tvm
from tvm.script import tirx as T

from tests.support.gemm_oracle import rounded

E4M3, E5M2, BF16, F16, F32 = "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32"
PAIRS = [*[(E4M3, E4M3)] * 6, (E4M3, E5M2), ("int8", "int8"), ("uint8", "int8"), (BF16, E4M3), (BF16, BF16)]
PAIRS += [(F16, F16), ("int16", "int8"), (F32, E4M3)]
ROWS, COLUMNS, DEPTHS = (1, 3, 16, 37, 64, 130), (1, 8, 24, 64, 128, 136), (1, 16, 40, 64, 128, 256, 272)
LARGEST = 500  # of a value that goes into a product or a long sum


class Extent(int):
    """A size, which the script may know only as a variable."""

    def __new__(cls, size, text=None):
        extent = super().__new__(cls, size)
        extent.text = text or str(size)
        return extent

    def __str__(self):
        return self.text

    def times(self, other):
        return Extent(self * other, None if f"{self}{other}".isdigit() else f"{self} * {other}")

    def blocks(self, size):
        return Extent(-(-self // size), None if self.text.isdigit() else f"({self} + {size - 1}) // {size}")


@dataclass(eq=False)
class Buffer:
    name: str
    shape: tuple
    dtype: str
    value: np.ndarray  # in float64, as of the last statement. Buffers that alias share it
    argument: np.ndarray | None = None  # what is passed for it; None for a temporary

    def at(self, *indices):
        return f"{self.name}[{', '.join(indices)}]"

    def wide(self, *indices):
        return cast(F32, self.at(*indices))

    def store(self, value, where=True):
        np.copyto(
            self.value, rounded(np.asarray(value, "float64"), self.dtype).astype("float64"), where=where
        )


def cast(dtype, text):
    return f'T.Cast("{dtype}", {text})'


def listed(items):
    return "".join(f"{item}, " for item in items)


class Program:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.buffers, self.lines, self.sizes = [], [], {}
        self.results, self.operands = [], []  # matrices that later statements may read
        self.may_alias, self.index_dtype = self.chance(0.4), self.choice(["int32", "int32", "int64"])
        self.m, self.n = self.extent(ROWS, 0.3), self.extent(COLUMNS, 0.05)
        self.k = self.extent(DEPTHS, 0.15, may_be_empty=True)
        self.choice([*[self.matmul] * 8, self.convolution, self.batch, self.batch, self.matrix])()
        steps = [*[self.map] * 8, *[self.matmul] * 2, self.reduce, self.reduce, self.scatter, self.overwrite]
        steps += [self.by_blocks, self.shifted]
        for _ in range(self.random.integers(0, 6)):
            self.choice(steps)()
        if self.results[-1].argument is None or not self.lines:
            self.map(last=True)

    @property
    def script(self):
        given = [x for x in self.buffers if x.argument is not None]
        own = [x for x in self.buffers if x.argument is None]
        parameters = [f'{x.name}: T.Buffer(({listed(x.shape)}), "{x.dtype}")' for x in given]
        body = [] if self.may_alias else ['T.func_attr({"tirx.noalias": True})']
        body += [f'{x.name} = T.sblock_alloc_buffer(({listed(x.shape)}), "{x.dtype}")' for x in own]
        head = ["@T.prim_func(s_tir=True)", f"def main({', '.join(parameters)}):"]
        return "\n".join([*head, *(f"    {line}" for line in body + self.lines)])

    def __str__(self):
        return f"# {self.index_dtype} {self.sizes}\n{self.script}"

    def module(self):
        sizes = {name: tvm.tirx.Var(name, self.index_dtype) for name in self.sizes}
        return tvm.script.from_source(self.script, {"T": T, **sizes})

    def check(self, executable, device):
        given = [x for x in self.buffers if x.argument is not None]
        tensors = {id(x.argument): tvm.runtime.tensor(x.argument, device) for x in given}
        executable["main"](*(tensors[id(x.argument)] for x in given))
        for x in given:
            np.testing.assert_array_equal(tensors[id(x.argument)].numpy().astype("float64"), x.value, x.name)

    # Choices and declarations

    def chance(self, probability):
        return self.random.random() < probability

    def choice(self, options):
        return options[self.random.integers(len(options))]

    def extent(self, sizes, symbolic, may_be_empty=False):
        size = self.choice(sizes)
        if not self.chance(symbolic):
            return Extent(0 if may_be_empty and self.chance(0.03) else size)
        name = f"size{len(self.sizes)}"
        self.sizes[name] = size = 0 if may_be_empty and self.chance(0.25) else size
        self.input([Extent(size, name)], "int8")  # which tells the function that size
        return Extent(size, name)

    def input(self, shape, dtype, low=-2, high=2):
        value = self.random.integers(
            max(low, 0) if dtype[0] == "u" else low, high + 1, tuple(map(int, shape))
        )
        return self.declare(shape, dtype, value.astype("float64"), value.astype(F32).astype(dtype))

    def output(self, shape, dtype, given=None):
        """A parameter starts with values that must not show in a result."""
        if self.chance(0.3) if given is None else given:
            return self.input(shape, dtype, 7, 7)
        return self.declare(shape, dtype, np.full(tuple(map(int, shape)), np.nan))

    def declare(self, shape, dtype, value, argument=None):
        self.buffers.append(Buffer(f"x{len(self.buffers)}", tuple(shape), dtype, value, argument))
        return self.buffers[-1]

    def typed(self, extent):
        """A loop's extent. Buffers keep theirs as int32, as people write them."""
        return f"T.{self.index_dtype}({extent})" if str(extent).isdigit() else str(extent)

    def nest(self, spatial, body, reduce=None, init=None):
        """One block in its loops, which come in any order. `spatial` and `reduce` map axes to extents."""
        extents = spatial | (reduce or {})
        order = list(self.random.permutation(list(extents)) if self.chance(0.3) else extents)
        loops = [f"{axis}_" for axis in order]
        self.lines.append(
            f"for {', '.join(loops)} in T.grid({listed(self.typed(extents[x]) for x in order)}):"
        )
        kinds = {axis: "spatial" if axis in spatial else "reduce" for axis in order}
        axes = [f"{axis} = T.axis.{kinds[axis]}({self.typed(extents[axis])}, {axis}_)" for axis in order]
        start = ["with T.init():", f"    {init}"] if init else []
        body = [f'with T.sblock("block{len(self.lines)}"):', *(f"    {x}" for x in axes + start + body)]
        self.lines += [f"    {line}" for line in body]

    # Statements

    def matrix(self):
        self.results.append(self.input([self.m, self.n], self.choice([E4M3, E5M2, BF16, F32])))

    def operand(self, row, rows, depth, dtype):
        """(its element at `row` and k in float32, its value)"""
        known = [x for x in self.operands if same(x.shape, (rows, depth)) and x.dtype == dtype]
        kind = self.choice(["plain"] * 5 + ["transposed", "flat", "widened", "gathered", "words", "part"])
        if known and self.chance(0.8):
            x = self.choice(known)
        elif kind == "transposed":
            x = self.input([depth, rows], dtype)
            return x.wide("k", row), x.value.T
        elif kind == "flat":
            x = self.input([rows.times(depth)], dtype)
            return x.wide(f"{row} * {depth} + k"), x.value.reshape(rows, depth)
        elif kind == "gathered":
            x, chosen = self.input([Extent(9), depth], dtype), self.input([rows], "int32", 0, 8)
            return x.wide(chosen.at(row), "k"), x.value[chosen.value.astype(int)]
        elif kind == "part" and str(depth).isdigit():
            x = self.input([Extent(2), rows, Extent(depth + 32)], dtype)
            return x.wide("1", row, "k + 16"), x.value[1, :, 16:-16]
        elif kind == "words" and dtype == E4M3 and str(depth).isdigit() and depth % 4 == 0 < depth:
            codes = self.random.integers(-2, 3, (rows, depth)).astype(F32).astype(dtype)
            x = self.declare(
                [rows, depth // 4], "uint32", codes.view("uint32").astype("float64"), codes.view("uint32")
            )
            byte = cast("uint8", f"{x.at(row, 'k // 4')} >> {cast('uint32', 'k % 4 * 8')}")
            return cast(F32, f'T.reinterpret("{dtype}", {byte})'), codes.astype("float64")
        else:
            x = self.input([rows, depth], dtype)
            self.operands.append(x)
        if kind == "widened":
            x, narrow = self.output([rows, depth], F32, given=False), x
            self.nest({"i": rows, "k": depth}, [f"{x.at('i', 'k')} = {narrow.wide('i', 'k')}"])
            x.store(narrow.value)
        return x.wide(row, "k"), x.value

    def scale(self, row, rows, depth):
        """(a factor, its value for each row and k)"""
        kind = self.choice(["tensor", "row", "row", 128, 128, 32, "square", "gathered"])
        i, k = np.ogrid[:rows, :depth]
        if kind in ("tensor", "row"):
            x = self.input([rows if kind == "row" else Extent(1)], F32, 1, 2)
            return x.at(row if kind == "row" else "0"), x.value[i if kind == "row" else 0 * i]
        if kind == "gathered":
            x, chosen = (
                self.input([Extent(5), depth.blocks(128)], F32, 1, 2),
                self.input([rows], "int32", 0, 4),
            )
            return x.at(chosen.at(row), "k // 128"), x.value[chosen.value.astype(int)[i], k // 128]
        down, along = (128, 128) if kind == "square" else (1, kind)
        x = self.input([rows.blocks(down), depth.blocks(along)], F32, 1, 2)
        return x.at(f"{row} // {down}", f"k // {along}"), x.value[i // down, k // along]

    def matmul(self):
        (m, n, depth), dtypes = (self.m, self.n, self.k), self.choice(PAIRS)
        if self.operands and self.chance(0.7):
            dtypes = self.operands[0].dtype, self.operands[0].dtype
        if self.results and self.chance(0.3):  # a second layer
            x = self.narrowed(self.choice(self.results), 2, E4M3)
            (m, depth), dtypes = x.shape, (E4M3, E4M3)
            self.operands.append(x)
        sides = ("i", m), ("j", n)
        factors, values = map(
            list,
            zip(*(self.operand(*side, depth, x) for side, x in zip(sides, dtypes, strict=True)), strict=True),
        )
        for at, side in enumerate(sides):
            if self.chance(0.25):
                text, scale = self.scale(*side, depth)
                factors, values[at] = [*factors, text], values[at] * scale
        term, (a, b) = " * ".join(self.random.permutation(factors)), values

        i, j, k = np.ogrid[:m, :n, :depth]
        masks = {
            "k <= i": k <= i,
            "k < 50": k < 50,
            "j <= i": j <= i,
            "i < 20": i < 20,
            "k + j < i": k + j < i,
        }
        mask = self.choice([*masks]) if self.chance(0.2) else None
        total = (a[:, None] * b * masks[mask]).sum(2) if mask else a @ b.T
        form = self.choice(["T.Select", "T.if_then_else", "if"]) if mask else None
        if form in ("T.Select", "T.if_then_else"):
            term = f"{form}({mask}, {term}, T.float32(0))"

        start = self.choice(["zero"] * 4 + ["cast", "bias", "filled", "held", "beta"])
        layout = self.choice(["plain"] * 6 + ["transposed", "flat"])
        shape, indices = {
            "plain": ((m, n), "i, j"),
            "transposed": ((n, m), "j, i"),
            "flat": ((m.times(n),), f"i * {n} + j"),
        }[layout]
        used = [
            x for x in self.results if same(x.shape, shape) and x.dtype == F32 and f"{x.name}[" not in term
        ]
        reused = used and self.chance(0.3)
        out = self.choice(used) if reused else self.output(shape, F32, start in ("held", "beta") or None)
        place, seen = out.at(indices), out.value.T if layout == "transposed" else out.value.reshape(m, n)
        first, text = {
            "held": (seen, None),
            "beta": (2 * seen, f"{place} * T.float32(2)"),
            "cast": (0, cast(F32, "0")),
        }.get(start, (0, "T.float32(0)"))
        if start == "bias":
            bias = self.input([n], F32)
            first, text = bias.value, bias.at("j")
        sign = -1 if self.chance(0.1) else 1
        update = f"{place} = {place} {'+' if sign > 0 else '-'} {term}"
        body = [f"if {mask}:", f"    {update}"] if form == "if" else [update]
        init = text and f"{place} = {text}"
        if self.chance(0.15) and depth and F32 not in dtypes:
            self.lines += [
                f"for i, j in T.grid({self.typed(m)}, {self.typed(n)}):",
                *([f"    {init}"] if init else []),
            ]
            self.lines += [f"    for k in range({self.typed(depth)}):", *(f"        {line}" for line in body)]
        else:
            if start in ("filled", "beta"):
                self.nest({"i": m, "j": n}, [init])
            self.nest({"i": m, "j": n}, body, {"k": depth}, None if start in ("filled", "beta") else init)
        seen[...] = first + sign * total
        if layout == "flat":
            out, flat = self.output((m, n), F32), out
            self.nest({"i": m, "j": n}, [f"{out.at('i, j')} = {flat.at(indices)}"])
            out.store(seen)
        self.results.append(out)

    def batch(self):
        """Two matmuls as a batch, which may share a side. Their product is the result, as in a gate."""
        (m, n, depth), two, dtypes = (self.m, self.n, self.k), Extent(2), self.choice(PAIRS)
        shared = self.choice([0, 0, 1, None])
        a, b = (
            self.input([*([] if at == shared else [two]), rows, depth], dtypes[at])
            for at, rows in enumerate((m, n))
        )
        sums, out = self.output([two, m, n], F32), self.output([m, n], F32)
        term = " * ".join(x.wide(*["g", axis, "k"][-len(x.shape) :]) for x, axis in ((a, "i"), (b, "j")))
        place = sums.at("g, i, j")
        self.nest(
            {"g": two, "i": m, "j": n},
            [f"{place} = {place} + {term}"],
            {"k": depth},
            f"{place} = T.float32(0)",
        )
        self.nest({"i": m, "j": n}, [f"{out.at('i, j')} = {sums.at('0, i, j')} * {sums.at('1, i, j')}"])
        sums.store(a.value @ b.value.swapaxes(-1, -2))
        out.store(sums.value[0] * sums.value[1])
        self.results.append(out)

    def convolution(self):
        """Its result is a matrix of pixels by channels."""
        height, width, channels, n = (self.choice(x) for x in ((3, 9), (4, 7), (3, 16), (8, 24)))
        stride, pad, dtype = self.choice([1, 2]), self.choice([0, 1]), self.choice([E4M3, "int8", F16])
        x, w = self.input([channels, height, width], dtype), self.input([n, channels, 3, 3], dtype)
        down, across = ((size + 2 * pad - 3) // stride + 1 for size in (height, width))
        y, z = (f"{axis} * {stride} + {tap} - {pad}" for axis, tap in ("pr", "qs"))
        inside = f"0 <= {y} and {y} < {height} and 0 <= {z} and {z} < {width}"
        pixel = f"T.if_then_else({inside}, {x.wide('c', y, z)}, T.float32(0))" if pad else x.wide("c", y, z)
        sums, out = self.output([n, down, across], F32), self.output([Extent(down * across), Extent(n)], F32)
        place = sums.at("o, p, q")
        body = [f"{place} = {place} + {pixel} * {w.wide('o, c, r, s')}"]
        self.nest(
            {"o": n, "p": down, "q": across}, body, {"c": channels, "r": 3, "s": 3}, f"{place} = T.float32(0)"
        )
        self.nest(
            {"i": down * across, "j": n}, [f"{out.at('i, j')} = {sums.at(f'j, i // {across}, i % {across}')}"]
        )
        padded = np.pad(x.value, [(0, 0), (pad, pad), (pad, pad)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]
        sums.store(np.einsum("cpqrs,ocrs->opq", windows, w.value))
        out.store(sums.value.reshape(n, -1).T)
        self.results.append(out)

    def narrowed(self, x, limit, dtype):
        out, (m, n) = self.output(x.shape, dtype, given=False), x.shape
        clipped = f"T.min(T.max({x.wide('i, j')}, T.float32(-{limit})), T.float32({limit}))"
        self.nest({"i": m, "j": n}, [f"{out.at('i, j')} = {cast(dtype, clipped)}"])
        out.store(np.clip(x.value, -limit, limit))
        return out

    def recent(self):
        x = self.results[-1] if self.chance(0.8) else self.choice(self.results)
        return x if np.abs(x.value).max(initial=0) <= LARGEST else self.narrowed(x, LARGEST, F32)

    def map(self, last=False):
        x = self.recent()
        (m, n), v, (i, j) = x.shape, x.value, np.ogrid[: x.shape[0], : x.shape[1]]
        text, kind = x.wide("i, j"), self.choice(["unary", "unary", "row", "column", "matrix", "matrix"])
        if kind == "unary":
            text, value = self.choice(
                [
                    (text, v),
                    (f"T.max({text}, T.float32(0))", np.maximum(v, 0)),
                    (f"{text} * T.abs({text})", v * abs(v)),
                    (f"T.if_then_else({text} > 1, {text}, -{text} - 1)", np.where(v > 1, v, -v - 1)),
                    (f"{text} + {cast(F32, 'j - i')}", v + (j - i)),
                ]
            )
        else:
            shape, indices = {"row": ([m], "i"), "column": ([n], "j"), "matrix": ([m, n], "i, j")}[kind]
            known = [
                y
                for y in self.results + self.operands
                if same(y.shape, shape) and abs(y.value).max(initial=0) <= LARGEST
            ]
            y = (
                self.choice(known)
                if known and self.chance(0.7)
                else self.input(shape, self.choice([F32, BF16]))
            )
            sign, other = self.choice("+*-"), y.value[:, None] if kind == "row" else y.value
            text, value = (
                f"{text} {sign} {y.wide(indices)}",
                {"+": v + other, "*": v * other, "-": v - other}[sign],
            )

        where = self.choice(["new"] * 5 + ["transposed", "in place", "guarded", "alias"])
        dtype, indices = self.choice([F32, F32, F32, BF16, E4M3]), "i, j"
        unread = [
            y
            for y in self.operands
            if same(y.shape, x.shape) and y.argument is not None and f"{y.name}[" not in text
        ]
        if where == "alias" and self.may_alias and unread:
            twin = self.choice(unread)
            out = self.declare(twin.shape, twin.dtype, twin.value, twin.argument)
            self.operands.remove(twin)  # its values may no longer be small
        elif where in ("in place", "guarded") and not last and self.chance(0.7):
            out = x
        elif where == "transposed":
            out, indices, value = self.output((n, m), dtype, last or None), "j, i", value.T
        else:
            out = self.output((m, n), dtype, last or where == "guarded" or None)
        body, taken = [f"{out.at(indices)} = {cast(out.dtype, text)}"], True
        if where == "guarded":
            guards = [
                ("j <= i", j <= i),
                ("i < 20", i < 20),
                ("i < 0", i < 0),
                (f"{x.wide('i, j')} > 0", v > 0),
            ]
            guard, taken = self.choice(guards)
            body = [f"if {guard}:", f"    {body[0]}"]
        self.nest({"i": m, "j": n}, body)
        out.store(value, taken)
        self.results.append(out)

    def reduce(self):
        """Over rows or columns. The result is then subtracted from each element."""
        x, axis, largest = self.recent(), self.choice([0, 1]), self.chance(0.5)
        extents = dict(zip("ij", x.shape, strict=True))
        summed, kept = "ij"[axis], "ji"[axis]
        total, out = self.output([extents[kept]], F32), self.output(x.shape, F32)
        place, term = total.at(kept), x.wide("i, j")
        value = f"T.max({place}, T.abs({term}))" if largest else f"{place} + {term}"
        self.nest(
            {kept: extents[kept]},
            [f"{place} = {value}"],
            {summed: extents[summed]},
            f"{place} = T.float32(0)",
        )
        self.nest(extents, [f"{out.at('i, j')} = {term} - {place}"])
        total.store(abs(x.value).max(axis, initial=0) if largest else x.value.sum(axis))
        out.store(x.value - np.expand_dims(total.value, axis))
        self.results.append(out)

    def by_blocks(self):
        """Subtracts the amax of each block of a row, as a quantizer divides by it."""
        x = self.recent()
        m, n = x.shape
        if not (str(n).isdigit() and n % 8 == 0):
            return
        size = 128 if n % 128 == 0 else 8
        amax, out = self.output([m, Extent(n // size)], F32), self.output(x.shape, self.choice([F32, E4M3]))
        place, term = amax.at("i, g"), f"T.abs({x.wide(f'i, g * {size} + k')})"
        body = [f"{place} = T.max({place}, {term})"]
        self.nest({"i": m, "g": n // size}, body, {"k": size}, f"{place} = T.float32(0)")
        value = cast(out.dtype, f"{x.wide('i, j')} - {amax.at(f'i, j // {size}')}")
        self.nest({"i": m, "j": n}, [f"{out.at('i, j')} = {value}"])
        amax.store(abs(x.value).reshape(m, -1, size).max(2))
        out.store(x.value - amax.value.repeat(size, 1))
        self.results.append(out)

    def shifted(self):
        """Reads other elements than the one that it stores."""
        x = self.recent()
        (m, n), out = x.shape, self.output(x.shape, F32)
        other = x.wide(f"{m} - 1 - i", f"(j + 1) % {n}")
        self.nest({"i": m, "j": n}, [f"{out.at('i, j')} = {x.wide('i, j')} + {other}"])
        out.store(x.value + np.roll(x.value[::-1], -1, 1))
        self.results.append(out)

    def scatter(self):
        x = self.recent()
        (m, n), out = x.shape, self.input([Extent(4), x.shape[1]], F32)
        to = self.input([m], "int32", 0, 3)
        place = out.at(to.at("i"), "j")
        self.nest({"i": m, "j": n}, [f"{place} = {place} + {x.wide('i, j')}"])
        np.add.at(out.value, to.value.astype(int), x.value)
        self.results.append(out)

    def overwrite(self):
        """An operand, after a matmul has read it."""
        if self.operands:
            x = self.choice(self.operands)
            self.nest(
                dict(zip("ij", x.shape, strict=True)), [f"{x.at('i, j')} = {cast(x.dtype, 'T.float32(1)')}"]
            )
            x.store(1)


def same(these, those):
    return [*map(str, these)] == [*map(str, those)]
