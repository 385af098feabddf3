"""Figures of whole models: each is one ratio, with its goal."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Error

_LINE = "{:<15} {:>6} {:>10} {:>10} {:<5} {:>6}  {:<14} {:>6}  {}"


@dataclass(frozen=True)
class Figure:
    mode: str
    layers: int
    unit: str
    measure: Callable[[], tuple[float, float, float]]  # ours, the peer's, and our result's error
    goal: float
    is_speedup: bool = False  # whether the ratio is the peer's over ours
    at_most: bool = False


def report(figures: Sequence[Figure], modes: Sequence[str], machine: str, path: Path | None) -> int:
    """Measures and prints those of these modes, or all. Gives the exit status."""
    known = [figure.mode for figure in figures]
    if unknown := [mode for mode in modes if mode not in known]:
        raise Error(f"there is no mode {unknown[0]!r} here: choose from {', '.join(known)}")
    results: dict[str, Any] = {}
    failures: dict[str, str] = {}
    print(machine)
    print(_LINE.format("", "layers", "ours", "peer", "", "ratio", "goal", "error", "took"), flush=True)
    for figure in (x for x in figures if not modes or x.mode in modes):
        start = time.perf_counter()
        try:
            results[figure.mode] = result = _result(figure)
            print(_line(figure, result, time.perf_counter() - start), flush=True)
        except Exception as error:  # torch and transformers fail in any way, and the rest is still wanted
            failures[figure.mode] = f"{type(error).__name__}: {error}"
            print(f"{figure.mode} FAILED: {failures[figure.mode]}", flush=True)
        if path:  # a run that is cut short keeps what it has
            path.write_text(
                json.dumps({"machine": machine, "results": results, "failures": failures}, indent=1)
            )
    return int(bool(failures))


def _result(figure: Figure) -> dict[str, Any]:
    ours, peer, error = figure.measure()
    ratio = peer / ours if figure.is_speedup else ours / peer
    met = ratio <= figure.goal if figure.at_most else ratio >= figure.goal
    measured = {"ours": ours, "peer": peer, "ratio": ratio, "error": error}
    return {"layers": figure.layers, "unit": figure.unit, **measured, "goal": figure.goal, "met": met}


def _line(figure: Figure, result: dict[str, Any], seconds: float) -> str:
    goal = f"{'≤' if figure.at_most else '≥'} {figure.goal} {'met' if result['met'] else 'MISSED'}"
    ours, peer, ratio, error = (result[key] for key in ("ours", "peer", "ratio", "error"))
    amounts = f"{ours:.1f}", f"{peer:.1f}", figure.unit, f"{ratio:.3f}"
    return _LINE.format(figure.mode, figure.layers, *amounts, goal, f"{error:.3f}", f"{seconds:.0f} s")
