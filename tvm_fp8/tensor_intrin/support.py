"""Writes the support page from the table: `python -m tvm_fp8.tensor_intrin.support > docs/support.md`."""

from collections import defaultdict

from ..hardware.targets import ARCHITECTURES, Feature
from ..ir import bits
from .instruction import MatrixInstruction, Operand
from .table import INSTRUCTIONS

RUN, ELSEWHERE, SIMULATED, ASSEMBLED = "run", "run elsewhere", "simulated", "assembled"
_UNKNOWN = "no evidence"
_HAVE_RUN = ("sm_90", "sm_90a")  # an H100
_HEADER = "| Name | Each of `a` and `b` | Shapes | Sums | Best evidence |\n|---|---|---|---|---|\n"
_MOST_SHAPES = 3  # more are given as a range

# The level of a feature's instructions, on the architectures that have not run them.
EVIDENCE = {
    Feature.MMA_SYNC: ELSEWHERE,
    Feature.MMA_FP8: ELSEWHERE,
    Feature.MMA_F8F6F4: SIMULATED,
    Feature.TCGEN05: SIMULATED,
    Feature.WMMA_FP8: SIMULATED,
    Feature.MFMA: SIMULATED,
    Feature.MFMA_FNUZ: SIMULATED,
    Feature.MFMA_FP8: SIMULATED,
    Feature.MFMA_SCALE: SIMULATED,
}

_INTRODUCTION = f"""\
# Supported instructions

This page is generated from `tvm_fp8.tensor_intrin.INSTRUCTIONS`, by
`python -m tvm_fp8.tensor_intrin.support > docs/support.md`. `compile`, `assembly` and `gemm` pick an
instruction by the target and the operands' dtypes; [Tensorizing by hand](intrinsics.md) takes them by name.

| Evidence | Means |
|---|---|
| {RUN} | Results were checked on that architecture: an H100 |
| {ELSEWHERE} | It assembles for that architecture, and the same PTX instruction was checked on an H100 |
| {SIMULATED} | It assembles, and whole lowered kernels were checked on a CPU model of the instruction |
| {ASSEMBLED} | The assembler accepts it, and no more is known |

A level belongs to an instruction. Every FP8 row of `wgmma` without `rs` was run, and every NVIDIA `mma` row
marked "run". Of the other `wgmma` rows and the `tcgen05` rows, a sample of widths and pairings was run or
simulated.

A name is the family, the shape, the formats of A and B, and perhaps a modifier. `satfinite` stops integer
sums at int32's ends; it is never picked unasked. `widen` keeps FP8 in memory and converts it, exactly, in
registers for the 16-bit instruction: this serves cards with no FP8 tensor cores, and 16-bit activations
with FP8 weights. FP8 `mma` is native on sm_89 and sm_120. On sm_90 and sm_100 the assembler turns it into
16-bit instructions, so the H100 shows that its layouts are right, but not how Ada rounds its sums.
`rs` takes wgmma's first operand from registers, where the threads [decode](weights.md) it.
`pair` and `ws` are forms of `tcgen05`, `f8f6f4` is a kind of `mma`, `mx` applies MX scales and `nv`
NVFP4's: see [Blackwell](blackwell.md) and [AMD GPUs](amd.md).
"""


def evidence(row: MatrixInstruction) -> dict[str, list[str]]:
    """The architectures that have the instruction, by level."""
    levels = defaultdict(list)
    for name, arch in ARCHITECTURES.items():
        if arch.has(row.needs):
            levels[RUN if name in _HAVE_RUN else EVIDENCE.get(row.needs, _UNKNOWN)].append(name)
    return {
        level: levels[level] for level in (RUN, ELSEWHERE, SIMULATED, ASSEMBLED, _UNKNOWN) if levels[level]
    }


def page() -> str:
    # A family's rows on the same evidence share a section, and those of one modifier and sum a line.
    # With scales, each k is another kind of instruction, and takes other formats.
    sections: dict[tuple[str, str], dict[tuple[str, str, int], list[MatrixInstruction]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for row in INSTRUCTIONS.values():
        levels = "\n".join(f"- **{level}**: {', '.join(names)}" for level, names in evidence(row).items())
        sections[row.family, levels][_pattern(row), row.d.dtype, row.shape.k if row.scales else 0].append(row)
    parts = [_INTRODUCTION]
    for (family, levels), lines in sections.items():
        needs = next(iter(lines.values()))[0].needs
        first, *others = (name for name, arch in ARCHITECTURES.items() if arch.has(needs))
        title = f"`{family}` on {first}" + (" and later" if others else "")
        parts.append(f"## {title}\n\n{levels}\n\n{_HEADER}{''.join(map(_line, lines.values()))}")
    return "\n".join(parts)


def _pattern(row: MatrixInstruction) -> str:
    formats = [name if _is_narrow(x) else x.short_name for x, name in ((row.a, "<a>"), (row.b, "<b>"))]
    return "_".join(filter(None, (row.family, "<shape>", *formats, row.modifier)))


def _line(rows: list[MatrixInstruction]) -> str:
    shapes = [*dict.fromkeys(map(_shape, rows))]
    if len(shapes) > _MOST_SHAPES:
        shapes = [*shapes[:2], "…", shapes[-1]]
    formats = dict.fromkeys(x.short_name for row in rows for x in (row.a, row.b) if _is_narrow(x))
    cells = (
        f"`{_pattern(rows[0])}`",
        ", ".join(formats),
        ", ".join(shapes),
        rows[0].d.dtype,
        next(iter(evidence(rows[0]))),
    )
    return f"| {' | '.join(cells)} |\n"


def _is_narrow(operand: Operand) -> bool:
    return bits(operand.dtype) <= 8


def _shape(row: MatrixInstruction) -> str:
    return "m{}n{}k{}".format(*row.shape)


if __name__ == "__main__":
    print(page(), end="")
