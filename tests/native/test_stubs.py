import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.full
def test_the_stubs_describe_the_extension(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", "sdcp._native.wire", "sdcp._native.sampling"],
        cwd=tmp_path,
        env=os.environ
        | {"MYPYPATH": str(ROOT / "python"), "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
