"""Compiles random TIR and Relax programs, runs them, and compares the results with NumPy's.

    python tools/differential.py 0 5000 -j 16                    # on the CPU, and assembled for each family
    python tools/differential.py 0 500 -j 16 --device cuda       # on the local GPU
    python tools/differential.py 41 42 --show                    # prints the program

It fails on a wrong number, an error, a crash, or a step that takes over a minute. It also lists the
programs that were refused, and those whose first schedule failed.
"""

import argparse
import collections
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import warnings
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
os.environ.setdefault("TVM_NUM_THREADS", "2")  # enough for a race to show

import tvm_fp8
from tests.support import differential
from tvm_fp8.errors import summary

SECONDS = 60
BATCH = 20
HARMLESS = ("refused", "fell back")


def work(seeds, device, targets, pipe):
    """Sends each step's seed and name before it, and (seed, name, kind, message) for whatever is amiss."""
    for seed in seeds:
        if not check(seed, device, targets, pipe):
            return


def check(seed, device, targets, pipe):
    """False if the process may be of no more use, as after a fault on the GPU."""
    if targets == ["one"]:
        targets = [differential.FAMILIES[seed // differential.RELAX_EVERY % len(differential.FAMILIES)]]
    sound = True
    steps = {device: partial(differential.run, seed, device)}
    for name, step in (steps | {x: partial(differential.assemble, seed, x) for x in targets}).items():
        pipe.send((seed, name))
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                step()
            except AssertionError as error:
                pipe.send((seed, name, "wrong", " ".join(str(error).split())))
            except Exception as error:
                sound = isinstance(error, tvm_fp8.Error)
                meant = sound and "TVM cannot build" not in str(error)
                pipe.send((seed, name, "refused" if meant else "error", summary(error)))
        for warning in said:
            if " failed: " in str(warning.message):
                pipe.send((seed, name, "fell back", str(warning.message).partition(", since ")[2]))
    return sound


def findings(seeds, processes, device, targets):
    """(seed, step, kind, message). A process takes a few programs, and another one those that it leaves."""
    waiting = [seeds[at : at + BATCH] for at in range(0, len(seeds), BATCH)][::-1]
    # Importing TVM starts CUDA, which a forked process cannot use.
    running, context = {}, multiprocessing.get_context("spawn" if device == "cuda" else "fork")
    while waiting or running:
        while waiting and len(running) < processes:
            batch, (receiver, sender) = waiting.pop(), context.Pipe(duplex=False)
            process = context.Process(target=work, args=(batch, device, targets, sender))
            process.start()
            sender.close()
            running[receiver] = process, batch, (batch[0], device), time.monotonic()
        ready = multiprocessing.connection.wait(running, timeout=1)
        for receiver, (process, batch, (seed, step), since) in list(running.items()):
            late = time.monotonic() - since > SECONDS
            if receiver not in ready:
                if late:
                    process.kill()
                continue
            try:
                message = receiver.recv()
            except EOFError:
                process.join()
                del running[receiver]
                waiting += filter(None, [range(seed + 1, batch.stop)])
                if process.exitcode:
                    yield seed, step, "slow" if late else "crash", f"exit code {process.exitcode}"
            else:
                running[receiver] = process, batch, message[:2], time.monotonic()
                if message[2:]:
                    yield message


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("-j", "--processes", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where the programs run")
    parser.add_argument(
        "--targets", nargs="*", help='what they are also assembled for; "one" takes each family in turn'
    )
    parser.add_argument("--show", action="store_true", help="only print the programs")
    args = parser.parse_args()
    seeds, counts = range(args.first, args.end), collections.Counter()
    if args.show:
        return print(*map(differential.program, seeds), sep="\n\n")
    default = differential.FAMILIES if args.device == "cpu" else ()
    for seed, step, kind, message in findings(
        seeds, args.processes, args.device, default if args.targets is None else args.targets
    ):
        print(f"{seed} on {step}, {kind}: {message[:400]}", flush=True)
        counts[kind] += 1
    print(f"{len(seeds)} programs:", ", ".join(f"{n} {kind}" for kind, n in counts.items()) or "all hold")
    return any(kind not in HARMLESS for kind in counts)


if __name__ == "__main__":
    sys.exit(main())
