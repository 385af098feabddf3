"""FP8 in Relax, for pipelines of your own. `tvm_fp8.compile` needs none of it. See docs/relax.md."""

from .integrations.relax.fusion import FuseMatmuls
from .integrations.relax.linears import QuantizeLinears, linear
from .integrations.relax.pipeline import DlightRule

__all__ = ["DlightRule", "FuseMatmuls", "QuantizeLinears", "linear"]
