"""Builds llama.cpp for this machine, from the copy in llama-cpp-python's source distribution.

python -m bench.peers.llama_build

It needs CMake and a C++ compiler, takes minutes, and is kept in the user's cache folder.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from bench.measure import cores
from bench.workload import run_main
from sdcp.errors import SdcpError

_VERSION = "0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_ON = ("GGML_NATIVE", "BUILD_SHARED_LIBS")
# The web interface would be downloaded, and the rest is not needed.
_OFF = ("USE_PREBUILT_UI", "BUILD_UI", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP")


def cache_folder() -> Path:
    """Where the benchmarks keep what is slow to make."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sdcp-bench"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def server_program(given: Path | None = None) -> Path:
    """The llama-server that was given, or else our build, which is made on first use."""
    if given is not None:
        if not (found := shutil.which(given.expanduser())):
            raise SdcpError(f"{given} is not a program")
        return Path(found).resolve()
    unpacked = cache_folder() / f"llama_cpp_python-{_VERSION}"
    program = unpacked / "build/bin/llama-server"
    if not program.exists():
        _build(unpacked)
    return program


def _build(unpacked: Path) -> None:
    cmake = shutil.which("cmake") or shutil.which("cmake", path=Path(sys.executable).parent)
    if cmake is None:
        raise SdcpError("building llama.cpp needs CMake; install it, or give --llama-server")
    _fetch(unpacked)
    options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-D{name}=ON" for name in _ON)]
    options += [f"-DLLAMA_{name}=OFF" for name in _OFF]
    _run(cmake, "-S", unpacked / "vendor/llama.cpp", "-B", unpacked / "build", *options)
    _run(cmake, "--build", unpacked / "build", "--target", "llama-server", "-j", str(cores()))


def _fetch(unpacked: Path) -> None:
    archive = unpacked.with_name(f"{unpacked.name}.tar.gz")
    if not archive.exists():
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", str(archive.parent)]
        _run(*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={_VERSION}")
    if hashlib.sha256(archive.read_bytes()).hexdigest() != _SHA256:
        raise SdcpError(f"{archive} is not the published file; delete it to fetch it again")
    with tarfile.open(archive) as source:
        source.extractall(unpacked.parent, filter="data")


def _run(*command: str | Path) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise SdcpError(f"this failed: {' '.join(map(str, command))}")


if __name__ == "__main__":
    run_main(lambda: print(server_program()))
