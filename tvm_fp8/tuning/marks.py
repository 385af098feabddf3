"""How a trace leaves its choice in a function: as annotations, which the compiler turns into a schedule.

A candidate then costs the search a millisecond, and is scheduled in a builder's worker. A trace that held the
primitives themselves could not normalize a matmul, and would not replay once a schedule function changed.
"""

from typing import Any

from tvm import s_tir, tirx

from .._blocks import root_block
from .._ir import rewrite
from .folders import CONFIG, FAILURE, WON
from .records import Record

RESERVED = "fp8.reserved"  # on the blocks and loops that TVM's rules must leave alone


def configs(func: Any) -> dict[str, Any]:
    """By annotation key, a Record's text; or a number that the postprocessor has yet to look up."""
    root = root_block(func) if isinstance(func, tirx.PrimFunc) else None
    return {str(k): v for k, v in root.annotations.items() if k.startswith(CONFIG)} if root else {}


def records(func: Any) -> list[Record]:
    return [Record.parse(str(text)) for text in configs(func).values() if isinstance(text, str)]


def erase(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function as the schedule functions expect it."""
    if not configs(func):
        return func
    func = rewrite(rewrite(func, tirx.For, _plain_loop), s_tir.SBlock, _plain_block)
    return func.without_attr("tirx.is_scheduled")  # Relax says so of every function that had a record


def _plain_loop(loop: Any) -> Any:
    if RESERVED not in loop.annotations:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body)


def _plain_block(block: Any) -> Any:
    ours = (CONFIG, FAILURE, WON, RESERVED, *["schedule_rule"] * (RESERVED in block.annotations))
    kept = {key: value for key, value in block.annotations.items() if not key.startswith(ours)}
    if len(kept) == len(block.annotations):
        return block
    parts = (block.iter_vars, block.reads, block.writes, block.name_hint, block.body, block.init)
    return s_tir.SBlock(*parts, block.alloc_buffers, block.match_buffers, kept)
