"""A certificate authority in a folder, for tests that talk over real sockets."""

import itertools
from pathlib import Path

from sdcp.transport.h2.server import listen
from sdcp.transport.tls.pki import init_ca, issue


class Authority:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.ca = self.folder / "ca.crt"
        self._serial = itertools.count()
        init_ca(self.folder)

    def credentials(self, role, uri=None):
        """For a peer that only makes requests, or whose URI is already known."""
        name = f"{role}-{next(self._serial)}"
        return issue(self.folder, role, uri or f"https://{name}.invalid", self.folder / name)

    def endpoint(self, role, prefix=""):
        """(listening socket, base URI, credentials) on a free loopback port."""
        listener = listen("127.0.0.1", 0)
        uri = f"https://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        return listener, uri, self.credentials(role, uri)
