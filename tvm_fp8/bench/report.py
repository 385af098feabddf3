"""Results as a table, as JSON and as a chart."""

import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .case import Result

_UNLISTED = ("sweep", "random")  # groups that stand alone, outside a mode's overall mean and the chart
_LINE = "{:<19} {:<11} {:>20} {:>9} {:>8} {:>6} {:>9}  {:>8} {:>6}  {}"
HEADER = _LINE.format(
    "", "group", "shape", "µs", "TFLOP/s", "TB/s", "peer µs", "speed-up", "apart", "best peer"
)


def line(result: Result) -> str:
    case, peer, teraflops = result.case, result.best_peer, result.flops / result.seconds / 1e12
    return _LINE.format(
        _title(result),
        case.group,
        "×".join(map(str, case.shape)),
        f"{result.seconds * 1e6:.1f}",
        f"{teraflops:.{0 if teraflops >= 100 else 3}f}" if teraflops else "",
        f"{result.nbytes / result.seconds / 1e12:.3f}",
        f"{result.peers[peer] * 1e6:.1f}" if peer else "",
        *(f"{x:.3f}" if x else "" for x in (result.speedup, result.speedup_apart)),
        peer or "",
    ).rstrip()


def summary(results: Sequence[Result]) -> Iterator[str]:
    for mean in means(results):
        text = "{title:<19} {group:<11} mean speed-up {mean:.3f}, lowest {lowest:.3f}"
        apart = "; apart {mean_apart:.3f}, lowest {lowest_apart:.3f}" if "mean_apart" in mean else ""
        yield (text + apart).format(**mean)
    skips: dict[str, list[str]] = {}
    for result in results:
        for peer, reason in result.skipped.items():
            skips.setdefault(peer, []).append(f"{result.case}: {reason}")
    for peer, reasons in skips.items():
        yield f"skipped {peer} in {len(reasons)} of the cases, first in {reasons[0]}"


def means(results: Sequence[Result]) -> Iterator[dict[str, Any]]:
    """Geometric, for each group of each mode, and over all of a mode's listed groups."""
    for title in dict.fromkeys(map(_title, results)):
        groups: dict[str, list[Result]] = {}
        for result in results:
            if _title(result) == title and result.peers:
                groups.setdefault(result.case.group, []).append(result)
        if len(listed := [group for name, group in groups.items() if name not in _UNLISTED]) > 1:
            groups["all"] = [result for group in listed for result in group]
        for name, group in groups.items():
            mean: dict[str, Any] = {"title": title, "group": name}
            for suffix in ("", "_apart"):
                if all(values := [getattr(result, "speedup" + suffix) for result in group]):
                    mean |= {
                        "mean" + suffix: statistics.geometric_mean(values),
                        "lowest" + suffix: min(values),
                    }
            yield mean


def write_json(path: Path, machine: str, results: Sequence[Result], failures: dict[str, str]) -> None:
    records = [
        {**asdict(result), "speedup": result.speedup, "speedup_apart": result.speedup_apart}
        for result in results
    ]
    document = {"machine": machine, "results": records, "means": [*means(results)], "failures": failures}
    path.write_text(json.dumps(document, indent=1) + "\n")


def write_chart(path: Path, machine: str, results: Sequence[Result]) -> None:
    """A bar for each case: its speed-up, or its time if some case has no peer."""
    from matplotlib.figure import Figure

    results = [result for result in results if result.case.group not in _UNLISTED] or results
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
