"""Runs a server on loopback for as long as a benchmark needs it."""

import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import httpx

from bench.client import connect
from sdcp.errors import SdcpError


@contextmanager
def listening(
    name: str, command: Sequence[str], environ: Mapping[str, str] | None = None
) -> Iterator[tuple[str, int]]:
    """Runs `command` with a free `--port`, and yields its URL and pid once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environ) as process:
        try:
            while not _healthy(url):
                if process.poll() is not None:
                    raise SdcpError(f"{name} did not start")
                time.sleep(0.2)
            yield url, process.pid
        finally:
            process.terminate()


def _healthy(url: str) -> bool:
    with suppress(httpx.TransportError), connect() as client:
        return client.get(f"{url}/health").status_code == 200
    return False
