"""Lets layers that read one input, such as Q, K and V, quantize it once.

torch counts a tensor's writes, but not those through `.data`, NumPy or another library's kernel. So a
quantized input is kept only while the layers' parent is being called, or while torch.compile traces.
"""

import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensor

Quantized = tuple[Tensor, Tensor]
_HOOK = -1  # torch would number each hook, and torch.compile would then compile each layer of a model anew


class Memo:
    """The last input that was quantized."""

    def __init__(self) -> None:
        self.input: Tensor | None = None
        self.state: Hashable = None
        self.quantized: Quantized | None = None

    def recall(self, x: Tensor, kind: Hashable) -> Quantized | None:
        return self.quantized if x is self.input and _state(x, kind) == self.state else None

    def keep(self, x: Tensor, kind: Hashable, quantized: Quantized) -> None:
        self.input, self.state, self.quantized = x, _state(x, kind), quantized


class _Call(threading.local):
    memo: Memo | None = None


_call = _Call()


def memo_for(x: Tensor) -> Memo | None:
    """Where the quantized `x` may be kept, if anywhere."""
    if x.is_inference():  # nothing counts its writes
        return None
    if type(x) is FunctionalTensor:  # a value of a graph in the making
        return vars(x).setdefault("_tvm_fp8_memo", Memo())
    return _call.memo if type(x) is Tensor else None


def share_within(parent: nn.Module) -> None:
    if _open not in parent._forward_pre_hooks.values():
        parent._forward_pre_hooks[_HOOK], parent._forward_hooks[_HOOK] = _open, _close
        parent._forward_hooks_always_called[_HOOK] = True


def _open(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _call.memo = Memo()


def _close(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _call.memo = None


def _state(x: Tensor, kind: Hashable) -> Hashable:
    """Another stream might read the quantized values before they are written."""
    on_stream = x.is_cuda and type(x) is Tensor
    return kind, x._version, torch._C._cuda_getCurrentRawStream(x.get_device()) if on_stream else None
