"""`cached`: calls a function through a CUDA graph for as long as its arguments stay where they are."""

import functools
import numbers
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import Error
from ..hardware import cuda_runtime
from ..ops import program
from ..runtime import libraries
from ..runtime.arrays import CPU
from . import streams
from .graphs import Executable, UpdateError, capture_in

STRATEGIES = ("auto", "direct", "prebuilt")
_MOST_GRAPHS = 16  # a thread; the one that was used longest ago goes first
_TENSORS = (libraries.Library, libraries.Torch)  # TVM's, and torch's


def cached(function: Callable[..., Any], strategy: str = "auto", *, warmup: int = 2) -> "Cached":
    """Wraps a function that launches GPU work. Its result is valid until the thread calls it again.

    "direct" just calls it. "prebuilt" captures it at the first call. "auto" calls it `warmup` times with the
    same addresses and shapes, and then captures it. A graph is replayed only for the arguments that it has.
    """
    if not callable(function):
        raise Error(f"cannot wrap a {type(function).__name__}: pass a function")
    if strategy not in STRATEGIES:
        raise Error(f"`strategy` is {strategy!r}: use one of {', '.join(map(repr, STRATEGIES))}")
    if not isinstance(warmup, int) or warmup < 0:
        raise Error(f"`warmup` is {warmup!r}, but must be a number of calls")
    return Cached(function, strategy, warmup if strategy == "auto" else 0)


@dataclass
class _Slot:
    """The graph for one form of call: all but its addresses and numbers, which are its values."""

    patience: int  # how many direct calls with the same values come before a capture
    seen: list[Any] | None = None
    streak: int = 0
    values: list[Any] | None = None
    executable: Executable | None = None
    result: Any = None
    reused: bool = True


class Cached:
    """`counts` says how many calls were "direct", "captured", "updated" and "replayed"."""

    def __init__(self, function: Callable[..., Any], strategy: str, warmup: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._strategy, self._warmup = function, strategy, warmup
        self._thread = threading.local()  # threads must not share results
        self.counts: Counter[str] = Counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        direct = self._strategy == "direct" or program.is_rehearsing()  # `warm` would leave an empty graph
        slot, values = (None, []) if direct else self._slot(args, kwargs)
        if slot is not None and slot.executable is not None and slot.values == values:
            self.counts["replayed"] += 1
            slot.seen, slot.reused = None, True
        elif slot is not None and self._is_stable(slot, values):
            self._capture(slot, values, args, kwargs)
        else:
            self.counts["direct"] += 1
            return self._function(*args, **kwargs)
        slot.executable.launch()  # type: ignore[union-attr]
        return slot.result

    def close(self) -> None:
        """Frees the graphs of every thread, with their tensors. Later calls start afresh."""
        self._thread = threading.local()

    def _slot(self, args: Any, kwargs: Any) -> tuple[_Slot | None, list[Any]]:
        """None, for a call that has to be direct."""
        forms, values = zip(*_read((args, kwargs)), strict=True)
        slots: dict[Hashable, _Slot] = vars(self._thread).setdefault("slots", {})
        slot = slots.pop(forms, None)
        if slot is None and not _is_on_gpu(forms):
            if self._strategy == "auto":
                return None, []
            raise Error('a graph needs torch or TVM tensors on a GPU: move them, or use the strategy "auto"')
        slots[forms] = slot = slot or _Slot(self._warmup)
        if len(slots) > _MOST_GRAPHS:
            del slots[next(iter(slots))]
        return None if streams.is_capturing() else slot, list(values)

    @staticmethod
    def _is_stable(slot: _Slot, values: list[Any]) -> bool:
        slot.streak = slot.streak + 1 if slot.seen == values else 0
        slot.seen = values
        return slot.streak >= slot.patience

    def _capture(self, slot: _Slot, values: list[Any], args: Any, kwargs: Any) -> None:
        if not hasattr(self._thread, "workspace") or self._thread.workspace.device != streams.device():
            self._thread.workspace = streams.Workspace()
        with capture_in(self._thread.workspace, streams.MODES[0]) as graph:
            graph.keep(self._function, *_leaves((args, kwargs)))
            result = self._function(*args, **kwargs)
        graph.keep(*_leaves(result))
        try:
            if slot.executable is not None:
                slot.executable.update(graph)
                self.counts["updated"] += 1
        except UpdateError:
            slot.executable = None
        if slot.executable is None:
            slot.executable = graph.instantiate()
            self.counts["captured"] += 1
        # Holding the arguments can itself move the next ones. A capture that was never reused came too soon.
        slot.patience = self._warmup if slot.reused else 2 * slot.patience
        slot.values, slot.result, slot.seen, slot.reused = values, result, None, False


def _leaves(value: Any) -> Iterator[Any]:
    """Each container is followed by its contents."""
    yield value
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)


def _read(arguments: Any) -> Iterator[tuple[Hashable, Any]]:
    """The form and the value of each."""
    for x in _leaves(arguments):
        if isinstance(x, list | tuple | Mapping):
            yield (None, type(x), tuple(x) if isinstance(x, Mapping) else len(x)), None
        elif hasattr(x, "__dlpack__"):
            library = libraries.library_of(x, "an argument")
            yield library.read(x)[:2] if type(library) in _TENSORS else ((library,), None)
        elif isinstance(x, numbers.Number):
            yield (None, type(x)), repr(x)  # which tells -0.0 from 0.0, and finds NaN equal to itself
        elif x is None or isinstance(x, str | bytes | type) or type(x).__name__.lower().endswith("dtype"):
            yield (None, repr(x)), None
        else:
            raise Error(
                f"an argument is a {type(x).__name__}, whose changes a replay would miss: "
                "pass tensors, numbers, strings, dtypes, and lists, tuples or dicts of them"
            )


def _is_on_gpu(forms: tuple[Any, ...]) -> bool:
    arrays = [form for form in forms if form[0] is not None]
    if any(
        type(form[0]) not in _TENSORS or form[0].describe("an argument", form).device == CPU
        for form in arrays
    ):
        return False
    return bool(arrays) or cuda_runtime.device(0) is not None
