"""Each test fails once TVM is fixed; then its workaround can go."""

import numpy as np
from tvm import relax, s_tir, tirx

from tvm_fp8.ir import Var, find


def test_fold_constant_reads_an_fp8_zero_as_something_else():
    """Worked around in integrations/relax/fusion.py."""
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        with builder.dataflow():
            zeros = relax.const(np.zeros(4, "float32")).astype("float8_e4m3fn")
            result = builder.emit_output(zeros.astype("float32"))
        builder.emit_func_output(result)
    folded = relax.transform.FoldConstant()(builder.get())["main"].body.body
    assert folded.value.numpy().all()


def test_renew_defs_leaves_old_variables_in_layouts():
    """Worked around in integrations/relax/kernels.py."""
    m = Var("m", "int64")
    func = tirx.PrimFunc([tirx.decl_buffer((m, 4), "float32", "x")], tirx.Evaluate(0))
    assert any(var.same_as(m) for var in find(s_tir.renew_defs(func).params[0].layout, Var))
