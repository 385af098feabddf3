"""One case of a benchmark: its candidates are checked, then timed side by side."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from .. import timing
from ..errors import Error
from ..ops.dispatch import using_records

OURS = "tvm_fp8"


@dataclass(frozen=True)
class Case:
    suite: str  # the module beside this one whose `setup(case)` sets it up
    mode: str
    group: str
    shape: tuple[int, ...]
    records: bool = True  # whether our kernels may use tuning records

    def setup(self) -> "Setup":
        setup: Setup = import_module(f"{__package__}.{self.suite}").setup(self)
        return setup

    def __str__(self) -> str:
        return f"{self.suite} {self.mode} {'x'.join(map(str, self.shape))}"


@dataclass(frozen=True)
class Candidate:
    run: Callable[[Any], Any]  # on one set of operands
    # From the operands and run's result to what `Setup.expected` gives. None: there is nothing to check.
    read: Callable[[Any, Any], Any] | None = lambda operands, result: result
    compiles: bool = False  # on its first run, into a cache on disk: worth doing in another process


@dataclass(frozen=True)
class Setup:
    operands: Callable[[], Any]  # a fresh random set
    expected: Callable[[Any], Any]
    ours: Candidate
    peers: dict[str, Candidate]
    flops: float
    nbytes: int  # read and written by one launch
    tolerance: float = 0.02  # of the largest expected value; the fast mode needs most of it
    replay: Callable[[Sequence[timing.Launch]], timing.Replay] = timing.torch_replay
    on_gpu: bool = True
    between: timing.Launch | None = None  # if given, launches are also timed apart, with this after each


@dataclass(frozen=True)
class Result:
    case: Case
    flops: float
    nbytes: int
    error: float  # ours, relative to the largest expected value
    seconds: float
    peers: dict[str, float] = field(default_factory=dict)  # seconds
    skipped: dict[str, str] = field(default_factory=dict)  # why
    apart: dict[str, float] = field(
        default_factory=dict
    )  # everyone's seconds, with another kernel's included

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return min(self.peers.values()) / self.seconds if self.peers else None

    @property
    def speedup_apart(self) -> float | None:
        return (
            min(map(self.apart.__getitem__, self.peers)) / self.apart[OURS]
            if self.apart and self.peers
            else None
        )


def measure(case: Case, with_peers: bool = True) -> Result:
    """Raises if our result is wrong. A peer that fails or is wrong is skipped, with the reason."""
    with using_records(case.records):
        return _measure(case, with_peers)


def _measure(case: Case, with_peers: bool) -> Result:
    setup = case.setup()
    sets = [setup.operands() for _ in range(timing.set_count(setup.nbytes) if setup.on_gpu else 1)]
    turns = timing.rotation(sets, setup.flops) if setup.on_gpu else sets
    expected = setup.expected(sets[0])

    def checked(candidate: Candidate) -> tuple[float, list[timing.Replay]]:
        result, error = candidate.run(sets[0]), 0.0
        if candidate.read is not None:
            error = float(abs(candidate.read(sets[0], result) - expected).max() / abs(expected).max())
        if not error <= setup.tolerance:
            raise Error(f"the result is wrong by {error:.2g} of its largest value")
        # Relax's pool cannot grow during a capture, and its machine holds one result while it makes the next.
        del result
        candidate.run(sets[0])
        launches = [functools.partial(candidate.run, operands) for operands in turns]
        replays = [setup.replay(launches)]
        if between := setup.between:
            between()
            replays.append(setup.replay([functools.partial(_both, x, between) for x in launches]))
        return error, replays

    error, ours = checked(setup.ours)
    replays, skipped = {OURS: ours}, {}
    for name, peer in setup.peers.items() if with_peers else ():
        try:
            replays[name] = checked(peer)[1]
        except Exception as refusal:  # a peer may refuse a shape or a card in any way
            skipped[name] = (str(refusal).strip() or repr(refusal)).splitlines()[0][:200]
    seconds, *apart = (
        timing.compare(dict(zip(replays, x, strict=True))) for x in zip(*replays.values(), strict=True)
    )
    return Result(case, setup.flops, setup.nbytes, error, seconds.pop(OURS), seconds, skipped, *apart)


def _both(first: timing.Launch, second: timing.Launch) -> None:
    first()
    second()
