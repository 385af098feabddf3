"""`tvm-fp8 bench`."""

import argparse
import importlib.util
import os
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from ..bench import prepare, report
from ..bench.case import Case, measure
from ..errors import Error
from ..hardware import cuda_runtime
from . import arguments, doctor

# All but "basic" need a GPU and torch.
SUITES = (
    "gemm",
    "dtypes",
    "epilogue",
    "weights",
    "attention",
    "grouped",
    "swiglu",
    "quantize",
    "reduce",
    "convert",
    "warp",
    "mlp",
    "graph",
    "model",
    "basic",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: gemm; basic if there is no GPU or no torch)",
    )
    several = {"nargs": "+", "action": "extend", "default": []}
    for flag, settings in {
        "--mode": {**several, "help": "only these modes, such as fast, precise or block"},
        "--group": {**several, "help": "only these groups, such as prefill, decode, sweep or random"},
        "--shape": {**several, "type": arguments.shape, "metavar": "MxNxK", "help": "these shapes instead"},
        "--seed": {"type": int, "default": 0, "help": "of the random shapes (default: 0)"},
        "--layers": {"type": int, "metavar": "N", "help": "of each model, in the model suite"},
        "--no-records": {"action": "store_true", "help": "use the heuristic alone"},
        "--no-peers": {"action": "store_true", "help": "time our kernels alone"},
        "--compile-only": {"action": "store_true", "help": "fill the caches for a later run, and stop"},
        "--json": {"type": Path, "metavar": "FILE", "help": "also write the results here"},
        "--chart": {"type": Path, "metavar": "FILE", "help": "also draw them, as PNG, SVG or PDF"},
    }.items():
        parser.add_argument(flag, **settings)  # type: ignore[arg-type]


def run(args: argparse.Namespace) -> int:
    _check_outputs(args.json, args.chart)
    if "model" in args.suites:
        return _models(args)
    if args.layers is not None:
        raise Error("--layers is for `bench model`: leave it out")
    cases = _cases(args)
    prepare.compile_ahead(cases, not args.no_peers)
    if args.compile_only:
        return 0
    machine, results, failures = doctor.machine(), [], {}
    print(f"{machine}\n{report.HEADER}", flush=True)
    try:
        for case in cases:
            try:
                results.append(measure(case, not args.no_peers))
                print(report.line(results[-1]), flush=True)
            except Error as error:
                failures[str(case)] = str(error)
                print(f"{case} FAILED: {error}", flush=True)
    finally:  # an interrupted run keeps what it has
        if args.json:
            report.write_json(args.json, machine, results, failures)
    print("", *report.summary(results), sep="\n")
    if failures:
        print(f"{len(failures)} cases failed, and are in no mean", file=sys.stderr)
    if args.chart and results:
        report.write_chart(args.chart, machine, results)
    return int(bool(failures))


def _models(args: argparse.Namespace) -> int:
    """Its figures are ratios of whole models, which fit no other suite's table."""
    others = args.group, args.shape, args.no_records, args.no_peers, args.compile_only, args.chart
    if set(args.suites) != {"model"} or any(others):
        raise Error("the model suite runs alone, and takes only --mode, --layers and --json: drop the rest")
    if args.layers is not None and args.layers < 1:
        raise Error(f"--layers is {args.layers}: pass 1 or more")
    if not _has_peers() or importlib.util.find_spec("transformers") is None:
        raise Error(
            "the model suite needs an NVIDIA GPU, torch built for CUDA and transformers: try `bench basic`"
        )
    from ..bench import figures, model

    return figures.report(model.figures(args.layers), args.mode, doctor.machine(), args.json)


def _has_peers() -> bool:
    torch = sys.modules.get("torch")  # TVM has imported it, if it is there
    return bool(cuda_runtime.device(0) and torch and torch.cuda.is_available())


def _cases(args: argparse.Namespace) -> list[Case]:
    has_peers, cases = _has_peers(), []
    for suite in dict.fromkeys(args.suites or ["gemm" if has_peers else "basic"]):
        if suite not in SUITES:
            raise Error(f"there is no suite {suite!r}: choose from {', '.join(SUITES)}")
        if suite != "basic" and not has_peers:
            raise Error(f"the {suite} suite needs an NVIDIA GPU and torch built for CUDA: try `bench basic`")
        module = import_module(f"..bench.{suite}", __package__)
        cases += module.cases(list(dict.fromkeys(args.shape)))
        if hasattr(module, "unlisted_cases") and not args.shape:
            cases += module.unlisted_cases(args.seed)
    for field, wanted in (("mode", args.mode), ("group", args.group)):
        known = dict.fromkeys(getattr(case, field) for case in cases)
        if unknown := [name for name in wanted if name not in known]:
            raise Error(f"there is no {field} {unknown[0]!r} here: choose from {', '.join(known)}")
        cases = [case for case in cases if not wanted or getattr(case, field) in wanted]
    return [replace(case, records=False) for case in cases] if args.no_records else cases


def _check_outputs(json: Path | None, chart: Path | None) -> None:
    """Before the run, which would be lost."""
    for path in filter(None, (json, chart)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise Error(f"cannot write {path}: name a file in a folder that exists and is writable")
    if chart and chart.suffix not in (".png", ".svg", ".pdf"):
        raise Error(f"cannot draw {chart}: its name must end in .png, .svg or .pdf")
    if chart and importlib.util.find_spec("matplotlib") is None:
        raise Error("--chart needs matplotlib: pip install matplotlib")
