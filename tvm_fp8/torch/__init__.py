"""FP8 layers in PyTorch. Importing this registers `torch.ops.tvm_fp8`. See docs/torch.md."""

from importlib.util import find_spec

from ..errors import Error

if find_spec("torch") is None:
    raise Error("tvm_fp8.torch needs torch: pip install 'tvm-fp8[torch]'")

from . import gradients
from .attention import convert_attention
from .checkpoints import load
from .conversion import convert
from .layers import Linear
from .scaled import scaled_mm

__all__ = ["Linear", "convert", "convert_attention", "load", "scaled_mm"]

gradients.register()
