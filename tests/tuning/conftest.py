import pytest

from tvm_fp8.records import shipped
from tvm_fp8.runtime import cache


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


@pytest.fixture(autouse=True)
def _one_builder(request, monkeypatch):
    """Each worker costs a second to start."""
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("tvm_fp8.runtime.workers.cores", lambda: 1)
