"""How long a search takes, and how close it comes to the best config of a much wider sweep.

    python benchmarks/search_quality.py [--shape MxNxK ...] [--mode precise]

It exits with 1 unless every search takes at most 90 s and lands within 2%. It leaves no records behind.
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tvm_fp8
from tvm_fp8.bench import modes
from tvm_fp8.cli import arguments
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.records import folders
from tvm_fp8.tuning import session

# No record ships for these, and the heuristic was not fitted to them. Each takes the next mode.
SHAPES = [(2048, 9216, 3072), (128, 9216, 3072), (512, 4608, 3584)]
MOST_SECONDS, MOST_GAP = 90, 0.02
FINALISTS = 8


def sweep(space, count):
    """The most promising tilings and random variations of the best of them, whatever the search did."""
    random, chosen = np.random.default_rng(0), dict.fromkeys(space.seeds[: count // 3])
    parents = space.seeds[:32]
    while len(chosen) < min(count, len(space)):
        child = space.neighbour(int(random.choice(parents)), random)
        chosen[child] = None
        parents = [*parents, child]
    return [space.record(index) for index in chosen]


def check(shape, mode, args, folder):
    func, target = gemm_func(modes.spec_for(mode, *shape)), tvm_fp8.target(args.target)
    start = time.monotonic()
    tvm_fp8.tune(func, target, work_dir=folder / "search", trials=args.trials)
    seconds = time.monotonic() - start
    print(f"the search took {seconds:.1f} s", flush=True)
    winner = folders.ranked(folders.read(folder / "search"))[0]

    (task,) = session.tasks([func], target)
    with session.Session(target, folder / "sweep") as run:
        heuristic, *others = sweep(task.space, args.sweep)
        run.try_all(task, [heuristic])
        run.try_all(task, others)
        finalists = folders.ranked(folders.read(folder / "sweep"))[:FINALISTS]
        _, found, *times = run.compare(task, [winner, *finalists])
    gap = found / min(times) - 1
    print(
        f"{'x'.join(map(str, shape))} {mode}: {args.trials} trials in {seconds:.1f} s "
        f"found {found * 1e6:.2f} µs, "
        f"{gap:+.1%} from the best of {len(others) + 1} configs: {finalists[np.argmin(times)].settings}\n",
        flush=True,
    )
    return seconds <= MOST_SECONDS and gap <= MOST_GAP


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=arguments.shape, nargs="+", default=SHAPES, metavar="MxNxK")
    parser.add_argument("--mode", choices=modes.MODES)
    parser.add_argument("--target")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--sweep", type=int, default=300)
    args, passed = parser.parse_args(), []
    for shape, mode in zip(args.shape, itertools.cycle([args.mode] if args.mode else modes.MODES)):
        with tempfile.TemporaryDirectory() as folder:
            passed.append(check(shape, mode, args, Path(folder)))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
