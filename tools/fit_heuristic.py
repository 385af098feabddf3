"""Fits the weights of the wgmma heuristic (schedule/hopper_cost.py) to measured times. Needs scipy.

    python tools/fit_heuristic.py tools/h100_timings.csv.gz

The file is a gzipped CSV. A row is one config of one GEMM, timed by `tvm_fp8.timing`. Clocks drift, so only
rows that share a `run` and a GEMM are compared with each other.
"""

import csv
import gzip
import sys
from collections import defaultdict
from dataclasses import astuple, fields, replace

import numpy as np
from scipy.optimize import least_squares

from tvm_fp8.bench.modes import spec_for
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.schedule import TileConfig
from tvm_fp8.schedule.aliases import ALIASES
from tvm_fp8.schedule.family import stacked
from tvm_fp8.schedule.hopper_cost import WEIGHTS, Weights, microseconds

MULTIPROCESSORS = 132
MOST = {"idle_credit": 0.9, "sharpness": 20, "memory_sharpness": 20}


def read(path):
    """[(a matmul, its configs, their times)]"""
    rows = defaultdict(list)
    with gzip.open(path, "rt", newline="") as file:
        for row in csv.DictReader(file):
            rows[(row["run"], row["mode"], *(int(row[x]) for x in ("groups", "M", "N", "K")))].append(row)
    sweeps = []
    for (_, mode, groups, *shape), timed in rows.items():
        spec = spec_for(mode if groups == 1 else "block", *shape)
        spec = spec if groups == 1 else replace(spec, grouping=mode, groups=groups)
        configs = [
            TileConfig(**{x.name: int(row[ALIASES.get(x.name, x.name)]) for x in fields(TileConfig)})
            for row in timed
        ]
        sweeps.append(
            (recognize(gemm_func(spec)), configs, np.array([float(x["microseconds"]) for x in timed]))
        )
    return sweeps


def predicted(matmul, configs, weights):
    return microseconds(matmul, stacked(configs), MULTIPROCESSORS, weights)


def fit(sweeps):
    start = np.log(astuple(WEIGHTS))

    def residuals(logs):
        weights, parts = Weights(*np.exp(logs)), [0.01 * (logs - start)]
        for matmul, configs, times in sweeps:
            errors = np.log(predicted(matmul, configs, weights) / times)
            importance = (times.min() / times) ** 3  # what matters is the order among the fastest
            shared = np.average(errors, weights=importance)
            parts += [(errors - shared) * importance, [0.5 * shared]]
        return np.concatenate(parts)

    most = np.log([MOST.get(x.name, np.inf) for x in fields(Weights)])
    bounds = start - 3, np.minimum(start + 3, most)
    return Weights(
        *np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.02, bounds=bounds, max_nfev=15).x)
    )


def main():
    sweeps = read(sys.argv[1])
    fitted = fit(sweeps)
    for name, weights in (("now", WEIGHTS), ("fitted", fitted)):
        shares = [times.min() / times[predicted(*problem, weights).argmin()] for *problem, times in sweeps]
        print(
            f"{name}: the pick has {np.mean(shares):.1%} of the best timed speed, at worst {min(shares):.0%}"
        )
    for field in fields(Weights):
        print(f"    {field.name}: float = {getattr(fitted, field.name):.3g}")


if __name__ == "__main__":
    main()
