"""Compiles all that a run needs, ours and the peers', in parallel and before any timing."""

import contextlib
import sys
from collections.abc import Sequence

from ..errors import Error
from ..ops.dispatch import using_records
from ..ops.program import rehearsal
from ..runtime import cache, precompile
from ..runtime.workers import Pool, cores
from .case import Case


def compile_ahead(cases: Sequence[Case], with_peers: bool) -> None:
    """Failures are left for the measurement of their own case to report."""
    # Peers do not say what their caches hold, so we keep a list. If it is stale they compile later, in turn.
    listing = cache.folder() / "compiled-peers.txt"
    done = listing.read_text().splitlines() if listing.is_file() else []
    pending = []
    with rehearsal() as kernels:
        for case in cases:
            setup = case.setup()
            with contextlib.suppress(Error), using_records(case.records):
                setup.ours.run(setup.operands())
            if with_peers and str(case) not in done and any(p.compiles for p in setup.peers.values()):
                pending.append(case)
    print(f"compiling for {len(cases)} cases on {cores()} cores", file=sys.stderr)
    with contextlib.closing(Pool(with_torch=True)) as pool:
        jobs = {str(case): pool.submit(_run_peers, case) for case in pending if len(pending) > 1}
        with contextlib.suppress(Error):
            precompile.compile_all(kernels)
        compiled = [name for name, job in jobs.items() if job.exception() is None]
    if compiled:
        with contextlib.suppress(OSError):
            listing.write_text("\n".join(done + compiled))


def _run_peers(case: Case) -> None:
    setup = case.setup()
    operands = setup.operands()
    for peer in setup.peers.values():
        if peer.compiles:
            peer.run(operands)
