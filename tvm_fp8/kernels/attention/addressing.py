"""Where a tile of attention finds its queries, keys and scales, and which keys each query sees.

Offsets, lengths and page numbers are data, so each is clamped before it becomes an index.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ...ir import Buffer, Expr, Var, cast, ceil_div, substitute
from .spec import UNIT, AttentionSpec

_SMALLEST_SCALE = 1e-30  # so that a hidden score stays infinite


class Buffers(NamedTuple):
    """A ragged batch, and a cache, is one long sequence. Q has a plane for each key head if it is packed."""

    q: Buffer  # (sequences, planes, rows, heads × d)
    k: Buffer  # (sequences, keys, key heads × d)
    v: Buffer  # (units, key heads × (d + ones), the keys of a unit as `held_key` orders them)
    query_starts: Buffer
    key_bounds: Buffer  # offsets; in a cache, lengths
    page_table: Buffer
    scale_q: Buffer  # (batch, tokens, heads)
    scale_k: Buffer  # (batch, key heads)
    scale_v: Buffer
    token_scales: Buffer  # (units, key heads, 2 × keys): K's and V's in turn
    sinks: Buffer
    out: Buffer  # as `q`, for each split of the keys
    lse: Buffer  # (splits, sequences, heads, rows)

    @classmethod
    def of(cls, spec: AttentionSpec) -> "Buffers":
        """Their types."""
        names = ("sequences", "rows", "keys", "units", "ends", "width", "tokens", "splits")
        sequences, rows, keys, units, ends, width, tokens, splits = (Var(x, "int32") for x in names)
        batch, columns = ends - 1 if spec.ragged else sequences, spec.kv_heads * spec.d
        heads = spec.kv_heads if spec.packed else spec.heads
        queries = (sequences, heads, rows, spec.d) if spec.packed else (sequences, 1, rows, heads * spec.d)

        def strided(*shape: Expr) -> Buffer:
            return T.Buffer(shape, "float32", strides=[Var("stride", "int32") for _ in shape])

        return cls(
            T.Buffer(queries, spec.dtypes[0]),
            T.Buffer((1 if spec.page_size else sequences, keys, columns), spec.dtypes[1]),
            T.Buffer((units, columns + spec.kv_heads * spec.ones, spec.unit), spec.dtypes[2]),
            T.Buffer((ends,), "int32"),
            T.Buffer((batch if spec.page_size else ends,), "int32"),
            T.Buffer((batch, width), "int32"),
            strided(batch, tokens, spec.heads),
            strided(batch, spec.kv_heads),
            strided(batch, spec.kv_heads),
            T.Buffer((units, spec.kv_heads, 2 * spec.unit), "float32"),
            T.Buffer((spec.heads,), "float32"),
            T.Buffer((splits, *queries), spec.out_dtype),
            T.Buffer((splits, sequences, heads, rows), "float32"),
        )


def held_key(j: Expr) -> Expr:
    """The key at place j of a row of V.

    Of each 16 scores, a thread holds 2q, 2q + 1, 2q + 8 and 2q + 9, and must give an FP8 MMA the operands 4q
    to 4q + 3. With V's keys in this order, it can give the ones that it has.
    """
    return j // 16 * 16 + j % 4 // 2 * 8 + j % 16 // 4 * 2 + j % 2


def place_of_key(key: Expr) -> Expr:
    """The inverse of `held_key`."""
    return key // 16 * 16 + key % 8 // 2 * 4 + key % 16 // 8 * 2 + key % 2


def span(offsets: Buffer, b: Expr, total: Expr) -> tuple[Expr, Expr]:
    """The first row of a ragged batch's sequence, and its length."""
    start = clamp(offsets[b], total)
    return start, tirx.max(tirx.min(offsets[b + 1], total) - start, 0)


def clamp(x: Expr, most: Expr) -> Expr:
    return tirx.max(tirx.min(x, most), 0)


def traced(score: Callable[[Expr, Expr, Expr, Expr], Expr]) -> str:
    """`score(x, head, position, key)` as text, which can name a kernel in the cache."""
    variables = [Var("x", "float32"), *(Var(name, "int32") for name in ("head", "position", "key"))]
    return str(tvm.ir.save_json([*variables, cast("float32", score(*variables))]))


@dataclass(frozen=True)
class Addressing:
    spec: AttentionSpec
    x: Buffers

    @property
    def batch(self) -> Expr:
        return self.x.query_starts.shape[0] - 1 if self.spec.ragged else self.x.q.shape[0]

    @property
    def splits(self) -> Expr:
        return self.x.out.shape[0]

    @property
    def heads(self) -> int:
        return self.spec.kv_heads if self.spec.packed else self.spec.heads

    @property
    def height(self) -> int:
        return self.spec.tiling.warpgroups * self.spec.tiling.rows

    @property
    def turns(self) -> int:
        """The rows of a token."""
        return self.spec.heads // self.heads

    def rows(self, b: Expr) -> tuple[Expr, Expr]:
        """The first of a sequence's rows of Q, and their number."""
        total = self.x.q.shape[2]
        return span(self.x.query_starts, b, total) if self.spec.ragged else (0, total)

    def keys(self, b: Expr) -> tuple[Expr, Expr]:
        """Likewise for K. In a cache the first is the page table's business."""
        x, spec = self.x, self.spec
        if spec.page_size:
            return 0, clamp(x.key_bounds[b], x.page_table.shape[1] * spec.page_size)
        return span(x.key_bounds, b, x.k.shape[1]) if spec.ragged else (0, x.k.shape[1])

    def position(self, b: Expr, row: Expr) -> Expr:
        """Among the keys."""
        more = self.keys(b)[1] - self.rows(b)[1] // self.turns
        return (
            row // self.turns
            + {"last": more, "first": 0, "absolute": tirx.max(more, -more)}[self.spec.diagonal]
        )

    def tiles(self, b: Expr) -> Expr:
        """Where data decides, the tile scheduler wants the most that there can be as well."""
        own, most = (ceil_div(x, self.height) for x in (self.rows(b)[1], self.x.q.shape[2]))
        return tirx.Min(own, most) if self.spec.ragged else most

    def top(self, b: Expr, tile: Expr) -> Expr:
        """The last rows come first, as a causal mask leaves them the most work."""
        return (self.tiles(b) - 1 - tile) * self.height

    def key_tiles(self, b: Expr, split: Expr, top: Expr) -> tuple[Expr, Expr]:
        """The first that this split of a tile's keys reads, and their number."""
        spec, size, keys = self.spec, self.spec.tiling.keys, self.keys(b)[1]
        end = clamp(self.position(b, top + self.height - 1) + 1, keys) if spec.causal else keys
        first = tirx.max(self.position(b, top) - spec.window + 1, 0) // size if spec.window else 0
        count = tirx.max(ceil_div(end, size) - first, 0)
        each = tirx.truncdiv(count + self.splits - 1, self.splits)
        return first + split * each, clamp(count - split * each, each)

    def tile(self, b: Expr, split: Expr, head: Expr, top: Expr) -> "Tile":
        return Tile(self, b, split, head, top)


