"""Fits the weights of the wgmma heuristic (schedule/hopper_cost.py) to measured times. Needs scipy.

    python -m tools.fit_heuristic tools/h100_timings.csv.gz [--write]

A row of the file is one config of one GEMM, as tools/time_configs.py writes it. Clocks drift, so only rows
that share a `run` and a GEMM are compared with each other. `--write` puts the weights in the source.
"""

import argparse
import csv
import gzip
import re
from collections import defaultdict
from dataclasses import astuple, fields, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy.optimize import least_squares

from tools.time_configs import spec_of
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import TileConfig, hopper_cost
from tvm_fp8.schedule.family import stacked
from tvm_fp8.schedule.hopper_cost import WEIGHTS, Weights

MULTIPROCESSORS = 132
BETWEEN = 2.5  # microseconds that the kernel between two launches takes
DECISIVENESS = 60  # a config that is estimated to be 1/60 slower is picked 1/e as often
REGRET = 4  # the weight of what each GEMM's pick loses, beside the errors of the estimates
MOST = {"idle_credit": 0.9, "sharpness": 20, "memory_sharpness": 20}
TRAITS = (
    "a",
    "b",
    "decoded",
    "decode",
    "scale_block",
    "promotes",
    "parts",
    "grouped",
    "has_heavy_epilogue",
    "matrices",
)


class Timings:
    """The rows of a file. Those of one mode are one matmul and one config, whose fields are arrays."""

    def __init__(self, path):
        modes = defaultdict(list)
        with gzip.open(path, "rt", newline="") as file:
            for row in csv.DictReader(file):
                modes[row["mode"]].append(row)
        self.rows = [row for rows in modes.values() for row in rows]
        self.problems = [*map(problem, modes, modes.values())]
        # Chained and apart count alike.
        both = [(float(x["microseconds"]), x["apart"]) for x in self.rows]
        self.times = np.array([(x + float(apart) - BETWEEN) / 2 if apart else x for x, apart in both])
        keys = [" ".join(row[x] for x in ("run", "mode", "groups", "M", "N", "K")) for row in self.rows]
        _, self.gemm = np.unique(keys, return_inverse=True)
        self.members = [np.flatnonzero(self.gemm == at) for at in range(self.gemm.max() + 1)]
        self.best = np.array([self.times[rows].min() for rows in self.members])

    def predicted(self, weights):
        return np.concatenate([hopper_cost.microseconds(*x, MULTIPROCESSORS, weights) for x in self.problems])

    def shares(self, weights):
        """For each GEMM, how much of the best timed speed the pick has."""
        times = self.predicted(weights)
        return self.best / [self.times[rows[times[rows].argmin()]] for rows in self.members]


def problem(mode, rows):
    def column(name):
        return np.array([int(row[name]) for row in rows])

    grouped = mode in ("contiguous", "masked")
    spec = spec_of("block" if grouped else mode, 16, 1024, 1024)
    matmul = recognize(gemm_func(replace(spec, grouping=mode, groups=2) if grouped else spec))
    extents = {"rows": column("M"), "columns": column("N"), "depth": column("K"), "batches": column("groups")}
    configs = [TileConfig(**{x.name: int(row[x.name]) for x in fields(TileConfig)}) for row in rows]
    return SimpleNamespace(**extents, **{x: getattr(matmul, x) for x in TRAITS}), stacked(configs)


def fit(data):
    start = np.log(astuple(WEIGHTS))
    importance = (data.best[data.gemm] / data.times) ** 3  # what matters is the order among the fastest
    losses, order = np.log(data.times / data.best[data.gemm]), np.concatenate(data.members)
    starts = np.cumsum([0, *map(len, data.members[:-1])])

    def residuals(logs):
        predicted = data.predicted(Weights(*np.exp(logs)))
        errors = np.log(predicted / data.times)
        shared = np.bincount(data.gemm, errors * importance) / np.bincount(data.gemm, importance)
        odds = (predicted / np.minimum.reduceat(predicted[order], starts)[data.gemm]) ** -DECISIVENESS
        regret = np.bincount(data.gemm, odds * losses) / np.bincount(data.gemm, odds)
        return np.concatenate(
            [(errors - shared[data.gemm]) * importance, 0.3 * shared, REGRET * regret, 0.01 * (logs - start)]
        )

    most = np.log([MOST.get(x.name, np.inf) for x in fields(Weights)])
    bounds = start - 3, np.minimum(start + 3, most + 1e-3)
    found = least_squares(residuals, start, loss="soft_l1", f_scale=0.1, bounds=bounds, max_nfev=30)
    return Weights(*np.exp(found.x))


def write(weights):
    source = Path(hopper_cost.__file__)
    text = source.read_text()
    for name, value in vars(weights).items():
        text = re.sub(rf"(?m)^(    {name}: float = )\S+", rf"\g<1>{float(f'{value:.3g}'):g}", text)
    source.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    data = Timings(args.file)
    fitted = fit(data)
    for name, weights in (("now", WEIGHTS), ("fitted", fitted)):
        shares = data.shares(weights)
        print(
            f"{name}: the pick has {shares.mean():.1%} of the best timed speed, at worst {shares.min():.0%}"
        )
    if args.write:
        write(fitted)


if __name__ == "__main__":
    main()
