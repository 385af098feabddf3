"""One of the two processes of tests/torch/test_sharding.py. Its arguments are a shared file and its rank."""

import copy
import datetime
import sys

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tvm_fp8

from .torch_models import MLP, WIDTH, assert_near, fp8, nn


def check(mesh, block, scales):
    torch.manual_seed(0)
    whole = fp8.convert(nn.Sequential(MLP(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)), block)
    whole[0].up_proj.register_forward_hook(lambda *_: None)  # unfused, as the shards are
    plan = {name: ColwiseParallel() for name in ("0.gate_proj", "0.up_proj", "1")}
    plan |= {name: RowwiseParallel() for name in ("0.down_proj", "2")}
    model = parallelize_module(copy.deepcopy(whole), mesh, plan, src_data_rank=None)  # gloo sends no FP8
    assert [model[at].weight.to_local().shape for at in (1, 2)] == [(128, WIDTH), (WIDTH, 128)]
    assert [model[at].scale.to_local().shape for at in (1, 2)] == scales

    x, upstream = torch.randn(10, WIDTH, requires_grad=True), torch.randn(10, WIDTH)
    y, expected = model(x), whole(x)
    tolerance = 1e-5 if block == (128, 128) else 0.05  # half a row of the input has a scale of its own
    assert_near(y, expected, tolerance)
    assert_near(*(torch.autograd.grad(result, x, upstream)[0] for result in (y, expected)), 1e-4)
    with torch.no_grad():
        assert model.float()[1].weight.dtype == whole[1].weight.dtype
        assert torch.equal(model(x), y)


if __name__ == "__main__":
    store, timeout = distributed.FileStore(sys.argv[1], 2), datetime.timedelta(seconds=300)
    distributed.init_process_group("gloo", store=store, rank=int(sys.argv[2]), world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    check(mesh, (128, 128), [(1, 2), (2, 1)])
    check(mesh, (1, -1), [(128, 1), (WIDTH, 1)])
    ragged = fp8.Linear(torch.zeros(384, WIDTH).to(torch.float8_e4m3fn), torch.ones(3, 2))
    with pytest.raises(tvm_fp8.Error, match="would cut its blocks"):
        parallelize_module(ragged, mesh, ColwiseParallel(), src_data_rank=None)
    distributed.destroy_process_group()
