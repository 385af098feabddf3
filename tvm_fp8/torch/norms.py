"""Gives one kernel to the RMSNorm modules that a model spells out, which take eight when run eagerly."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import linear as plans
from ..ops.operands import FLOATS
from .functional import is_unobserved

_EPSILON_NAMES = ("variance_epsilon", "eps")
_DTYPES = {getattr(torch, name) for name in FLOATS}


def fuse(module: nn.Module) -> None:
    """If it is such a module, it becomes one of a subclass. Its own `forward` serves every other call."""
    name = next((x for x in _EPSILON_NAMES if isinstance(vars(module).get(x), float)), None)
    if name and not isinstance(module, _Fused) and _is_rms_norm(module, vars(module)[name]):
        module.__class__ = _subclass(type(module), name)  # type: ignore[arg-type]


def _is_rms_norm(module: nn.Module, epsilon: float) -> bool:
    """Models differ in what they add to the weight, and in where the epsilon goes, so it is tried out."""
    named = type(module).__name__.endswith("RMSNorm") and not isinstance(module, nn.RMSNorm)
    if not named or [*module.state_dict()] != ["weight"] or getattr(module.weight, "ndim", 0) != 1:
        return False
    random = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn((3, *module.weight.shape), generator=random, device="cpu").float()
    x = torch.stack([rows[0] + 1, rows[1] * epsilon**0.5])
    own, module._parameters = module._parameters, {"weight": weight}  # type: ignore[dict-item]
    try:
        return bool(torch.allclose(module.forward(x), torch.rms_norm(x, weight.shape, weight, epsilon), 1e-4))
    except Exception:  # a forward that takes something else is not that one
        return False
    finally:
        module._parameters = own


class _Fused:
    _parameters: dict[str, Any]
    _origin: tuple[Any, str]  # the model's class, and its name for the epsilon

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        weight: Any = self._parameters.get("weight")
        if len(args) == 1 and not kwargs and is_unobserved(x := args[0], weight, None):
            fits = (x.dtype, x.device, x.shape[-1:]) == (weight.dtype, weight.device, weight.shape)
            if fits and x.is_cuda and x.dtype in _DTYPES:
                return plans.rms_norm((x.contiguous(), weight), (vars(self)[self._origin[1]],))
        return self._origin[0].forward(self, *args, **kwargs)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _empty, self._origin, nn.Module.__getstate__(self)  # type: ignore[arg-type]


@functools.cache
def _subclass(base: type, epsilon_name: str) -> Any:
    return type(base.__name__, (_Fused, base), {"_origin": (base, epsilon_name)})


def _empty(base: type, epsilon_name: str) -> Any:
    """Pickles name it."""
    return object.__new__(_subclass(base, epsilon_name))
