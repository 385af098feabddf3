"""Each tutorial checks its own results, and goes as far as this machine lets it."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TUTORIALS = sorted((ROOT / "tutorials").glob("[!_]*.py"))


def _param(path):
    """Those that use torch say so in their id, for `-k torch`."""
    uses_torch = "import torch" in path.read_text()
    return pytest.param(path, id=path.stem + "-torch" * uses_torch)


def test_the_table_lists_them_all():
    listed = re.findall(r"\]\((\w+\.py)\)", (ROOT / "tutorials/README.md").read_text())
    assert sorted(listed) == [path.name for path in TUTORIALS]


@pytest.mark.parametrize("tutorial", [*map(_param, TUTORIALS)])
def test_it_runs(tutorial, tmp_path):
    if "\nimport torch" in tutorial.read_text():
        pytest.importorskip("torch")
    if "\nfrom transformers" in tutorial.read_text() and find_spec("transformers") is None:
        pytest.skip("needs transformers")
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    command, environment = [sys.executable, str(tutorial)], {**os.environ, "PYTHONPATH": path}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout
