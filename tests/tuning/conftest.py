import pytest


@pytest.fixture(autouse=True)
def _one_builder(request, monkeypatch):
    """Each worker costs a second to start."""
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("tvm_fp8.runtime.workers.cores", lambda: 1)
