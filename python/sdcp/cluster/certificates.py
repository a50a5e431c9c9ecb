"""Watches the dates of certificates, and renews those that `serve` has issued."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from sdcp.errors import SdcpError
from sdcp.transport.base import Identity
from sdcp.transport.tls import pki
from sdcp.transport.tls.credentials import Validity, read_certificates

log = logging.getLogger(__name__)

_RENEW_S = 1.0
_RENEWED_WITH = 1 / 3  # of its life left
_WARNED_WITH = 1 / 4
_LONGEST_WARNING = timedelta(days=30)
_WARN_EVERY_S = 86_400


class Expiry:
    """Warns daily of a certificate that will soon expire, and says when it cannot be used."""

    def __init__(self, validity: Callable[[], Validity]) -> None:
        self._validity = validity
        self._warned_at = -math.inf

    async def trouble(self) -> str | None:
        validity = self._validity()
        if (trouble := validity.trouble()) is not None:
            return trouble
        if validity.left > min(_WARNED_WITH * validity.life, _LONGEST_WARNING):
            self._warned_at = -math.inf
        elif time.monotonic() > self._warned_at + _WARN_EVERY_S:
            self._warned_at = time.monotonic()
            log.warning("%s expires on %s: renew it", validity.path, validity.end_text)
        return None


def _is_due(path: Path) -> bool:
    validity = Validity.of(read_certificates(path)[0], path)
    return validity.trouble() is not None or validity.left < _RENEWED_WITH * validity.life


def renew_authority(folder: Path) -> None:
    """Gives an authority of our own new dates, if it needs them."""
    if _is_due(folder / "ca.crt") and pki.renew_ca(folder):
        log.info("renewed the authority in %s", folder)


async def keep_renewed(authority: Path, issued: Sequence[tuple[Identity, Path]]) -> NoReturn:
    """Issues each certificate again when its end nears, or the clock has left its dates."""
    failure = ""
    while True:
        await asyncio.sleep(_RENEW_S)
        try:
            renew_authority(authority)
            for (role, uri), cert in issued:
                if _is_due(cert):
                    pki.issue(authority, role, uri, cert.with_suffix(""))
        except SdcpError as error:
            if str(error) != failure:
                log.warning("cannot renew certificates: %s", error)
            failure = str(error)
        else:
            failure = ""
