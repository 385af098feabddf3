"""A `Linear` whose weight is a DTensor, as torch's tensor parallelism makes it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from ..errors import Error
from ..ops.weights import Block


def sharded_scale(weight: Any, scale: Tensor, block: Block) -> DTensor:
    """Each scale goes where its block does."""
    mesh, placements, parts = weight.device_mesh, [], [1, 1]
    for axis, placement in enumerate(weight.placements):
        split = placement.is_shard() and block is not None and block[placement.dim] > 0
        split = split and scale.shape[placement.dim] > 1
        placements.append(placement if split else Replicate())
        if split and mesh.size(axis) > 1:
            parts[placement.dim] *= mesh.size(axis)
            extent, size = weight.shape[placement.dim], block[placement.dim]  # type: ignore[index]
            if size > 1 and extent % (size * parts[placement.dim]):
                raise Error(
                    f"{parts[placement.dim]} shards of a weight of shape {tuple(weight.shape)} would cut its "
                    f"blocks of {block}: use fewer, or `convert` with block=(1, -1)"
                )
    whole = scale.full_tensor() if isinstance(scale, DTensor) else scale
    return distribute_tensor(whole, mesh, placements)


def linear(local: Callable[..., Tensor], x: Tensor, weight: Any, scale: Any, bias: Tensor | None) -> Tensor:
    """`local(x, weight, scale, bias)` multiplies the shards."""
    if not isinstance(x, DTensor):
        raise Error("the layer is sharded, but its input is no DTensor: shard it with `parallelize_module`")
    mesh, last = weight.device_mesh, Shard(x.ndim - 1)

    def along(given: Any, placement: Any) -> tuple[Any, Any, Any]:
        """The placements of the input, of its gradient and of the result, on one axis of the mesh."""
        if placement.is_shard():
            return (Replicate(), Partial(), last) if placement.dim == 0 else (last, last, Partial())
        return (given if given.is_shard() and given != last else Replicate(),) * 3

    inputs, gradients, results = zip(*map(along, x.placements, weight.placements), strict=True)
    rows = x.redistribute(mesh, inputs).to_local(grad_placements=gradients)
    y = local(rows, weight.to_local(), scale.to_local().contiguous(), None)
    whole = y.new_empty((*x.shape[:-1], weight.shape[0]), device="meta")
    y = DTensor.from_local(y, mesh, results, run_check=False, shape=whole.shape, stride=whole.stride())
    return y if bias is None else y + bias.to(y.dtype)
