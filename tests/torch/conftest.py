import pytest


@pytest.fixture
def inference():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def launches(monkeypatch):
    """The name of what defines each kernel that runs."""
    from tvm_fp8.runtime import cache

    load, seen = cache.load, []

    def noting(kernel, target):
        function, first = load(kernel, target), kernel.arguments[0]
        name = first if isinstance(first, str) else kernel.define.__name__
        return lambda *arguments: (seen.append(name), function(*arguments))[1]

    monkeypatch.setattr(cache, "load", noting)
    cache.programs.clear()
    yield seen
    cache.programs.clear()
