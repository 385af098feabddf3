"""Holds a pass to the IR in its docstring: indented lines, a line with `->`, and indented lines again.

Each is part of a line of the printed IR, in that order. `...` stands for any text within a line.
"""

import re

import tvm
from tvm.ir.instrument import pass_instrument

import tvm_fp8
from tvm_fp8 import tir


def lower(mod, arch):
    """Runs the pipeline's passes, and no code generator."""
    with (target := tvm_fp8.target(arch)):
        passes, finish_host, _ = tvm.tirx.get_tir_pipeline("fp8")
        mod = tvm.tirx.transform.BindTarget(target.with_host("llvm"))(tir.as_module(mod))
        (name,) = [x.name_hint for x in mod.functions]
        finish_host()(tvm.IRModule({name: passes(mod)[name]}))


def assert_as_documented(text, before, after):
    shown_before, shown_after = _example(text)
    _assert_shows(shown_before, before.script())
    _assert_shows(shown_after, after.script())
    assert _first_missing(shown_after, before.script()), "the example shows no change"


def assert_refuses_as_documented(text, refused, error):
    shown, message = _example(text)
    _assert_shows(shown, refused.script())
    _assert_shows(message, f"Error: {error}")


def _example(text):
    example = re.search(r"\n\n((?: +\S.*\n)+?) *->\n((?: +\S.*\n)+)", text + "\n")
    assert example, f"there is no IR in {text!r}"
    return example.groups()


def _assert_shows(lines, printed):
    assert not (line := _first_missing(lines, printed)), f"no `{line}` in\n{printed}"


def _first_missing(lines, text):
    printed = iter(text.splitlines())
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
