"""A router and two verifiers on loopback, each with its own cache daemon, as on three hosts."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.launch import listening
from bench.served import Server
from sdcp.transport.tls.pki import init_ca, issue

_VERIFIER_HOSTS = (1, 2)


class Hosts:
    """Starts the roles. `daemons` has the process of each verifier's daemon, by its URI."""

    def __init__(self, folder: Path, stack: ExitStack, target: str, config: str) -> None:
        self._folder, self._stack = folder, stack
        init_ca(folder)
        places = [("router", 0), ("cache", 0)]
        places += [(role, host) for host in _VERIFIER_HOSTS for role in ("cache", "verifier")]
        with ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in places]
            ports = [each.getsockname()[1] for each in sockets]
        self._uris = {p: f"https://127.0.0.1:{port}" for p, port in zip(places, ports, strict=True)}
        for (role, host), uri in self._uris.items():
            issue(folder, role, uri, folder / f"{role}-{host}")
        caches = [uri for (role, _), uri in self._uris.items() if role == "cache"]
        (folder / "sdcp.toml").write_text(
            f'target = "{target}"\nlog.level = "off"\nnode.ca = "ca.crt"\n'
            f'node.routers = ["{self._uris["router", 0]}"]\n'
            f"cache.peers = {caches}\ncache.trusted_caches = {caches}\n{config}"
        )
        self._start("cache", 0)
        self.daemons = {self._uris["verifier", h]: self._start("cache", h) for h in _VERIFIER_HOSTS}
        for host in _VERIFIER_HOSTS:
            self._start("verifier", host)
        url, pid = stack.enter_context(listening("sdcp router", self._command("router", 0)))
        self.server = Server(url, pid, folder)

    def _command(self, role: str, host: int) -> list[str]:
        files = {"config": "sdcp.toml", "cert": f"{role}-{host}.crt", "state-dir": f"host-{host}"}
        flags = [f"--{flag}={self._folder / name}" for flag, name in files.items()]
        return [sys.executable, "-m", "sdcp", role, *flags]

    def _start(self, role: str, host: int) -> subprocess.Popen[bytes]:
        process = self._stack.enter_context(subprocess.Popen(self._command(role, host)))
        self._stack.callback(process.terminate)
        return process

    def mend(self) -> None:
        """Starts the daemons that have died, and waits until both verifiers can serve."""
        for host in _VERIFIER_HOSTS:
            if self.daemons[uri := self._uris["verifier", host]].poll() is not None:
                self.daemons[uri] = self._start("cache", host)
        while True:
            metrics = self.server.metrics()
            if metrics["sdcp_scrape_up", "verifier"] == len(_VERIFIER_HOSTS) and not (
                metrics["sdcp_instances_faulty", "router"] or metrics["sdcp_trouble", "verifier"]
            ):
                return
            time.sleep(0.2)


@contextmanager
def three_hosts(target: str, config: str) -> Iterator[Hosts]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield Hosts(Path(folder), stack, target, config)
