"""What can be checked without building the image. tests/test_install.py runs the same build."""

import fnmatch
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from sdcp.cache.options import CacheOptions
from tests.deploy.chart import CHART, ROOT, stages


def copied():
    """(source, destination) for all that comes from the checkout."""
    lines = [rest.split() for stage in stages().values() for word, rest in stage if word == "COPY"]
    return {(path, to) for *paths, to in lines if paths[0][:2] != "--" for path in paths}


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
    light, full = re.findall(r"\.whl\)\[([\w,]*)", text)
    assert light == full
    engines = re.findall(r"^ +(\w+)\) packages=", text, re.MULTILINE)
    assert engines == ["llama", "vllm"]
    assert {*full.split(","), *engines} <= project["optional-dependencies"].keys()
    user = yaml.safe_load((CHART / "values.yaml").read_text())["defaults"]["userId"]
    for image in ("light", "full"):
        instructions = dict(stages()[image])
        assert (instructions["USER"], instructions["ENTRYPOINT"]) == (f"{user}:{user}", '["sdcp"]')
        assert instructions["COPY"].startswith(f"--from={image}-packages ")
    assert list(stages())[-1] == "full"


def commands(stage):
    return [rest for keyword, rest in stages()[stage] if keyword == "RUN"]


@pytest.mark.parametrize(("engine", "more"), [("", []), ("llama", ["libgomp1"]), ("vllm", ["g++"])])
def test_every_engines_image_has_a_c_compiler(engine, more):
    [command] = (each for each in commands("full") if "apt-get" in each)
    script = f'apt_get() {{ echo "$@"; }}; rm() {{ :; }}; {command.replace("apt-get", "apt_get")}'
    said = subprocess.check_output(["/bin/sh", "-c", script], env={"ENGINE": engine}, text=True)
    assert {"gcc", "libc6-dev", *more} <= set(said.split())


@pytest.mark.parametrize("has_headers", [True, False])
def test_the_build_fails_without_pythons_headers(tmp_path, has_headers):
    [command] = (each for each in commands("full") if "Python.h" in each)
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n{sys.executable if has_headers else "echo /none #"} "$@"\n')
    python.chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, env=environ, capture_output=True, text=True)
    assert (done.returncode == 0) == has_headers, done.stderr


def test_the_manual_gives_the_driver_that_the_pinned_cuda_needs():
    least_driver = {"12": 525, "13": 580}  # from NVIDIA's table of minor version compatibility
    manual = (ROOT / "docs/deployment.md").read_text()
    for name in ("constraints.txt", "constraints-vllm.txt"):
        major = re.search(r"nvidia-cuda-runtime.*==(\d+)", (ROOT / name).read_text())[1]
        assert f"NVIDIA driver {least_driver[major]} or later" in manual


def test_the_manuals_containers_have_shared_memory_for_the_cache():
    manual = (ROOT / "docs/deployment.md").read_text().replace("\\\n", " ")
    runs = re.findall(r"^ +docker run .*", manual, re.MULTILINE)
    assert runs
    for run in runs:
        assert int(re.search(r"--shm-size (\d+)g", run)[1]) << 30 > 1.25 * CacheOptions.memory_bytes


@pytest.mark.full
def test_the_copied_files_are_a_whole_project(tmp_path):
    for path, to in copied():
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, tmp_path / to)
    maturin = Path(sys.executable).with_name("maturin")
    command = [maturin, "pep517", "write-dist-info", "--locked", "--metadata-directory", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("out/sdcp-*.dist-info/licenses/LICENSE"))
