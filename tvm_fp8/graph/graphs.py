"""A graph, captured or built by hand, and its executable form."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tvm_ffi

from ..errors import Error
from . import streams
from .streams import Workspace, reporting


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class UpdateError(Error):
    """The driver cannot update an executable in place, and says why. It still does what it did."""


class Node:
    """Names a node of one graph."""


class Graph:
    """Work for a GPU. `capture` records one; or make an empty one, and add nodes."""

    def __init__(self) -> None:
        self._nodes: dict[Node, tuple[Call | None, list[Node]]] = {}  # each with what it comes after
        self._kept: list[Any] = []
        self._by_hand = True
        self._builder: Any = None  # cuda.core's, once a capture has ended well

    def kernel(
        self, function: Callable[..., Any], /, *args: Any, after: Iterable[Node] = (), **kwargs: Any
    ) -> Node:
        """Adds what `function(*args, **kwargs)` launches: a compiled function, or `gemm` with `out`, say."""
        if not callable(function):
            raise Error(f"the first argument is a {type(function).__name__}: pass the function to launch")
        return self._add(Call(function, args, kwargs), after)

    def empty(self, after: Iterable[Node] = ()) -> Node:
        """Adds a node that does nothing, for others to come after."""
        return self._add(None, after)

    def keep(self, *objects: Any) -> None:
        """Keeps them alive as long as the graph and its executables. Our own calls need none of this."""
        self._kept += objects

    def instantiate(self) -> "Executable":
        """The graph as it is now, ready to launch."""
        return Executable(self)

    def _add(self, call: Call | None, after: Iterable[Node]) -> Node:
        if not self._by_hand:
            raise Error("a captured graph takes no more nodes: add them to a new `Graph()`")
        earlier: list[Node] = [after] if isinstance(after, Node) else list(after)
        if not all(isinstance(other, Node) and other in self._nodes for other in earlier):
            raise Error("`after` holds something that is no node of this graph: use what `kernel` returned")
        node = Node()
        self._nodes[node] = call, earlier
        return node

    def _snapshot(self) -> "Graph":
        other = copy.copy(self)
        other._nodes = dict(self._nodes)
        return other

    def _recorded(self) -> tuple[Any, list[Any]]:
        """cuda.core's builder, and what its graph refers to.

        A kernel's tensor maps are encoded by host code from its arguments' addresses. So nodes are captured,
        and never patched: each on a stream of its own, which waits for what the node comes after.
        """
        if not self._by_hand:
            if self._builder is None:
                raise Error("the graph's capture failed, or has not ended: use it after the `with` block")
            return self._builder, self._kept
        workspace, kept, done = Workspace(), list[Any](), dict[Node, Any]()
        branches = {node: workspace.device.create_stream() for node in self._nodes}
        with workspace.capturing(streams.MODES[0], kept) as builder:
            start = workspace.stream.record()
            for node, (call, after) in self._nodes.items():
                for event in [done[other] for other in after] or [start]:
                    branches[node].wait(event)
                try:
                    if call is not None:
                        with workspace.on(branches[node]):
                            result = call.function(*call.args, **call.kwargs)
                        kept += [call, *call.args, *call.kwargs.values(), result]
                finally:
                    done[node] = branches[node].record()
                    workspace.stream.wait(done[node])
        return builder, [*kept, *self._kept, branches]


@contextlib.contextmanager
def capture(stream: Any = None, mode: str = "relaxed") -> Iterator[Graph]:
    """Records the block's GPU work, in place of running it. TVM and torch use the stream meanwhile.

    With no `stream`, a new one serves. `mode` is CUDA's: "relaxed", "thread_local" or "global".
    """
    with capture_in(Workspace(stream), mode) as graph:
        yield graph


@contextlib.contextmanager
def capture_in(workspace: Workspace, mode: str) -> Iterator[Graph]:
    graph = Graph()
    graph._by_hand = False
    with workspace.capturing(mode, graph._kept) as builder:
        yield graph
    graph._builder = builder


class Executable:
    """An instantiated graph. It keeps its tensors alive until it is closed, as a `with` block does."""

    def __init__(self, graph: Graph) -> None:
        self._graph: Graph | None = graph._snapshot()
        builder, kept = graph._recorded()
        device = next(x for x in kept if isinstance(x, Workspace)).device
        self._index = device.device_id
        with (
            reporting("instantiate the graph (if it has temporaries, close its other executable)"),
            streams.relaxed(),
        ):
            self._core, self._done = builder.complete(), device.create_event()
        self._held: list[Any] = []
        self._hold(kept)
        self._release = weakref.finalize(self, _release, self._core, self._done, self._held)
        self._release.atexit = False

    def upload(self, stream: Any = None) -> None:
        """Sends it to the GPU without running it, so that the first launch is as quick as the rest."""
        stream = self._stream(stream)
        with reporting("upload the graph"):
            self._core.upload(stream)

    def launch(self, stream: Any = None) -> None:
        """Runs it on that stream, else on the current one of its tensors' library. It does not wait."""
        stream = self._stream(stream)
        with reporting("launch the graph"):
            self._core.launch(stream)
            stream.record(self._done)

    def update(self, graph: Graph) -> None:
        """Makes it do the work of a graph of the same topology, or raises `UpdateError`."""
        self._require_open()
        if not isinstance(graph, Graph):
            raise Error(f"cannot update from a {type(graph).__name__}: pass a `Graph`")
        streams.device(self._index)
        builder, kept = graph._recorded()
        with streams.relaxed():
            with reporting("update in place, so instantiate the graph anew", UpdateError):
                self._core.update(builder)
            with reporting("wait for the last launch"):
                self._done.sync()  # it may still be using the old tensors
        self._graph = graph._snapshot()
        self._hold(kept)

    def update_node(self, node: Node, /, *args: Any, **kwargs: Any) -> None:
        """Gives a kernel node of a graph built by hand new arguments, in place of all its old ones."""
        graph = self._require_open()._snapshot()
        call, after = graph._nodes.get(node, (None, []))
        if call is None:
            raise Error("that is no kernel node of this graph: use what `Graph.kernel` returned")
        graph._nodes[node] = Call(call.function, args, kwargs), after
        self.update(graph)

    def close(self) -> None:
        """Waits for the last launch, and lets the tensors go. Closing twice is harmless."""
        self._release()
        self._graph = None

    def __enter__(self) -> "Executable":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hold(self, kept: list[Any]) -> None:
        self._held[:] = [kept]
        self._follows_torch = not any(isinstance(x, tvm_ffi.Tensor) for x in kept)

    def _require_open(self) -> Graph:
        if self._graph is None:
            raise Error("the executable is closed: instantiate the graph again")
        return self._graph

    def _stream(self, stream: Any) -> Any:
        self._require_open()
        streams.device(self._index)
        handle = (
            streams.current(self._index, self._follows_torch) if stream is None else streams.handle(stream)
        )
        return streams.core().Stream.from_handle(handle)


def _release(executable: Any, done: Any, held: list[Any]) -> None:
    with streams.relaxed():
        done.sync()
        executable.close()
        held.clear()
