import pytest
from hypothesis import HealthCheck, settings

from tvm_fp8 import cuda_runtime, targets

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if cuda_runtime.device(0) is None:
            pytest.skip("needs an NVIDIA GPU")
        gpu = targets.architecture(targets.local_gpu())
        for feature in mark.args:
            if not gpu.has(feature):
                pytest.skip(f"needs {feature.name}, which {gpu.name} lacks")
