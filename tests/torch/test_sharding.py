"""torch's tensor parallelism on a converted model, in two processes on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


pytestmark = pytest.mark.usefixtures("inference")


def test_a_converted_model_shards(tmp_path):
    command = [sys.executable, "-m", "tests.support.torch_shards", str(tmp_path / "store")]
    root = Path(__file__).parents[2]
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=root, stderr=subprocess.PIPE, text=True)
        for rank in (0, 1)
    ]
    try:
        errors = [rank.communicate(timeout=600)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(errors)