class Tile:
    """`i` is a row of it, and `c` a column of a head."""

    def __init__(self, at: Addressing, b: Expr, split: Expr, head: Expr, top: Expr) -> None:
        self.at, self.spec, self.x = at, at.spec, at.x
        self.b, self.split, self.head, self.top = b, split, head, top
        self.sequence = 0 if at.spec.ragged else b
        self.kv_head = head // (at.heads // at.spec.kv_heads)
        self.keys = at.keys(b)[1]

    def has(self, i: Expr) -> Expr:
        return self.top + i < self.at.rows(self.b)[1]

    def row(self, i: Expr) -> Expr:
        return self.at.rows(self.b)[0] + self.top + i

    def place(self, i: Expr, c: Expr) -> tuple[Expr, ...]:
        plane, column = (self.head, c) if self.spec.packed else (0, self.head * self.spec.d + c)
        return self.sequence, plane, self.row(i), column

    def output(self, i: Expr, c: Expr) -> tuple[Expr, ...]:
        return self.split, *self.place(i, c)

    def query(self, i: Expr, c: Expr) -> Expr:
        return _or_zero(self.row(i) < self.x.q.shape[2], self.x.q[self.place(i, c)])

    def key(self, first: Expr, j: Expr, c: Expr) -> Expr:
        paged = self.spec.page_size
        row = (self._slot(first) if paged else self.at.keys(self.b)[0] + first) + j
        place = 0 if paged else self.sequence, row, self.kv_head * self.spec.d + c
        return _or_zero(row < self.x.k.shape[1], self.x.k[place])

    def value(self, first: Expr, j: Expr, c: Expr) -> Expr:
        (unit, within), row = self._unit(first), self.kv_head * (self.spec.d + self.spec.ones) + c
        return _or_zero(unit < self.x.v.shape[0], self.x.v[unit, row, within + j])

    def token_scale(self, first: Expr, j: Expr) -> Expr:
        (unit, within), scales = self._unit(first), self.x.token_scales
        return _or_zero(unit < scales.shape[0], scales[unit, self.kv_head, 2 * within + j])

    def of_token(self, scales: Buffer, j: Expr, which: int) -> Expr:
        """From a step's copy of them: K's scale, or V's."""
        piece = self.spec.piece
        return scales[j // piece, j % piece * 2 + which] if self.spec.token_scales else 1

    def scale(self, i: Expr) -> Expr:
        x, spec, scale = self.x, self.spec, cast("float32", self.spec.softmax_scale)
        if spec.scales[0]:
            token = tirx.min(self.row(i) // self.at.turns, x.scale_q.shape[1] - 1)
            scale *= x.scale_q[self.b, token, self._query_head(i)]
        if spec.scales[1]:
            scale *= x.scale_k[self.b, self.kv_head]
        # The largest product has the largest score only if the scale is not negative.
        positive = tirx.Select(scale >= 0, tirx.max(scale, _SMALLEST_SCALE), math.nan)
        return scale if spec.changes_scores else positive

    def value_scale(self) -> Expr:
        return self.x.scale_v[self.b, self.kv_head] if self.spec.scales[2] else 1.0

    def sink(self, i: Expr) -> Expr:
        """The score of a key whose value is zero. It counts in one split."""
        none = cast("float32", -math.inf)
        return (
            tirx.Select(self.split == 0, self.x.sinks[self._query_head(i)], none) if self.spec.sinks else none
        )

    def score(self, x: Expr, i: Expr, key: Expr) -> Expr:
        if cap := self.spec.softcap:
            x = tirx.sigmoid(x * (2 / cap)) * (2 * cap) - cap  # tanh, by the cheap function
        if self.spec.score is None:
            return x
        *variables, value = tvm.ir.load_json(self.spec.score)
        return substitute(
            value, dict(zip(variables, (x, self._query_head(i), self._position(i), key), strict=True))
        )

    def begin(self, i: Expr) -> Expr:
        """The first key in a row's window."""
        return self._position(i) + 1 - self.spec.window

    def begins_after(self, i: Expr, key: Expr) -> Expr:
        """Whether a row's window leaves this key out."""
        return self.begin(i) > key if self.spec.window else False

    def end(self, i: Expr) -> Expr:
        """The first key after those that a row sees."""
        return tirx.min(self._position(i) + 1, self.keys) if self.spec.causal else self.keys

    def _position(self, i: Expr) -> Expr:
        return self.at.position(self.b, self.top + i)

    def _query_head(self, i: Expr) -> Expr:
        return self.head * self.at.turns + (self.top + i) % self.at.turns

    def _slot(self, key: Expr) -> Expr:
        """In the cache. A page that does not exist lies just beyond it, where all is zero."""
        table, size = self.x.page_table, self.spec.page_size
        page, pages = table[self.b, tirx.min(key // size, table.shape[1] - 1)], self.x.k.shape[1] // size
        return tirx.Select(tirx.all(page >= 0, page < pages), page, pages) * size + key % size

    def _unit(self, key: Expr) -> tuple[Expr, Expr]:
        """The transposed block that holds a key, and the key's place there."""
        size = self.spec.unit
        if self.spec.page_size:
            return self._slot(key) // size, key % size
        return first_unit(self.b, self.at.keys(self.b), self.spec.ragged) + key // size, key % size


def first_unit(b: Expr, keys: tuple[Expr, Expr], ragged: bool) -> Expr:
    """Outside a cache, each sequence's values start a transposed block of their own."""
    return keys[0] // UNIT + b if ragged else b * ceil_div(keys[1], UNIT)


def _or_zero(inside: Expr, load: Any) -> Expr:
    return tirx.if_then_else(inside, load, tirx.const(0, str(load.ty.dtype)))
