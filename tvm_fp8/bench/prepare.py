"""Compiles all that a run needs, ours and the peers', in parallel and before any timing."""

import contextlib
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from ..errors import Error
from ..ops.dispatch import using_records
from ..ops.program import rehearsal
from ..runtime import cache, precompile
from .case import Case


def compile_ahead(cases: Sequence[Case], with_peers: bool) -> None:
    """Failures are left for the measurement of their own case to report."""
    # Peers do not say what their caches hold, so we keep a list. If it is stale they compile later, in turn.
    listing = cache.folder() / "compiled-peers.txt"
    done = listing.read_text().splitlines() if listing.is_file() else []
    pending, jobs = [], {}
    with rehearsal() as kernels:
        for case in cases:
            setup = case.setup()
            with contextlib.suppress(Error), using_records(case.records):
                setup.ours.run(setup.operands())
            if with_peers and str(case) not in done and any(p.compiles for p in setup.peers.values()):
                pending.append(case)
    print(f"compiling for {len(cases)} cases on {precompile.cores()} cores", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        if len(pending) > 1:
            context = multiprocessing.get_context("forkserver")  # this process holds a CUDA context
            context.set_forkserver_preload(["torch"])  # not TVM: importing it starts CUDA, which ends forking
            pool = stack.enter_context(ProcessPoolExecutor(min(len(pending), precompile.cores()), context))
            jobs = {str(case): pool.submit(_run_peers, case) for case in pending}
        with contextlib.suppress(Error):
            precompile.compile_all(kernels)
    if compiled := [name for name, job in jobs.items() if job.exception() is None]:
        with contextlib.suppress(OSError):
            listing.write_text("\n".join(done + compiled))


def _run_peers(case: Case) -> None:
    setup = case.setup()
    operands = setup.operands()
    for peer in setup.peers.values():
        if peer.compiles:
            peer.run(operands)
