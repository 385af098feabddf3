"""Checks that a function's attributes have an effect, and that a schedule by hand keeps what they ask for."""

import difflib
import math
import warnings

import tvm
from tvm import s_tir, tirx

from ..errors import Error
from ..hardware.targets import Feature
from ..ir import find, static
from ..match.matmul import ACCUMULATE, EXPECTED_BATCH, EXPECTED_ROWS, PROMOTION, UNSIGNED_SCALES
from ..tensor_intrin.instruction import MatrixInstruction
from ..tensor_intrin.table import INSTRUCTIONS
from ..tensor_intrin.warp import MMA_FP8


def check_attributes(func: tirx.PrimFunc) -> None:
    ours = ACCUMULATE, EXPECTED_ROWS, EXPECTED_BATCH, UNSIGNED_SCALES
    for name in map(str, func.attrs.keys()):
        if name not in ours and (meant := difflib.get_close_matches(name, ours, 1, cutoff=0.8)):
            message = f"the function attribute {name} has no effect: did you mean {meant[0]}?"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    if str(func.attrs.get(ACCUMULATE, "")) == "precise":
        _check_promotion(func)


def _check_promotion(func: tirx.PrimFunc) -> None:
    """A tensorized block's reduction axes count the instructions that add to one accumulator."""
    blocks = find(func.body, s_tir.SBlock)
    for name in find(func.body, tvm.ir.StringImm, lambda x: x.value in INSTRUCTIONS):
        if not _sums_coarsely(row := INSTRUCTIONS[name.value]):
            continue
        around = [block for block in blocks if any(map(name.same_as, find(block.body, tvm.ir.StringImm)))]
        axes = [x for block in around for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce]
        steps = [static(axis.dom.extent) for axis in axes]
        if None in steps or math.prod(filter(None, steps)) * row.shape.k > PROMOTION:
            raise Error(
                f'{ACCUMULATE} is "precise", but the schedule leaves more than {PROMOTION} of K in '
                f'the sums of {row.name}: split K by {PROMOTION} and `rfactor` it, or say "fast"'
            )


def _sums_coarsely(row: MatrixInstruction) -> bool:
    return row in MMA_FP8 or (row.needs == Feature.WGMMA and row.truncates)
