"""The TIR ops that our TensorIntrins leave in a schedule, for the "fp8" pipeline to lower.

They are registered at import, since TVM cannot deserialize a module that calls an unknown op.
"""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx


@dataclass(frozen=True)
class Op:
    """An opaque call, spelled `T.fp8.<name>(...)` in TVMScript."""

    name: str

    @property
    def full_name(self) -> str:
        return f"tirx.fp8.{self.name}"

    def __call__(self, *args: Any) -> Any:
        return tirx.call_intrin("", self.full_name, *args)

    def matches(self, node: Any) -> bool:
        """Whether `node` is a call of this op, or the statement that evaluates one."""
        call = node.value if isinstance(node, tirx.Evaluate) else node
        return isinstance(call, tvm.ir.Call) and getattr(call.op, "name", None) == self.full_name


class _Namespace:
    """`T.fp8`."""


_NAMESPACE = _Namespace()


def define(name: str) -> Op:
    """Adds an op to TVM and to TVMScript."""
    op = Op(name)
    tvm.ir.register_op_attr(op.full_name, "TCallEffectKind", tirx.CallEffectKind.Opaque.value)
    tvm.ir.register_op_attr(op.full_name, "TScriptPrinterName", f"fp8.{name}", level=20)
    setattr(_NAMESPACE, name, op)
    return op


# (instruction name, &D, &A, &B, swapped): starts D += A @ B.T on tiles in shared memory.
# If `swapped`, B is the instruction's first operand and D is held transposed.
MMA_ASYNC = define("mma_async")

# (instruction name, &D, &A, &B): all lanes together do D += A @ B.T, and wait for the result.
MMA_SYNC = define("mma_sync")

# Not an op: the function that a built module calls on the host, for the tensor map of an FP6 operand.
ENCODE_FP6_MAP = "tvm_fp8.encode_fp6_map.v1"


def register() -> None:
    from tvm.tirx.script.builder import ir

    ir.register_script_namespace("fp8", _NAMESPACE)
