"""Attention's kernel in the simulator. The small kernels around it run on the CPU."""

import numpy as np
import pytest

import tvm_fp8
from tests.support.attention_cases import CASES
from tests.support.places import Place
from tests.support.simulated import Simulation, lowered, with_multiprocessors
from tvm_fp8.kernels.attention.kernel import attention_func
from tvm_fp8.ops.plan import Plan
from tvm_fp8.runtime import cache
from tvm_fp8.schedule import attention as heuristic

pytestmark = pytest.mark.simulator


@pytest.fixture(params=["sm_90a", "sm_120a", "sm_89"])  # it cannot read the conversions of sm_80
def simulated(monkeypatch, request):
    """Gives the list of the kernels that it has run."""
    target = tvm_fp8.target(request.param)
    launch, tiling, ones, ran = Plan.launch, heuristic.tiling, heuristic.ones, []

    def simulate(kernel, arrays):
        func = lowered(kernel.func().with_attr("global_symbol", "main"), with_multiprocessors(target, 2))
        simulation = Simulation(func, [np.ascontiguousarray(x) for x in arrays])
        simulation.run()
        for param, array in zip(func.params, arrays, strict=True):
            if param.name in ("out", "lse"):
                array[...] = simulation.memory[param].view(array.dtype).reshape(array.shape)
        ran.append(kernel)

    def diverted(plan, action, *arguments):
        is_attention = getattr(action, "define", None) is attention_func
        launch(plan, (lambda *arrays: simulate(action, arrays)) if is_attention else action, *arguments)

    monkeypatch.setattr(Plan, "launch", diverted)
    monkeypatch.setattr(heuristic, "tiling", lambda *arguments: tiling(*arguments[:-1], target))
    monkeypatch.setattr(heuristic, "ones", lambda *arguments: ones(*arguments[:-1], target))
    cache.programs.clear()
    yield ran
    cache.programs.clear()


@pytest.mark.parametrize("name", CASES)
def test_it_matches_float64(simulated, name):
    CASES[name](Place("numpy", "cpu"))
    assert len(simulated) == 1
