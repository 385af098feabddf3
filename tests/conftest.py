import os

import pytest
from hypothesis import HealthCheck, settings

from tvm_fp8.hardware import cuda_runtime, targets
from tvm_fp8.records import shipped
from tvm_fp8.runtime import cache

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(tmp_path_factory):
    """Keeps the tests' kernels out of the user's cache, unless a folder was chosen."""
    with pytest.MonkeyPatch.context() as patch:
        if "TVM_FP8_CACHE_DIR" not in os.environ:
            patch.setenv("TVM_FP8_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("TVM_FP8_RECORDS", str(tmp_path_factory.mktemp("records")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and "exhaustive" not in item.config.option.markexpr:
        pytest.skip("runs only with -m exhaustive")
    for mark in item.iter_markers("gpu"):
        if cuda_runtime.device(0) is None:
            pytest.skip("needs an NVIDIA GPU")
        gpu = targets.architecture(targets.local_gpu())
        for feature in mark.args:
            if not gpu.has(feature):
                pytest.skip(f"needs {feature.name}, which {gpu.name} lacks")


@pytest.fixture
def records(tmp_path, monkeypatch):
    """The user's folder, empty."""
    monkeypatch.setenv("TVM_FP8_RECORDS", str(tmp_path / "records"))
    yield tmp_path / "records"
    cache.forget()


@pytest.fixture
def nothing_shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "FILE", tmp_path / "shipped.txt")
    shipped.FILE.touch()
    shipped.read.cache_clear()
    yield
    shipped.read.cache_clear()
