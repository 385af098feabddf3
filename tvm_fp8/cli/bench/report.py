"""Results as a table, as JSON and as a chart."""

import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .contest import Result

_LINE = "{:<19} {:<11} {:>20} {:>9} {:>8} {:>6} {:>9}  {:>8}  {}"
HEADER = _LINE.format("", "group", "shape", "µs", "TFLOP/s", "TB/s", "peer µs", "speed-up", "best peer")


def line(result: Result) -> str:
    case, peer, teraflops = result.case, result.best_peer, result.flops / result.seconds / 1e12
    return _LINE.format(
        _title(result),
        case.group,
        "×".join(map(str, case.shape)),
        f"{result.seconds * 1e6:.1f}",
        f"{teraflops:.{0 if teraflops >= 100 else 3}f}" if teraflops else "",
        f"{result.nbytes / result.seconds / 1e12:.3f}",
        *((f"{result.peers[peer] * 1e6:.1f}", f"{result.speedup:.3f}", peer) if peer else ("", "", "")),
    ).rstrip()


def summary(results: Sequence[Result]) -> Iterator[str]:
    for mean in means(results):
        yield "{title:<19} {group:<11} mean speed-up {mean:.3f}, lowest {lowest:.3f}".format(**mean)
    skips: dict[str, list[str]] = {}
    for result in results:
        for peer, reason in result.skipped.items():
            skips.setdefault(peer, []).append(f"{result.case}: {reason}")
    for peer, reasons in skips.items():
        yield f"skipped {peer} in {len(reasons)} of the cases, first in {reasons[0]}"


def means(results: Sequence[Result]) -> Iterator[dict[str, Any]]:
    """Geometric, for each group of each mode, and over all of a mode's groups."""
    for title, mode in itertools.groupby(results, _title):
        groups: dict[str, list[float]] = {}
        for result in mode:
            if result.speedup is not None:
                groups.setdefault(result.case.group, []).append(result.speedup)
        if len(groups) > 1:
            groups["all"] = [speedup for group in groups.values() for speedup in group]
        for group, values in groups.items():
            yield {
                "title": title,
                "group": group,
                "mean": statistics.geometric_mean(values),
                "lowest": min(values),
            }


def write_json(path: Path, machine: str, results: Sequence[Result], failures: dict[str, str]) -> None:
    records = [{**asdict(result), "speedup": result.speedup} for result in results]
    document = {"machine": machine, "results": records, "means": [*means(results)], "failures": failures}
    path.write_text(json.dumps(document, indent=1) + "\n")


def write_chart(path: Path, machine: str, results: Sequence[Result]) -> None:
    """A bar for each case: its speed-up, or its time if some case has no peer."""
    from matplotlib.figure import Figure

    relative = all(result.speedup for result in results)
    shapes = list(dict.fromkeys(result.case.shape for result in results))
    figure = Figure(figsize=(max(7, 0.6 * len(shapes)), 5), layout="constrained")
    axes = figure.subplots()
    rivals = {shape: [_title(r) for r in results if r.case.shape == shape] for shape in shapes}
    width = 0.8 / max(map(len, rivals.values()))
    for title, group in itertools.groupby(results, _title):
        mine = [(r, rivals[r.case.shape]) for r in group]
        places = [
            shapes.index(r.case.shape) + (at.index(title) - (len(at) - 1) / 2) * width for r, at in mine
        ]
        heights = [(r.speedup or 0) - 1 if relative else r.seconds * 1e6 for r, _ in mine]
        axes.bar(places, heights, width, bottom=int(relative), label=title)
    if relative:
        axes.axhline(1, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
    axes.set_xticks(range(len(shapes)), ["×".join(map(str, s)) for s in shapes], rotation=45, ha="right")
    axes.set(ylabel="speed-up over the best peer" if relative else "µs", title=machine)
    axes.legend()
    figure.savefig(path, dpi=120)


def _title(result: Result) -> str:
    return f"{result.case.suite} {result.case.mode}"
