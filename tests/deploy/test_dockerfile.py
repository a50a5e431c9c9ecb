"""What can be checked without building the image. tests/test_install.py runs the same build."""

import fnmatch
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import CHART, ROOT, stages


def copied():
    """(source, destination) for all that comes from the checkout."""
    lines = [rest.split() for stage in stages() for word, rest in stage if word == "COPY"]
    return [(path, to) for *paths, to in lines if paths[0][:2] != "--" for path in paths]


def test_the_context_is_what_the_build_copies():
    rules = (ROOT / ".dockerignore").read_text().split()
    assert {rule[1:] for rule in rules if rule[0] == "!"} == {path for path, _ in copied()}
    assert any(fnmatch.fnmatch("python/sdcp/_native.abi3.so", rule) for rule in rules[1:])


def test_the_image_fits_the_project_and_the_chart():
    text = (ROOT / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    rust = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["rust-version"]
    for tool, least in (("python", project["requires-python"].lstrip(">=")), ("rust", rust)):
        version = re.search(rf"_IMAGE={tool}:([\d.]+)-", text)[1]
        assert [*map(int, version.split("."))] >= [*map(int, least.split("."))]
    extras = re.search(r"\.whl\)\[([\w,]*)", text)[1].split(",")
    engines = re.findall(r"^ +(\w+)\) packages=", text, re.MULTILINE)
    assert engines == ["llama", "vllm"]
    assert {*extras, *engines} <= project["optional-dependencies"].keys()
    user = yaml.safe_load((CHART / "values.yaml").read_text())["defaults"]["userId"]
    assert dict(stages()[-1])["USER"] == f"{user}:{user}"


@pytest.mark.full
def test_the_copied_files_are_a_whole_project(tmp_path):
    for path, to in copied():
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, tmp_path / to)
    maturin = Path(sys.executable).with_name("maturin")
    command = [maturin, "pep517", "write-dist-info", "--locked", "--metadata-directory", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("out/sdcp-*.dist-info/licenses/LICENSE"))
