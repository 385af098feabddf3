"""Times the wgmma heuristic's most promising configs on random shapes, for tools/fit_heuristic.py.

    python -m tools.time_configs timings.csv --seed 100 --seconds 200

Needs a Hopper GPU and torch. Rows are appended. Each weight gets several ragged M, and a kernel is timed at
every M for which it is not hopeless, chained and apart. Keep the seed away from those of the benchmark.
"""

import argparse
import contextlib
import csv
import functools
import itertools
import math
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

import tvm_fp8
from tvm_fp8 import timing, tir
from tvm_fp8.bench.modes import MODES, spec_for
from tvm_fp8.bench.shapes import random_shapes
from tvm_fp8.hardware import cuda_runtime
from tvm_fp8.hardware.formats import E2M1, E4M3, E8M0
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.kernels.weights import Layout, WeightSpec
from tvm_fp8.match.matmul import recognize
from tvm_fp8.runtime import archive
from tvm_fp8.runtime.workers import Failure, Pool
from tvm_fp8.schedule import TileConfig, hopper, schedule_matmul

HOPPER = "sm_90a"
COLUMNS = [
    "run",
    "mode",
    "groups",
    "M",
    "N",
    "K",
    "microseconds",
    "apart",
    *(x.name for x in fields(TileConfig)),
]
ROW_RANGES = [(1, 32), (32, 128), (128, 320), (320, 768), (768, 2048), (2048, 12000)]
MOST_APART = 60e-6  # longer kernels hardly notice their neighbours
HOPELESS = 1.35  # times the best estimate
AHEAD = 3  # weights whose kernels compile while one is timed

HALVES = {"a_dtype": "bfloat16", "b_dtype": "bfloat16"}
# The modes beyond those of `bench gemm`. Narrow weights are named as in `bench weights`.
OTHERS = {
    "bf16": HALVES,
    "fp8": {**HALVES, "scale_b": "row", "weight": WeightSpec(E4M3.dtype, 8, Layout.PAIRS)},
    "mxfp4": {**HALVES, "weight": WeightSpec(E2M1.dtype, 4, Layout.SPREAD_PAIRS, 32, E8M0.dtype)},
    "nvfp4": {
        **HALVES,
        "scale_b": "tensor",
        "weight": WeightSpec(E2M1.dtype, 4, Layout.SPREAD_PAIRS, 16, E4M3.dtype),
    },
    "int4": {**HALVES, "weight": WeightSpec("int4", 4, Layout.PAIRS, 128, "float32")},
    "mxfp4-fp8": {
        "scale_a": "row",
        "scale_b": "row",
        "weight": WeightSpec(E2M1.dtype, 4, Layout.INDEXED_QUADS, 32, E8M0.dtype),
    },
    "int4-fp8": {"scale_a": "row", "weight": WeightSpec("int4", 4, Layout.QUADS, 128, "float32")},
    "mxfp8-mxfp8": {**HALVES, "weight": WeightSpec(E4M3.dtype, 8, Layout.PAIRS, 32, E8M0.dtype)},
}


def spec_of(mode, m, n, k):
    """A mode may end in "+residual" or "+gelu"."""
    mode, _, extra = mode.partition("+")
    spec = GemmSpec(n, k, **OTHERS[mode]) if mode in OTHERS else spec_for(mode, m, n, k)
    extras = {"residual": {"residual": "bfloat16"}, "gelu": {"activation": "gelu"}, "": {}}[extra]
    return replace(spec, expected_rows=m, **extras)


def candidates(mode, n, k, counts, seed, each):
    """{config: the M to time it at}. Half are the best by the estimate, and half the best by a noisy one."""
    target, draw = tvm_fp8.target(HOPPER), np.random.default_rng(seed)
    matmul, chosen = recognize(gemm_func(spec_of(mode, 16, n, k))), {}
    for rows in counts:
        own = matmul.with_rows(rows)
        space = hopper.space(own, target)
        times = hopper.FAMILY.estimates(own, space, target)
        for noise in (0.01, 0.1):
            tilings = {}
            for at in np.argsort(times * draw.lognormal(0, noise, len(times))):
                tiling = replace(space[at], band=0, prefetch=0, unroll=0, stages=0)
                if len(tilings) < each // 2 and space[at] not in chosen:
                    tilings.setdefault(tiling, space[at])
            chosen |= {config: rows for config in tilings.values()}
    configs, rows = list(chosen), np.array(counts)
    times = hopper.FAMILY.estimates(matmul.with_rows(rows[:, None]), configs, target)
    worth = times <= HOPELESS * times.min(axis=1, keepdims=True)
    return {x: {chosen[x], *rows[worth[:, at]].tolist()} for at, x in enumerate(configs)}


def build(spec, config):
    cuda_runtime.load()
    func = gemm_func(spec).with_attr("global_symbol", archive.ENTRY_POINT)
    return archive.pack(tir.compile(schedule_matmul(func, HOPPER, config).mod, tvm_fp8.target(HOPPER)).mod)


