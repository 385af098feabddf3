"""What the search needs for a launch of attention's kernel: a function to annotate, and data to run on."""

import numpy as np
from tvm import s_tir, tirx
from tvm.target import Target

from ..ir import seq
from ..kernels.attention.kernel import attention_func
from ..records.attention import CALL, Call
from .signature import Argument, Signature

# Steps of another length round the probabilities otherwise, each by up to a sixteenth.
_TOLERANCES = {"out": 0.25, "lse": 0.01}
_HEADS_DRAWN = 3


def stand_in(call: Call) -> tirx.PrimFunc:
    """Empty, since a trace only annotates it. The builder writes the kernel that the annotation names."""
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", seq()))
    return tirx.PrimFunc([], root).with_attr(CALL, call.to_json())


def signature(call: Call, target: Target) -> Signature:
    """All sequences are equally long, and fill their page tables."""
    spec, arguments = call.spec, []
    ends = np.arange(call.batches + 1)
    values = np.random.default_rng(0).integers(-2, 3, (_HEADS_DRAWN, spec.d + spec.ones, spec.unit))
    values[:, spec.d :] = 1
    given = {
        "V": values.ravel(),
        "query_starts": ends * call.rows,
        "key_bounds": np.array([call.columns]) if spec.page_size else ends * call.columns,
        "page_table": np.arange(call.shapes[1][1] // (spec.page_size or call.shapes[1][1] or 1)),
    }
    for param, shape in zip(attention_func(spec).params, call.shapes, strict=True):
        tolerance = _TOLERANCES.get(param.name)
        own = given[param.name].tolist() if param.name in given else None
        arguments.append(Argument([*shape], str(param.dtype), bool(tolerance), own, tolerance))
    heads = spec.kv_heads if spec.packed else spec.heads
    return Signature(
        target.kind.name, arguments, 4.0 * call.batches * heads * call.rows * call.columns * spec.d
    )
