"""The `tvm-fp8` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from ..errors import Error

COMMANDS = {
    "demo": "run a GEMM on this machine, check it and time it",
    "doctor": "say what is installed and what is missing",
    "show": "print a GEMM's definition, schedule, CUDA or PTX",
    "bench": "time our kernels beside their peers",
    "export": "write a library of GEMMs that runs without this package",
    "tune": "search for the fastest kernels for some shapes, or for a model",
}

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="tvm-fp8", description="Fast, exact FP8 GEMMs for Apache TVM.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # a command does not pay for another's imports
            module = import_module(f".{name}", __name__)
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"tvm-fp8: {message}", file=sys.stderr)
            status = module.run(args) or 0
        sys.stdout.flush()
    except Error as error:
        print(f"tvm-fp8: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python flushes once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (MemoryError, OSError) as error:  # a full disk, say
        print(f"tvm-fp8: the system refused: {error!r}", file=sys.stderr)
        return 1
    return int(status)
