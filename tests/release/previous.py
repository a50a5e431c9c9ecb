"""Builds earlier releases from the git history, to run beside the current code.

`python -m tests.release.previous` builds them all, and prints the folder of each.
"""

import fcntl
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# The commits that the current code must upgrade from and share a cluster with.
RELEASES = ("a75c3f5",)

_ROOT = Path(__file__).parents[2]
_BUILT = _ROOT / "target" / "previous"


def installed(release):
    """The folder that holds a release's `sdcp` package, built on first use.

    It has no dependencies. Put it first in PYTHONPATH, and this interpreter supplies them.
    The release's `tests.support` is there too, since test engines import their own time's modules.
    """
    folder = _BUILT / release
    _BUILT.mkdir(parents=True, exist_ok=True)
    with (_BUILT / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=_BUILT) as scratch:
                source, site = Path(scratch, "source"), Path(scratch, "site")
                _export(release, source)
                _install(source, site)
                shutil.copytree(source / "tests" / "support", site / "tests" / "support")
                site.rename(folder)  # last, so that an interrupted build is never taken for whole
    return folder


def _export(release, source):
    archive = subprocess.run(["git", "archive", release], cwd=_ROOT, capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"release {release} is not in this clone; fetch the history, as with "
            f"`git fetch --unshallow` ({archive.stderr.decode().strip()})"
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(source, filter="data")


def _install(source, site):
    # Cargo tells our crates' versions apart only by file times. In the checkout's target folder,
    # either build could take the other's Rust code for its own.
    environ = os.environ | {"CARGO_TARGET_DIR": str(source / "target")}
    command = [Path(sys.executable).with_name("uv"), "pip", "install", "--system-certs"]
    command += ["--python", sys.executable, "--no-deps", "--target", site]
    command += ["--build-constraints", source / "constraints.txt", source]
    build = subprocess.run(command, env=environ, capture_output=True, text=True)
    if build.returncode:
        raise RuntimeError(f"the release does not build:\n{build.stderr}")


if __name__ == "__main__":
    for each in RELEASES:
        print(installed(each))
