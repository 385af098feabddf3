"""Where a test's arrays live: a library and a device. Tests are written in NumPy, and moved there."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its dtypes)
import numpy as np
import pytest
import tvm


@dataclass(frozen=True)
class Place:
    library: str
    device: str

    def put(self, x):
        if not isinstance(x, np.ndarray) or self.library == "numpy":
            return x
        if self.library == "tvm":
            return tvm.runtime.tensor(np.array(x, order="C"), tvm.device(self.device))
        torch = pytest.importorskip("torch")
        bits = torch.from_numpy(np.array(x, order="C").view(f"int{8 * x.itemsize}"))
        return bits.to(self.device).view(getattr(torch, str(x.dtype)))

    def get(self, x):
        """Also checks that `x` is of this place."""
        assert type(x).__module__.partition(".")[0] == self.library
        if self.library == "numpy":
            return x
        assert str(x.device).startswith(self.device)
        if self.library == "tvm":
            return x.numpy()
        import torch

        bits = x.view(getattr(torch, f"int{8 * x.itemsize}")).cpu().numpy()
        return bits.view(str(x.dtype).removeprefix("torch."))

    def call(self, function, *args, **kwargs):
        """`function` on NumPy arguments moved here, with its results moved back."""
        result = function(*map(self.put, args), **{name: self.put(x) for name, x in kwargs.items()})
        return tuple(map(self.get, result)) if isinstance(result, tuple) else self.get(result)


def _param(library, device):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    return pytest.param(Place(library, device), id=f"{library}-{device}", marks=marks)


NUMPY, TVM_CPU, TORCH_CPU = (_param(library, "cpu") for library in ("numpy", "tvm", "torch"))
TVM_GPU, TORCH_GPU = (_param(library, "cuda") for library in ("tvm", "torch"))

on_each_device = pytest.mark.parametrize("place", [NUMPY, TVM_GPU])
in_each_library = pytest.mark.parametrize("place", [NUMPY, TVM_CPU, TORCH_CPU, TVM_GPU, TORCH_GPU])
with_views = pytest.mark.parametrize("place", [NUMPY, TORCH_CPU, TORCH_GPU])