def arguments(mode, m, n, k):
    """A kernel's, and the value that it must give."""
    import torch

    from tvm_fp8.bench.tensors import Operands, normal
    from tvm_fp8.bench.weights import operands_of

    mode, _, extra = mode.partition("+")
    if mode == "bf16":
        x = [normal((m, k)), normal((n, k))]
        product = lambda: x[0].float() @ x[1].float().T  # noqa: E731
    elif mode in OTHERS:
        given = operands_of(mode, m, n, k)
        a, scale_a = (given.x, None) if mode == "mxfp8-mxfp8" else (given.a, given.scale_a)
        *stored, coarse = given.packed.arrays
        x = [y for y in (a, *stored) if y is not None] + [
            y.flatten() for y in (scale_a, coarse) if y is not None
        ]
        product = given.product
    else:
        given = Operands.random(mode, (m, k), (n, k))
        x, product = [*given], given.product
        if mode == "block":
            x[2] = x[2].as_strided((k // 128, m + -m % 4), (m + -m % 4, 1))
    x += [normal((m, n))] if extra == "residual" else []
    finish = {"residual": lambda y: y + x[-2], "gelu": torch.nn.functional.gelu, "": lambda y: y}[extra]
    x.append(torch.empty((m, n), dtype=torch.bfloat16, device="cuda"))
    return x, lambda: finish(product())


def measure(mode, m, n, k, kernels):
    """{config: (seconds chained, seconds apart or None)}"""
    import torch
    import tvm_ffi

    from tvm_fp8.bench.tensors import small_kernel

    (first, product), between = arguments(mode, m, n, k), small_kernel()
    count, expected = timing.set_count(sum(x.nbytes for x in first)), product()
    sets = [first, *(arguments(mode, m, n, k)[0] for _ in range(1, count))]
    turns = timing.rotation([[*map(tvm_ffi.from_dlpack, x)] for x in sets], 2 * m * n * k)
    for config, kernel in kernels.items():
        first[-1].fill_(math.nan)
        kernel(*turns[0])
        assert (first[-1] - expected).abs().max() <= 0.05 * expected.abs().max(), (mode, m, n, k, config)

    def launch(kernel, after):
        with tvm_ffi.use_torch_stream():
            for x in turns:
                kernel(*x)
                after()

    def times(after):
        replays = {x: timing.torch_replay([functools.partial(launch, y, after)]) for x, y in kernels.items()}
        return {config: seconds / len(turns) for config, seconds in timing.compare(replays, 5).items()}

    between()
    torch.cuda.synchronize()
    chained = times(lambda: None)
    apart = times(between) if min(chained.values()) < MOST_APART else {}
    return {config: (seconds, apart.get(config)) for config, seconds in chained.items()}


def problems(seed, modes):
    """(mode, N, K, the values of M), without end."""
    draw = random.Random(seed)
    for mode in itertools.cycle(modes):
        ((_, n, k),) = random_shapes(draw.getrandbits(32), 1)
        counts = [round(math.exp(draw.uniform(math.log(low), math.log(high)))) for low, high in ROW_RANGES]
        yield mode, n, k, [m for m in counts if m * n * k < 2e12]


def run(path, label, weights, seconds, each=8):
    end, new = time.monotonic() + seconds, not path.exists()
    with contextlib.closing(Pool()) as pool, ThreadPoolExecutor(64) as threads, path.open("a") as file:

        def prepare(mode, n, k, counts):
            wanted = pool.submit(candidates, mode, n, k, counts, n + k, each).result()
            entries = {x: pool.submit(build, spec_of(mode, 16, n, k), x) for x in wanted}
            loaded = {x: threads.submit(lambda y=y: archive.load(y.result())) for x, y in entries.items()}
            return mode, n, k, counts, wanted, loaded

        writer, weights = csv.writer(file), iter(weights)
        writer.writerows([COLUMNS] if new else [])
        queue = deque(threads.submit(prepare, *x) for x in itertools.islice(weights, AHEAD))
        while queue and time.monotonic() < end:
            mode, n, k, counts, wanted, loaded = queue.popleft().result()
            queue.extend(threads.submit(prepare, *x) for x in itertools.islice(weights, 1))
            for config in [x for x in wanted if isinstance(loaded[x].exception(), Failure)]:
                print(f"{mode} {n}x{k}: {config} does not build: {loaded.pop(config).exception()}")
            for m in counts:
                kernels = {x: kernel.result() for x, kernel in loaded.items() if m in wanted[x]}
                for config, both in measure(mode, m, n, k, kernels).items():
                    times = [f"{x * 1e6:.2f}" if x else "" for x in both]
                    writer.writerow([label, mode, 1, m, n, k, *times, *map(int, vars(config).values())])
            file.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=200)
    parser.add_argument("--mode", nargs="+", default=[*MODES, "bf16"])
    args = parser.parse_args()
    run(args.file, args.seed, problems(args.seed, args.mode), args.seconds)


if __name__ == "__main__":
    from tools import time_configs  # the workers find its functions by that name

    time_configs.main()
