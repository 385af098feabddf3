"""`KVCache`: pages of FP8 keys and values."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import tvm

from ..errors import Error
from ..hardware import cuda_runtime
from ..hardware.formats import E4M3
from ..kernels.attention.append import AppendSpec, append_func
from ..kernels.attention.spec import UNIT
from ..kernels.attention.values import fill_func
from ..runtime.arrays import CPU, Array
from ..runtime.cache import Kernel
from .attention import Keys, Options, attend, batch_of, padded_size
from .operands import FLOATS
from .plan import Plan
from .program import Operation

_RUN = 16  # keys: a page holds whole runs of `held_key`
_MOST_SLOTS = 2**30


class Form(NamedTuple):
    pages: int
    page_size: int
    kv_heads: int
    d: int

    @classmethod
    def checked(cls, *sizes: Any) -> "Form":
        if not all(isinstance(x, Integral) and int(x) > 0 for x in sizes) or sizes[1] % _RUN:
            raise Error(
                f"a cache's sizes are {sizes}: pass positive integers, and a multiple of {_RUN} for a page"
            )
        form = cls(*map(int, sizes))
        if (slots := form.pages * form.page_size) > _MOST_SLOTS:
            raise Error(f"a cache has {slots} slots, and can have {_MOST_SLOTS}: make several")
        return form

    @property
    def arrays(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and dtype of the keys, of the values and of their scales."""
        slots, unit, size = self.pages * self.page_size, math.gcd(self.page_size, UNIT), padded_size(self.d)
        return [
            ((slots, self.kv_heads, size), E4M3.dtype),
            ((slots // unit, self.kv_heads, size, unit), E4M3.dtype),
            ((slots // unit, self.kv_heads, unit, 2), "float32"),
        ]


class KVCache:
    """`pages` of `page_size` tokens, in e4m3 with a scale for each head of each token.

    The caller hands the pages out: `page_table`, int32 (batch, width), lists each sequence's in order, and
    `lengths`, int32 (batch,), counts its tokens. Both are read on the device. docs/attention.md has the rest.
    """

    def __init__(self, pages: int, page_size: int, kv_heads: int, d: int, device: Any = "cpu") -> None:
        self._form, place = Form.checked(pages, page_size, kv_heads, d), _device(device)
        try:
            self._arrays = [tvm.runtime.empty(*x, place) for x in self._form.arrays]
        except (MemoryError, RuntimeError) as error:
            raise Error(
                f"{place} has no memory for {pages} pages: free some, or take fewer ({error})"
            ) from error
        for array in self._arrays:
            _clear((array,))
        place.sync()  # it may first be used on any stream

    def append(self, k: Any, v: Any, page_table: Any, lengths: Any, *, offsets: Any = None) -> None:
        """Quantizes `k` and `v`, (batch, tokens, kv_heads, d). `lengths` are those before the append."""
        _append((k, v, page_table, lengths, offsets, *self._arrays), (self._form,))

    def attention(
        self,
        q: Any,
        page_table: Any,
        lengths: Any,
        scale_q: Any = None,
        *,
        causal: bool = True,
        window: int | None = None,
        softmax_scale: float | None = None,
        softcap: float | None = None,
        sinks: Any = None,
        score: Callable[..., Any] | None = None,
        offsets: Any = None,
        return_lse: bool = False,
        out_dtype: Any = None,
        out: Any = None,
    ) -> Any:
        """As `attention`, on the keys in the pages. `lengths` include the tokens of `q`."""
        options = Options.checked(causal, window, softmax_scale, softcap, score, return_lse, out_dtype)
        arrays = (q, page_table, lengths, scale_q, sinks, offsets, out, *self._arrays)
        return _attend(arrays, (self._form, options))


@Operation
def _clear(plan: Plan, array: Array) -> tuple[()]:
    words = array.view((array.size * array.itemsize // 4,), dtype="uint32")
    plan.launch(Kernel(fill_func, ("uint32", 0, plan.device != CPU)), words)
    return ()


@Operation
def _append(
    plan: Plan,
    k: Array,
    v: Array | None,
    page_table: Array | None,
    lengths: Array | None,
    offsets: Array | None,
    cache: Array,
    values: Array,
    scales: Array,
    form: Form,
) -> tuple[()]:
    batch = batch_of(k, offsets)
    k.require_dtype(*FLOATS)
    k.require_shape((*k.shape[:-2], form.kv_heads, form.d))
    if v is None or (v.dtype, v.shape) != (k.dtype, k.shape):
        raise Error(f"`k` is {k.dtype} {k.shape}, and `v` must be the same")
    tables = _tables(plan, page_table, lengths, batch, form, k if offsets is None else offsets)
    if k.size and batch:
        spec = AppendSpec(form.kv_heads, form.d, padded_size(form.d), form.page_size, k.dtype, bool(offsets))
        new = [plan.packed(x).view((1, *x.shape)[-4:]) for x in (k, v)]
        starts = [plan.packed(offsets)] if offsets else []
        plan.launch(
            Kernel(append_func, (spec, plan.device != CPU)), *new, *starts, *tables, cache, values, scales
        )
    return ()


@Operation
def _attend(
    plan: Plan,
    q: Array,
    page_table: Array | None,
    lengths: Array | None,
    scale_q: Array | None,
    sinks: Array | None,
    offsets: Array | None,
    out: Array | None,
    cache: Array,
    values: Array,
    scales: Array,
    form: Form,
    options: Options,
) -> Array | tuple[Array, ...]:
    table, counts = _tables(plan, page_table, lengths, batch_of(q, offsets), form, None)
    (slots, heads, size), (units, *_, unit) = cache.shape, values.shape
    k, v = cache.view((1, slots, heads * size)), values.view((units, heads * size, unit))
    keys = Keys(heads, form.d, table.shape[1] * form.page_size, k, v, counts, table, page_size=form.page_size)
    keys = keys._replace(token_scales=scales.view((units, heads, 2 * unit)))
    return attend(plan, q, scale_q, offsets, keys, sinks, out, options)


def _tables(
    plan: Plan, page_table: Array | None, lengths: Array | None, batch: int, form: Form, new: Array | None
) -> tuple[Array, Array]:
    """`new` holds the tokens to append, or their offsets."""
    if page_table is None or lengths is None:
        raise Error("pass a `page_table` and `lengths`, both int32")
    page_table.require_dtype("int32")
    lengths.require_dtype("int32")
    lengths.require_shape((batch,))
    if page_table.shape[:-1] != (batch,) or not 0 < page_table.shape[1] * form.page_size <= _MOST_SLOTS:
        raise Error(
            f"`page_table` has shape {page_table.shape}, but must be ({batch}, the pages of a sequence)"
        )
    if plan.device == CPU:
        tokens = new.shape[1] if new and new.ndim > 1 else 0

        def check(table: np.ndarray, counts: np.ndarray, *starts: np.ndarray) -> None:
            _check_pages(form, table, counts, np.diff(starts[0]) if starts else tokens, new is not None)

        plan.launch(check, page_table, lengths, *([new] if new and new.ndim == 1 else []))
    return plan.packed(page_table), plan.packed(lengths)


def _check_pages(form: Form, table: np.ndarray, lengths: np.ndarray, added: Any, appends: bool) -> None:
    """The CPU can read them at no cost. A GPU skips what is out of range."""
    ends, starts = lengths.astype("int64") + added, np.arange(table.shape[1]) * form.page_size
    if (lengths < 0).any() or (ends > table.shape[1] * form.page_size).any():
        raise Error(
            f"the sequences run from {lengths} to {ends}, beyond a table of {table.shape[1]} pages: widen it"
        )
    if appends:  # the pages before may have been freed, as they are behind a window
        used = table[
            (starts < ends[:, None])
            & (starts + form.page_size > lengths[:, None])
            & (ends > lengths)[:, None]
        ]
        if ((used < 0) | (used >= form.pages)).any():
            raise Error(
                f"`page_table` names the pages {used} for these tokens, but the cache has {form.pages}"
            )


def _device(device: Any) -> Any:
    """From a name such as "cuda:0", or from torch's or TVM's own."""
    kind, _, number = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdigit():
        raise Error(f'`device` is {device!r}: pass "cpu", "cuda" or "cuda:1"')
    cuda_runtime.load()
    if not (found := tvm.device(kind, int(number or 0))).exist:
        raise Error(f"there is no device {device}: see `tvm-fp8 doctor`")
    return found
