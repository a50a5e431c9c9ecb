"""Certificate files that change as those of a Kubernetes secret do."""

import asyncio
import shutil
import ssl
import tempfile
from pathlib import Path

from sdcp.transport.tls.credentials import Credentials


class SecretVolume:
    """Each name is a link through `..data`, which one rename points at a new folder."""

    def __init__(self, folder, issued):
        folder.mkdir()
        self._data, self._files = folder / "..data", {}
        paths = [folder / name for name in ("ca.crt", "tls.crt", "tls.key")]
        for path in paths:
            path.symlink_to(f"..data/{path.name}")
        self.credentials = Credentials(*paths)
        self.update(issued, [issued])

    def update(self, pair=None, trust=None):
        if pair:
            self._files |= {"tls.crt": pair.cert.read_bytes(), "tls.key": pair.key.read_bytes()}
        if trust:
            self._files["ca.crt"] = b"".join(each.ca.read_bytes() for each in trust)
        new = Path(tempfile.mkdtemp(prefix="..", dir=self._data.parent))
        for name, content in self._files.items():
            (new / name).write_bytes(content)
        old = self._data.resolve() if self._data.exists() else None
        (link := self._data.with_name("..data_tmp")).symlink_to(new.name)
        link.replace(self._data)
        if old:
            shutil.rmtree(old)


def der(cert):
    return ssl.PEM_cert_to_DER_cert(cert.read_text())


async def shown(host, port, context):
    """The certificate that a server gives a new connection."""
    _, writer = await asyncio.open_connection(host, port, ssl=context)
    try:
        return writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    finally:
        writer.transport.abort()
