"""`python -m bench.gpu`."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import sdcp
from bench import gpu

PACKAGE = Path(sdcp.__file__).parent


@pytest.mark.full
def test_the_smoke_mode_tests_and_measures_what_is_in_the_wheel(tmp_path):
    with zipfile.ZipFile(tmp_path / "sdcp.whl", "w") as wheel:
        for file in [*PACKAGE.rglob("*.py"), *PACKAGE.glob("*.so")]:
            wheel.write(file, file.relative_to(PACKAGE.parent))
    command = [sys.executable, "-m", "bench.gpu", tmp_path / "sdcp.whl", "--device", "cpu"]
    result = subprocess.run(command, cwd=gpu.TESTS.parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for part in ("/site/sdcp/__init__.py", " passed", "graphs and flex", "2 x 5 rows"):
        assert part in result.stdout


@pytest.mark.parametrize(
    ("device", "cause"), [("cuda", "sees no CUDA device"), ("cpu", "cannot unpack absent.whl")]
)
def test_it_says_what_is_missing(device, cause, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu", "absent.whl", "--device", device])
    with pytest.raises(SystemExit, match=cause):
        gpu.main()
