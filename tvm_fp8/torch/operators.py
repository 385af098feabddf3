"""Registers a function as an operator of torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import library

# Before 2.14, dynamo may answer `is_exporting()` with True for any graph. The flag behind it is right there.
_IS_OLD = torch.__version__ < "2.14"


class Operator:
    """`torch.ops.tvm_fp8.<name>`, and a twin without autograd, which a graph compiled for inference calls.

    Autograd's dispatch runs in Python. It doubles the host's time for a call, even when gradients are off.
    """

    def __init__(self, name: str, run: Callable[..., Any], tags: Sequence[torch.Tag] = ()) -> None:
        self.differentiable = library.custom_op(f"tvm_fp8::{name}", run, mutates_args=(), tags=tags)
        twin, schema = f"_{name.lstrip('_')}_no_grad", library.infer_schema(run, mutates_args=())
        library.define(f"tvm_fp8::{twin}", schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        library.impl(f"tvm_fp8::{twin}", "default", run)
        self._twin = getattr(torch.ops.tvm_fp8, twin).default

    def register_fake(self, fake: Callable[..., Any]) -> None:
        self.differentiable.register_fake(fake)
        library.register_fake(self._twin, fake)

    def __call__(self, *arguments: Any) -> Any:
        return (self._twin if is_inference() else self.differentiable)(*arguments)


def is_inference() -> bool:
    """Whether gradients are off, and no graph is being made that might later run with them."""
    is_exporting = torch.compiler._is_exporting_flag if _IS_OLD else torch.compiler.is_exporting()
    return not (torch.is_grad_enabled() or is_exporting or torch.jit.is_tracing())


def operator(name: str, tags: Sequence[torch.Tag] = ()) -> Callable[[Callable[..., Any]], Operator]:
    return functools.partial(Operator, name, tags=tags)
