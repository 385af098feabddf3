"""A few random programs against NumPy. tools/differential.py runs thousands."""

import pytest

from tests.support import differential

pytestmark = pytest.mark.filterwarnings("ignore:the matmul")


@pytest.mark.parametrize("seed", range(6))
def test_on_the_cpu(seed):
    differential.run(seed)


@pytest.mark.parametrize(("seed", "target"), [(6, "sm_90a"), (18, "sm_90a"), (7, "gfx1201")])
def test_assembles(seed, target):
    assert differential.assemble(seed, target)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_on_the_gpu(seed):
    differential.run(seed, "cuda")
