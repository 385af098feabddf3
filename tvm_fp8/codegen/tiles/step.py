"""A step of a tile kernel as a dataclass, which is a call of one of our ops while it lies in the IR."""

import re
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, ClassVar, TypeVar

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ...ir import Buffer, Call, Expr, Load, Stmt, find, op_name, rewrite, seq
from ...tensor_intrin.ops import Op, define

# A place is a load that names an element, and is passed by its address. These say what a step does there.
Read = Annotated[Any, "read"]
Written = Annotated[Any, "written"]
Barrier = Annotated[Any, "barrier"]

S = TypeVar("S", bound="Step")
_PLACES = (Read, Written, Barrier)
_ABSENT = "absent"
_BY_NAME: dict[str, type["Step"]] = {}


class Step:
    """Each subclass is a dataclass, and defines the op of its name. A field may be None."""

    op: ClassVar[Op]

    def __init_subclass__(cls, op: Op | None = None) -> None:
        cls.op = op or define(re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower())
        _BY_NAME[cls.op.full_name] = cls

    def stmt(self) -> Stmt:
        arguments = [_encoded(getattr(self, x.name), x.type) for x in fields(self)]  # type: ignore[arg-type]
        while arguments and arguments[-1] is _ABSENT:
            arguments.pop()
        return tirx.Evaluate(self.op(*arguments))

    def places(self, kind: Any) -> list[Any]:
        found = (getattr(self, x.name) for x in fields(self) if x.type == kind)  # type: ignore[arg-type]
        return [place for place in found if place is not None]

    @classmethod
    def matches(cls, node: Any) -> bool:
        return cls.op.matches(node)

    @classmethod
    def of(cls: type[S], node: Any) -> S:
        """From its call, or from the statement of that."""
        arguments = (node.value if isinstance(node, tirx.Evaluate) else node).args
        pairs = zip(fields(cls), arguments, strict=False)  # type: ignore[arg-type]
        return cls(*(_decoded(value, x.type) for x, value in pairs))

    @classmethod
    def within(cls: type[S], root: Any) -> list[S]:
        return [*map(cls.of, find(root, Call, cls.matches))]

    @classmethod
    def rewrite(cls: type[S], root: Stmt, rule: Callable[[S], Any]) -> Stmt:
        return rewrite(root, tirx.Evaluate, lambda s: seq(rule(cls.of(s))) if cls.matches(s) else s)


def step_of(node: Any) -> Step | None:
    kind = _BY_NAME.get(op_name(node))
    return kind.of(node) if kind else None


def touched(root: Any) -> set[Buffer]:
    """The buffers that it reads or writes."""
    return {x.source for x in find(root, Load)} | {x.buffer for x in find(root, tirx.BufferStore)}


def written(root: Any) -> list[Buffer]:
    """By steps first, then by stores."""
    steps = filter(None, map(step_of, find(root, Call)))
    places = [place.source for step in steps for place in step.places(Written)]
    return [*dict.fromkeys(places + [store.buffer for store in find(root, tirx.BufferStore)])]


def _encoded(value: Any, kind: Any) -> Expr:
    if value is None:
        return _ABSENT
    return T.address_of(value) if kind in _PLACES else value


def _decoded(value: Any, kind: Any) -> Any:
    if isinstance(value, tvm.ir.StringImm):
        return None if value.value == _ABSENT else str(value.value)
    if kind in _PLACES:
        return value.args[0]
    return kind(int(value)) if kind in (int, bool) else value
