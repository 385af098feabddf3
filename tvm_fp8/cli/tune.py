"""`tvm-fp8 tune`: tunes `gemm`'s kernels for some shapes, or for a model's layers."""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import tvm

from ..api.tune import tune
from ..bench import modes
from ..errors import Error
from ..hardware import targets
from ..kernels.gemm import GemmSpec, gemm_func
from ..schedule.buckets import bucket, step
from . import arguments
from .model_shapes import Model

BENCHMARK = "benchmark"
_MODEL_ROWS = (16, 128, 4096)  # decoding, a batch of it, and a prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "subjects",
        nargs="+",
        metavar="WHAT",
        help=f"a shape as MxNxK, a model's config.json or its folder, or `{BENCHMARK}` for that one's shapes",
    )
    several = {"nargs": "+", "action": "extend", "default": []}
    rows = " ".join(map(str, _MODEL_ROWS))
    for flag, settings in {
        "--mode": {
            **several,
            "choices": modes.MODES,
            "help": "(default: precise, or as the model is scaled)",
        },
        "--rows": {**several, "type": _positive, "metavar": "M", "help": f"for a model (default: {rows})"},
        "--trials": {"type": _positive, "default": 64, "help": "for each kernel (default: %(default)s)"},
        "--work-dir": {
            "type": Path,
            "metavar": "FOLDER",
            "help": "(default: where `gemm` looks for records)",
        },
        "--target": {"help": "such as sm_90a or llvm (default: the local GPU, else the CPU)"},
        "--farm": {"metavar": "HOST:PORT/KEY", "help": "time on the servers of this RPC tracker"},
        "--timeout": {
            "type": float,
            "default": 10,
            "metavar": "SECONDS",
            "help": "for a candidate (default: 10)",
        },
        "--list": {"action": "store_true", "help": "print the kernels that would be tuned, and stop"},
    }.items():
        parser.add_argument(flag, **settings)  # type: ignore[arg-type]


def run(args: argparse.Namespace) -> None:
    if args.farm and not args.target:
        raise Error("--farm needs --target, the architecture of its servers")
    target = targets.target(args.target)
    kernels: dict[GemmSpec, str] = {}
    for subject in args.subjects:
        for label, spec in _kernels(subject, args, target.kind.name != "llvm"):
            kernels.setdefault(spec, label)
    if args.rows and not any(map(_is_model, args.subjects)):
        raise Error("--rows is for a model's config.json: a shape has its own M")
    if args.list:
        print(*kernels.values(), sep="\n")
        return
    functions = {
        f"gemm{at}": gemm_func(spec).without_attr("global_symbol") for at, spec in enumerate(kernels)
    }
    try:
        tune(
            tvm.IRModule(functions),
            target,
            work_dir=args.work_dir,
            trials=args.trials,
            farm=args.farm,
            timeout=args.timeout,
        )
    except KeyboardInterrupt:
        print("\nStopped. Finished trials are kept, and the same command resumes.", file=sys.stderr)
        raise


def _kernels(subject: str, args: argparse.Namespace, on_gpu: bool) -> Iterator[tuple[str, GemmSpec]]:
    """Each with a line that describes it."""
    if not _is_model(subject):
        for mode in args.mode or ["precise"]:
            for shape in _shapes(subject):
                yield _kernel(mode, "", *shape)
        return
    model = Model(Path(subject))
    groups, expert_layers = model.experts()
    for mode in args.mode or ["block" if model.has_block_scales else "precise"]:
        for m in args.rows or _MODEL_ROWS:
            for name, (n, k) in model.layers().items():
                yield _kernel(mode, name, m, n, k)
            for name, (n, k) in expert_layers.items():
                share = -(-m * model.size("num_experts_per_tok") // groups)
                label, spec = _kernel(mode, f"{groups} {name}", bucket(share), n, k)
                # The CPU multiplies a group at a time.
                yield label, replace(spec, grouping="contiguous", groups=groups) if on_gpu else spec


def _kernel(mode: str, name: str, m: int, n: int, k: int) -> tuple[str, GemmSpec]:
    return f"{mode:<8}{f'{step(m)}x{n}x{k}':>20}  {name}".rstrip(), modes.spec_for(mode, m, n, k)


def _is_model(subject: str) -> bool:
    return subject != BENCHMARK and not re.fullmatch(r"[\dxX×,]+", subject)


def _shapes(subject: str) -> list[tuple[int, ...]]:
    if subject == BENCHMARK:
        from ..bench.shapes import GROUPS

        return [shape for group in GROUPS.values() for shape in group]
    try:
        return [arguments.shape(subject)]
    except argparse.ArgumentTypeError as error:
        raise Error(str(error)) from None


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
