"""What importing the package costs and offers, and that the docs' links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tvm_fp8

ROOT = Path(__file__).parent.parent


def test_importing_it_loads_no_compiler():
    code = "import sys, tvm_fp8; print(*(m for m in sys.modules if m.startswith('tvm_fp8.')))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    layers = {name.split(".")[1] for name in loaded.split()}
    assert layers and not layers & {"cli", "ops", "api", "tir", "tuning", "schedule", "codegen", "relax"}


@pytest.mark.parametrize("name", tvm_fp8.__all__)
def test_each_public_name_resolves_and_is_documented(name):
    public = getattr(tvm_fp8, name)
    listed = re.findall(r"`(?:tvm_fp8\.)?(\w+)", (ROOT / "docs/api.md").read_text())
    assert public.__doc__ and {name, *getattr(public, "__all__", ())} <= set(listed)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_tests_folders_mirror_the_package():
    ours = {x.parent.relative_to(ROOT / "tests") for x in ROOT.glob("tests/**/test_*.py")}
    package = {x.parent.relative_to(ROOT / "tvm_fp8") for x in ROOT.glob("tvm_fp8/**/__init__.py")}
    assert {str(x) for x in ours - package} == {"simulator", "tvm_bugs"}
    assert {str(x) for x in package - ours if len(x.parts) == 1} == {"ir"}  # which every layer exercises


def run_first_example(page):
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)[0], names)
    return names


def test_the_example_of_a_matmul_runs():
    names = run_first_example("docs/spellings.md")
    product = names["x"].astype("float64") @ names["weight"].astype("float64").T
    assert (names["y"].numpy() == product.clip(min=0)).all()


def test_the_readmes_example_runs():
    names = run_first_example("README.md")
    expected = names["x"] @ names["weight"].T
    assert abs(names["y"].astype("float32") - expected).max() < 0.05 * abs(expected).max()
