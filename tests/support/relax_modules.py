"""Looks into Relax modules."""

import re

import tvm
from tvm import relax

import tvm_fp8


def launches(mod, function="main", target="llvm"):
    """The kernels that a function calls, once TVM's own fusion has run."""
    t = relax.transform
    passes = [t.LegalizeOps(), t.AnnotateTIROpPattern(), t.FuseOps(), t.FuseTIR()]
    mod = tvm.transform.Sequential([tvm_fp8.relax.FuseMatmuls(target), *passes])(mod)
    (block,) = mod[function].body.blocks
    calls = [x.value for x in block.bindings if isinstance(x.value, relax.Call)]
    names = [call.args[0].name_hint for call in calls if call.op.name.startswith("relax.call_tir")]
    return [name.rstrip("0123456789_") for name in names]


def entries(ptx):
    """The kernels of an assembly."""
    return re.findall(r"\.entry (\w+)", ptx)
