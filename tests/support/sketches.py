"""A tile kernel in a few words a statement, as the passes' docstrings show it."""

import re

from tvm import s_tir, tirx

from tvm_fp8.codegen.tiles import marks
from tvm_fp8.codegen.tiles.kernel import Storage, role_of
from tvm_fp8.codegen.tiles.step import step_of
from tvm_fp8.ir import Load, find, op_name, statements, static

_LOOPS = {
    marks.TILE: "tile",
    marks.GRID: "cluster in grid",
    marks.CLUSTER: "rank",
    marks.STAGES: "k",
    marks.WARPGROUP: "warpgroup",
    marks.THREAD: "thread",
    marks.FRAGMENT: "fragment",
    marks.COPY: "copy",
    marks.MMA: "mma",
}


def name(buffer):
    return re.sub(r"(_pad|_shared.dyn|_local|_by_block|_by_group)+", "", buffer.name).replace(
        "sum.rf", "partial"
    )


def number(extent):
    return str(extent if static(extent) is None else static(extent))


def reads(node):
    """Cursors only index the stages."""
    return ", ".join(dict.fromkeys(name(x.source) for x in find(node, Load) if "cursor" not in x.source.name))


def sketch(stmt):
    """Its lines in program order. Loops and branches have a header, and no indentation."""
    for s in statements(stmt):
        if isinstance(s, tirx.For):
            word = next((word for mark, word in _LOOPS.items() if mark in s.annotations), "i")
            yield f"for {word} in {number(s.extent)}:" if word in ("copy", "fragment") else f"for {word}:"
            yield from sketch(s.body)
        elif isinstance(s, s_tir.SBlockRealize):
            yield f"block {s.block.name_hint}:"
            yield from sketch(s.block.body)
        elif isinstance(s, tirx.While):
            yield "while tiles are left:"
            yield from sketch(s.body)
        elif isinstance(s, tirx.IfThenElse):
            yield "if:"
            yield from sketch(s.then_case)
            yield from ["else:", *sketch(s.else_case)] if s.else_case else []
        elif isinstance(s, tirx.AttrStmt):
            yield f"{role_of(s)}:" if s.attr_key == marks.ROLE else f"{s.attr_key}:"
            yield from sketch(s.body)
        elif isinstance(s, tirx.AllocBuffer):
            storage = Storage.parse(str(s.annotations.get(marks.STORAGE, "[null]")))
            swizzle = f", swizzle {storage.layout.swizzle}" if storage.layout else ""
            offset = "" if storage.offset is None else f", at {storage.offset}"
            yield f"{name(s.buffer)}: [{', '.join(map(number, s.buffer.shape))}]{swizzle}{offset}"
        elif isinstance(s, tirx.BufferStore):
            yield f"{name(s.buffer)} = " + (
                f"f({reads(s.value)})" if reads(s.value) else number(s.value) if static(s.value) else "0"
            )
        elif isinstance(s, tirx.Evaluate):
            step = step_of(s)
            arguments = getattr(step, "in_flight", None) if "wait" in op_name(s) else None
            yield f"{op_name(s).rpartition('.')[2]}({reads(s) if arguments is None else arguments})"


def example(docstring):
    """The two columns of its last paragraph: (before, after). `;` parts the statements of one line."""
    rows = docstring.rstrip().rpartition("\n\n")[2].splitlines()
    (arrow,) = [row.index("->") for row in rows if "->" in row]
    columns = [row[:arrow] for row in rows], [row[arrow + 2 :] for row in rows]
    return [[x.strip() for row in rows for x in row.split(";") if x.strip()] for rows in columns]


def follows(wanted, lines):
    """Whether the wanted lines are among the lines, in that order."""
    rest = iter(lines)
    return all(line in rest for line in wanted)
