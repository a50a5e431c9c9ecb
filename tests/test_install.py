"""The project works when it is installed somewhere else, with only its declared dependencies."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.tiny_models import assert_greedy, tiny_model

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[1]
TOOLS = Path(sys.executable).parent
PROMPT = "Drafts may be wrong."


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    environment["CARGO_TARGET_DIR"] = str(ROOT / "target")  # saves compiling the dependencies
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def built_wheel(folder):
    run(TOOLS / "maturin", "build", "--release", "--locked", "--out", folder, cwd=ROOT)
    [wheel] = folder.glob("*.whl")
    assert "-cp311-abi3-" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    for ending in ("api/dashboard/index.html", "sdcp/py.typed", "_native/wire.pyi", "LICENSE"):
        assert any(name.endswith(ending) for name in names), ending
    return wheel


@pytest.mark.parametrize(("source", "family"), [("wheel", "gpt2"), ("git", "llama")])
def test_the_commands_work_outside_the_checkout(tmp_path, source, family):
    package = built_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    install = [TOOLS / "uv", "pip", "install", "--system-certs", "--python", python]
    run(*install, "--constraint", ROOT / "constraints.txt", package, cwd=tmp_path)

    model = tiny_model(tmp_path / "model", family)
    flags = ["--raw", "--json", "--target", model, "--draft", model, "--max-tokens", "12"]
    answer = json.loads(run(python.with_name("sdcp"), "generate", PROMPT, *flags, cwd=tmp_path))
    assert_greedy(model, list(PROMPT.encode()), answer["token_ids"])
    assert len(answer["token_ids"]) == 12 and answer["accepted"] > 0

    if source == "wheel":
        flags = [model, "--draft", model, "--m-max", "2", "--json"]
        plan = json.loads(run(python.with_name("sdcp"), "plan", *flags, cwd=tmp_path))
        words = plan["flags"].split()
        assert float(words[words.index("--acceptance") + 1]) > 0.7
