"""`attention` and `KVCache`, beside FlashAttention-3 and cuDNN in FP8.

A shape is (tokens, keys, d), and for `decode` (batch, keys, d).
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tvm import tirx

from ..ir import Expr, ceil_div
from ..ops.attention import attention
from ..ops.kv_cache import KVCache
from .case import Candidate, Case, Setup
from .shapes import Shapes
from .tensors import DEVICE, normal

HEADS, KV_HEADS = 32, 8
_CHECKED = 256  # the last tokens, of the last head
_TOLERANCE = 0.15  # for the cache, which quantizes its keys and values anew, and cuDNN, whose result is FP8
_PREFILL = [(tokens, tokens, d) for d in (64, 128, 256) for tokens in (4096, 16384)]
_DECODE = [(batch, 8192, 128) for batch in (1, 16, 64)]
_PAGES = {"page-128": 128, "page-16": 16}
_GROUPS = {
    "prefill": dict.fromkeys(("full", "causal"), _PREFILL),
    "alibi": {"causal": [(4096, 4096, 128)]},
    "decode": dict.fromkeys(_PAGES, _DECODE),
}


def cases(chosen: Shapes) -> list[Case]:
    return [
        Case("attention", mode, group, shape)
        for mode, groups in _GROUPS.items()
        for group, shapes in groups.items()
        for shape in chosen or shapes
    ]


class _Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    paged: Callable[[Any], Any] | None  # from `q` to the result, on a cache that holds `k` and `v`


def setup(case: Case) -> Setup:
    (rows, keys, d), causal, page_size = case.shape, case.group == "causal", _PAGES.get(case.group)
    batch, tokens = (rows, 1) if page_size else (1, rows)

    def operands() -> _Operands:
        shapes = (tokens, HEADS), (keys, KV_HEADS), (keys, KV_HEADS)
        q, k, v = (normal((batch, *shape, d)).to(torch.float8_e4m3fn) for shape in shapes)
        return _Operands(q, k, v, _paged(k, v, page_size) if page_size else None)

    def ours(x: _Operands, score: Any = _alibi if case.mode == "alibi" else None) -> Any:
        return x.paged(x.q) if x.paged else attention(x.q, x.k, x.v, causal=causal, score=score)

    one = torch.ones((batch, KV_HEADS), device=DEVICE)
    peers = {"FlashAttention-3": Candidate(lambda x: _flash(x, one, causal), _last)}
    if case.mode == "prefill":
        graph = functools.cache(lambda: _Cudnn(tokens, keys, d, causal))
        peers["cuDNN"] = Candidate(lambda x: graph()(x), lambda x, y: _last(x, y) / _Cudnn.OUTPUT_SCALE)
    if case.mode == "alibi":
        peers = {"without ALiBi": Candidate(lambda x: ours(x, None), read=None, compiles=True)}
    return Setup(
        operands=operands,
        expected=lambda x: _expected(x, causal, 2.0**-8 if case.mode == "alibi" else 0),
        ours=Candidate(ours, _last),
        peers=peers,
        flops=4 * batch * HEADS * tokens * keys * d / (1 + causal),
        nbytes=batch * d * (3 * tokens * HEADS + 2 * keys * KV_HEADS),
        tolerance=_TOLERANCE,
    )


def _alibi(score: Expr, head: Expr, position: Expr, key: Expr) -> Expr:
    return score + tirx.exp2((head + 1).astype("float32") * (-8 / HEADS)) * (key - position).astype("float32")


def _last(_: _Operands, result: Any) -> Any:
    return result[:, -_CHECKED:, -1].float()


def _expected(x: _Operands, causal: bool, slope: float) -> Any:
    q, k, v = _last(x, x.q), x.k[:, :, -1].float(), x.v[:, :, -1].float()
    ends = [torch.arange(-len(y[0]), 0, device=DEVICE) for y in (q, k)]
    distance = ends[1] - ends[0][:, None]
    scores = q @ k.mT / q.shape[-1] ** 0.5 + slope * distance
    return scores.masked_fill((distance > 0) & causal, -torch.inf).softmax(-1).nan_to_num() @ v


def _paged(k: Any, v: Any, page_size: int) -> Callable[[Any], Any]:
    """The pages are in a random order."""
    (batch, keys, _, d), options = k.shape, {"dtype": torch.int32, "device": DEVICE}
    pages = batch * ceil_div(keys, page_size)
    cache = KVCache(pages, page_size, KV_HEADS, d, k.device)
    table, lengths = torch.randperm(pages, **options).view(batch, -1), torch.full((batch,), keys, **options)
    cache.append(k.bfloat16(), v.bfloat16(), table, torch.zeros_like(lengths))
    return lambda q: cache.attention(q, table, lengths)


def _flash(x: _Operands, one: Any, causal: bool) -> Any:
    """This build has no pages, so it reads contiguous keys."""
    importlib.import_module("fa3_fwd._C")
    scales = {"q_descale": one, "k_descale": one, "v_descale": one, "softmax_scale": x.q.shape[-1] ** -0.5}
    splits = 0 if x.paged else 1  # 0: as many as it likes
    return torch.ops.fa3_fwd.fwd(x.q, x.k, x.v, **scales, is_causal=causal, num_splits=splits)[0]


class _Cudnn:
    """On Hopper its result must be FP8, so it writes half as many bytes as we do."""

    OUTPUT_SCALE = 32

    def __init__(self, tokens: int, keys: int, d: int, causal: bool) -> None:
        self.cudnn = cudnn = importlib.import_module("cudnn")
        fp8, f32 = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT
        self.handle = cudnn.create_handle()
        self.graph = graph = cudnn.pygraph(
            io_data_type=fp8, intermediate_data_type=f32, compute_data_type=f32, handle=self.handle
        )

        def layout(rows: int, heads: int) -> tuple[list[int], list[int]]:
            return [1, heads, rows, d], [rows * heads * d, d, heads * d, 1]

        number = [1] * 4, [1] * 4
        forms = layout(tokens, HEADS), layout(keys, KV_HEADS), layout(keys, KV_HEADS)
        self.inputs = [graph.tensor(*form, fp8) for form in forms]
        values = (
            1,
            1,
            1,
            1 / 256,
            256,
            self.OUTPUT_SCALE,
        )  # undo those of Q, K, V and P; apply those of P and O
        scales = [graph.tensor(*number, f32) for _ in values]
        self.out, _, *maxima = graph.sdpa_fp8(
            *self.inputs, *scales, generate_stats=False, attn_scale=d**-0.5, use_causal_mask=causal
        )
        for result, (shape, strides), dtype in (self.out, forms[0], fp8), *((x, number, f32) for x in maxima):
            result.set_output(True).set_dim(shape).set_stride(strides).set_data_type(dtype)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        numbers = zip((*scales, *maxima), (*values, 0, 0), strict=True)
        self.numbers = {x: torch.full((1,), float(value), device=DEVICE) for x, value in numbers}
        self.workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=DEVICE)

    def __call__(self, x: _Operands) -> Any:
        out = torch.empty_like(x.q)
        self.cudnn.set_stream(self.handle, torch.cuda.current_stream().cuda_stream)
        arrays = dict(zip((*self.inputs, self.out), (x.q, x.k, x.v, out), strict=True))
        self.graph.execute(arrays | self.numbers, self.workspace, self.handle)
        return out
