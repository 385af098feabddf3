"""FP8 in Relax, for pipelines of your own. `tvm_fp8.compile` needs none of it. See docs/relax.md."""

from .fusion import FuseMatmuls
from .linears import QuantizeLinears, linear
from .pipeline import DlightRule

__all__ = ["DlightRule", "FuseMatmuls", "QuantizeLinears", "linear"]
