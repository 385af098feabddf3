"""Holds a pass to the IR in its docstring: indented lines, a line with `->`, and indented lines again.

Each is part of a line of the printed IR, in that order. `...` stands for any text within a line.
"""

import ast
import inspect
import re

from tvm.ir.instrument import pass_instrument


def docstring(module, name):
    """From the source, since a function that has become one of TVM's passes keeps none."""
    (function,) = [x for x in ast.parse(inspect.getsource(module)).body if getattr(x, "name", "") == name]
    return ast.get_docstring(function, clean=False)


def assert_as_documented(text, before, after):
    example = re.search(r"\n\n((?: +\S.*\n)+?) *->\n((?: +\S.*\n)+)", text + "\n")
    assert example, f"there is no IR in {text!r}"
    for lines, node in zip(example.groups(), (before, after), strict=True):
        assert not (line := _first_missing(lines, node)), f"no `{line}` in\n{node.script()}"
    assert _first_missing(example[2], before), "the example shows no change"


def _first_missing(lines, node):
    printed = iter(node.script().splitlines())
    for line in map(str.strip, lines.splitlines()):
        if not any(map(re.compile(".*".join(map(re.escape, line.split("...")))).search, printed)):
            return line
    return None


@pass_instrument
class Around:
    """An instrument that keeps the module before and after each of TVM's passes, by its name."""

    def __init__(self, seen):
        self.seen = seen

    def run_before_pass(self, mod, info):
        self.seen[info.name] = [mod.clone()]

    def run_after_pass(self, mod, info):
        self.seen[info.name].append(mod.clone())
