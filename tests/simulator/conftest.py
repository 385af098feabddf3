import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "simulator: runs kernels in tirx-harness; use tests/simulator/run")


def pytest_runtest_setup(item):
    if item.config.option.markexpr != "simulator":
        pytest.skip("runs only through tests/simulator/run")
