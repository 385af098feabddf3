"""What a tuning record says, as one line of text: which config suits which problem on which machine.

    v1; sm_90a; m=16 n=4096 k=7168 float8_e4m3fn*float8_e4m3fn precise; bfloat16 m4 n4; wgmma; n=16 swap=1 ...

It names no loop and no buffer, so it outlives changes to the schedule functions and to TVM's IR.
"""

import dataclasses
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tvm.target import Target

from ..hardware import targets
from ..ir import static
from ..schedule.buckets import step

if TYPE_CHECKING:  # a call that finds its kernel on disk reads records, and must not import the schedules
    from ..match.matmul import Matmul
    from ..schedule.family import Family

VERSION = 1
_SEPARATOR = "; "
_ROWS = re.compile(r"^m=(\d+) ")


@dataclass(frozen=True)
class Problem:
    """All that decides which config is fastest. Its spelling is part of the format."""

    machine: str
    product: str
    epilogue: str  # it matters little, so a record with another one is better than none

    @classmethod
    def of(cls, matmul: "Matmul", target: Target, exactly: bool = False) -> "Problem":
        """A symbolic M is rounded up to a step, unless it is wanted `exactly`."""
        rows = step(matmul.rows) if static(matmul.m) is None and not exactly else matmul.rows
        operands = {"a": matmul.a, "b": matmul.b}
        traits = {
            f"batch={matmul.batches}": matmul.batches != 1,
            **{f"decode_{name}={x.decode.size}": True for name, x in operands.items() if x.decode},
            "grouped": matmul.grouped,
            "transposed": matmul.transposed,
            "gate": matmul.epilogue.gate is not None,
            "quantizer": matmul.epilogue.amax is not None,
        }
        product = [
            f"m={rows} n={matmul.columns} k={matmul.depth} {matmul.a.dtype}*{matmul.b.dtype}",
            f"block={matmul.scale_block}" if matmul.scale_block else matmul.accumulate,
            *(name for name, present in traits.items() if present),
        ]
        vectors = sorted(
            f"{'s' if v.axis is None else 'mn'[v.axis]}{('k' if v.each_block else '')}{v.itemsize}"
            + ("c" if v.coarse and v.axis is not None else "")
            for v in matmul.vectors
        )
        return cls(
            machine(target),
            " ".join(product),
            " ".join([matmul.out_dtype, *vectors, *(f"mn{size}" for size in matmul.matrices)]),
        )

    @property
    def rows(self) -> int | None:
        found = _ROWS.match(self.product)
        return int(found[1]) if found else None

    @property
    def for_any_rows(self) -> tuple[str, str]:
        return self.machine, with_rows(self.product, 0)


@dataclass(frozen=True)
class Record:
    problem: Problem
    family: str
    fields: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, problem: Problem, family: "Family", config: Any) -> "Record":
        """Every field is spelled out, so that a default may change."""
        fields = tuple((name, int(value)) for name, value in vars(config).items())
        return cls(problem, family.name, fields)

    @classmethod
    def parse(cls, text: str) -> "Record":
        """Raises ValueError with the reason."""
        version, *parts = text.split(_SEPARATOR)
        if version != f"v{VERSION}" and re.fullmatch(r"v\d+", version):
            raise ValueError(f"has format {version}, and this release reads v{VERSION}")
        if version != f"v{VERSION}" or len(parts) != 5 or not re.fullmatch(r"(\w+=-?\d+( |$))+", parts[-1]):
            raise ValueError("is damaged")
        *problem, family, fields = parts
        pairs = (field.split("=") for field in fields.split())
        return cls(Problem(*problem), family, tuple((name, int(value)) for name, value in pairs))

    def __str__(self) -> str:
        return _SEPARATOR.join([f"v{VERSION}", *vars(self.problem).values(), self.family, self.settings])

    @property
    def settings(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.fields)

    def config(self, family: "Family") -> Any:
        """Fields that the record predates take their defaults. Raises ValueError with the reason."""
        if family.name != self.family:
            raise ValueError(f"it is for the {self.family} schedule, and {family.name} serves this matmul")
        kinds = {field.name: field.type for field in dataclasses.fields(family.config)}
        if unknown := [name for name, _ in self.fields if name not in kinds]:
            raise ValueError(f"this release has no setting {unknown[0]!r}")
        return family.config(**{k: bool(v) if kinds[k] in (bool, "bool") else v for k, v in self.fields})


def with_rows(product: str, rows: int) -> str:
    return _ROWS.sub(f"m={rows} ", product)


def machine(target: Target) -> str:
    """The architecture, with what tells its members apart: a CPU's model, or an unusual number of SMs."""
    arch, units = targets.architecture(target), targets.multiprocessors(target)
    if arch is targets.CPU:
        return f"{arch.name}/{target.attrs.get('mcpu', 'generic')}"
    return arch.name if units == arch.multiprocessors else f"{arch.name}/{units}"
