"""Compiles all that a run needs, ours and the peers', in parallel and before any timing."""

import contextlib
import sys
from collections.abc import Sequence
from concurrent.futures import wait

from ..errors import Error
from ..ops.dispatch import using_records
from ..runtime.workers import Pool, cores
from .case import Case

_FEWEST_SHARED = 8  # cases: fewer compile sooner here than workers take to start


def compile_ahead(cases: Sequence[Case], with_peers: bool) -> None:
    """Into the caches on disk. Failures are left for the measurement of their own case to report."""
    print(f"compiling for {len(cases)} cases on {cores()} cores", file=sys.stderr)
    if len(cases) < _FEWEST_SHARED:
        for case in cases:
            _run_once(case, with_peers)
        return
    with contextlib.closing(Pool(with_torch=True)) as pool:
        wait([pool.submit(_run_once, case, with_peers) for case in cases])


def _run_once(case: Case, with_peers: bool) -> None:
    setup = case.setup()
    operands = setup.operands()
    with contextlib.suppress(Error), using_records(case.records):
        setup.ours.run(operands)
    for peer in setup.peers.values():
        if with_peers and peer.compiles:
            with contextlib.suppress(Exception):  # a peer may refuse a shape in any way
                peer.run(operands)
