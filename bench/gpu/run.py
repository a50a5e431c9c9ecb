#!/usr/bin/env python3
"""The command of a GPU bundle: unpacks the wheels beside it, and runs `bench.gpu` on them.

`run --exec COMMAND...` runs any other command with those packages. Nothing is installed.
"""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def unpack(bundle: Path, folder: Path) -> list[str]:
    """Fills `folder`, so that the bundle itself is never written to. Returns the import path."""
    wheels = sorted(bundle.glob("wheels/*.whl"))
    if not any(wheel.name.startswith("sdcp-") for wheel in wheels):
        raise SystemExit(f"error: {bundle} has no wheel of sdcp; `make gpu-bundle` builds one")
    for wheel in wheels:
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder / "site")
        except (OSError, zipfile.BadZipFile) as error:
            raise SystemExit(f"error: cannot unpack {wheel}: {error}") from None
    shutil.copytree(bundle / "source", folder / "source")
    return [str(folder / "site"), str(folder / "source")]


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="sdcp-bundle-") as temporary:
        path = unpack(Path(__file__).resolve().parent, Path(temporary))
        sys.path[:0] = path
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join([*path, *inherited])
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # else each stage compiles the wheels anew
        os.environ["PYTHONSAFEPATH"] = (
            "1"  # the current folder may be a checkout of another version
        )
        if sys.argv[1:2] == ["--exec"] and sys.argv[2:]:
            raise SystemExit(subprocess.call(sys.argv[2:]))
        runpy.run_module("bench.gpu", run_name="__main__")


if __name__ == "__main__":
    main()
