"""How a linear layer's weight is scaled, whatever the framework."""

import functools
import json
from collections.abc import Iterable
from dataclasses import asdict
from numbers import Integral
from typing import Any

from ..errors import Error
from ..hardware.formats import E8M0
from ..kernels.gemm import BLOCK, Scale
from ..kernels.weights import Layout, WeightSpec
from ..runtime.arrays import Shape
from .operands import FNUZ, scale_shapes
from .parts import PackedWeight
from .quantize import MX, ROW

Block = tuple[int, int] | None

DTYPE = "float8_e4m3fn"
SQUARE = (BLOCK, BLOCK)
GROUP = (1, BLOCK)
KINDS: dict[Block, Scale] = {None: "tensor", ROW: "row", SQUARE: "128x128"}


def checked_block(block: Any) -> Block:
    block = tuple(block) if isinstance(block, list) else block
    if block not in list(KINDS):
        shown = repr(block) if isinstance(block, tuple | int | str) else f"of type {type(block).__name__}"
        raise Error(f"`block` is {shown}: a weight's is one of {', '.join(map(str, KINDS))}")
    return block  # type: ignore[no-any-return]


def patterns(skip: str | Iterable[str] | None) -> list[str]:
    """The names of layers to leave in floats."""
    if skip is None:
        return []
    found = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(x, str | Integral) for x in found):
        raise Error('`skip` holds something that is no name: pass patterns such as ("lm_head",)')
    return list(map(str, found))


def block_of(weight: Shape, scale: Shape) -> Block:
    """Where a shape fits several blocks, they mean the same."""
    if len(weight) != 2:
        raise Error(f"the weight has shape {weight}, but must be (N, K)")
    shapes = scale_shapes(weight)
    choices = {
        SQUARE: [shapes["128x128"]],
        ROW: [shapes["row"], (*shapes["row"], 1)],
        None: [(), (1,), (1, 1)],
    }
    for block, fitting in choices.items():
        if scale in fitting:
            return block
    raise Error(
        f"a scale of shape {scale} does not fit a weight of shape {weight}: pass one scale, "
        f"{choices[ROW][1]} for rows, or {shapes['128x128']} for 128x128 blocks"
    )


def stored_block_of(weight: Shape, scale: Shape, scale_dtype: str) -> Block:
    """As `block_of`, with the two blocks that we read from checkpoints but do not make."""
    shapes = scale_shapes(weight) if len(weight) == 2 else {}
    if scale_dtype == E8M0.dtype and scale == shapes.get("1x32"):
        return MX
    if scale == shapes.get("1x128") and min(scale) > 1:
        return GROUP
    return block_of(weight, scale)


def activation_block(weight: Block) -> tuple[int, int]:
    """Scales along K cost the GEMM time, so activations have them only where the weight does."""
    return MX if weight == MX else GROUP if weight in (SQUARE, GROUP) else ROW


def activation_dtype(weight: str) -> str:
    return FNUZ[0] if weight in FNUZ else DTYPE


def form_of(weight: PackedWeight) -> str:
    """All of a packed weight but its arrays, as text, which a framework's graph can hold."""
    assert weight.spec
    return json.dumps([weight.shape, asdict(weight.spec) | {"layout": weight.spec.layout.name}])


@functools.cache
def parsed_form(form: Any) -> tuple[Shape, WeightSpec]:
    shape, fields = json.loads(form)
    return tuple(shape), WeightSpec(**fields | {"layout": Layout[fields["layout"]]})
