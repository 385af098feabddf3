"""How a trace leaves its choice in a function: as annotations, which the compiler turns into a schedule.

A candidate then costs the search a millisecond, and is scheduled in a builder's worker. A trace that held the
primitives themselves could not normalize a matmul, and would not replay once a schedule function changed.
"""

from typing import Any

from tvm import s_tir, tirx

from ..ir import Stmt, find, rewrite, statements, substitute
from ..ir.blocks import make_nest, plain_stages, root_block, with_nests
from .folders import CONFIG, FAILURE, WON
from .record import Record

RESERVED = "fp8.reserved"  # on the blocks that we will schedule; on the root, if that is all of them
NO_RULE = "schedule_rule"  # TVM's rules skip a block that has this annotation


def configs(func: Any) -> dict[str, Any]:
    """By annotation key, a Record's text; or a number that the postprocessor has yet to look up."""
    root = root_block(func) if isinstance(func, tirx.PrimFunc) else None
    return {str(k): v for k, v in root.annotations.items() if k.startswith(CONFIG)} if root else {}


def records(func: Any) -> list[Record]:
    return [Record.parse(str(text)) for text in configs(func).values() if isinstance(text, str)]


def is_wholly_reserved(func: tirx.PrimFunc) -> bool:
    return RESERVED in root_block(func).annotations


def is_entangled(func: tirx.PrimFunc) -> bool:
    """Whether TVM's rules have put a block of theirs and a sum of ours into one loop nest."""
    nests = [find(nest, s_tir.SBlock) for nest in statements(root_block(func).body)]
    return any(
        any(_is_reserved(x) and x.init is not None for x in blocks) and not all(map(_is_reserved, blocks))
        for blocks in nests
    )


def erase(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function as the schedule functions expect it."""
    if not configs(func):
        return func
    root, plain = root_block(func), [stage.nest for stage in plain_stages(func)]
    nests = statements(root.body)
    restored = [nest if any(nest.same_as(x) for x in plain) else _restored(nest) for nest in nests]
    if not all(x.same_as(y) for x, y in zip(nests, restored, strict=True)):
        func = with_nests(func, restored, root.alloc_buffers)
    # Relax says "scheduled" of every function that had a record.
    return rewrite(func, s_tir.SBlock, _unmarked).without_attr("tirx.is_scheduled")


def _is_reserved(block: Any) -> bool:
    return RESERVED in block.annotations


def _restored(nest: Stmt) -> Stmt:
    """Undoes TVM's postprocessors, which split, bind and decompose even the blocks that its rules skip."""
    blocks = find(nest, s_tir.SBlock)
    if not blocks or not all(map(_is_reserved, blocks)):
        return nest
    *first, block = blocks
    spatial, reduce = (
        [x for x in block.iter_vars if x.iter_type == kind]
        for kind in (tirx.IterVar.DataPar, tirx.IterVar.CommReduce)
    )
    axes = [axis.var for axis in (*spatial, *reduce)]
    init = block.init
    if first:
        own = dict(zip(first[0].body.indices, block.body.indices, strict=True))
        init = substitute(first[0].body, {x.var: own[x.var] for x in first[0].iter_vars})

    def on(node: Any) -> Any:
        return lambda *values: substitute(node, dict(zip(axes, values, strict=True)))

    name = block.name_hint.removesuffix("_update") if first else block.name_hint
    extents = ([axis.dom.extent for axis in part] for part in (spatial, reduce))
    return make_nest(name, *extents, on(block.body), None if init is None else on(init.value))  # type: ignore


def _unmarked(block: Any) -> Any:
    ours = (CONFIG, FAILURE, WON, RESERVED, *([NO_RULE] if _is_reserved(block) else []))
    kept = {key: value for key, value in block.annotations.items() if not key.startswith(ours)}
    if len(kept) == len(block.annotations):
        return block
    parts = (block.iter_vars, block.reads, block.writes, block.name_hint, block.body, block.init)
    return s_tir.SBlock(*parts, block.alloc_buffers, block.match_buffers, kept)
