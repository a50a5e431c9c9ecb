"""Finds in DNS the hosts that URI patterns stand for. Only certificates say whom to trust."""

import asyncio
import logging
from collections.abc import Iterable
from itertools import chain

from sdcp.transport.patterns import Pattern, UriSet

log = logging.getLogger(__name__)

SERVICE = "_sdcp._tcp"
MAX_HOSTS = 1024  # of one pattern
_PERIOD_S = 5.0
_LOOK_UP_S = 3.0


class Discovery:
    """The current base URIs of a list: those it names, and the SRV records of each pattern."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = UriSet(entries)
        self._found: dict[Pattern, list[str]] = {}
        self.members = self._entries.named  # a new list after each change

    async def follow(self) -> None:
        """Keeps `members` current until cancelled. Without patterns it returns at once."""
        await asyncio.gather(*map(self._follow, self._entries.patterns))

    async def _follow(self, pattern: Pattern) -> None:
        last_error = None
        while True:
            try:
                hosts = await _hosts(f"{SERVICE}.{pattern.domain}.")
            except LookupError as error:  # The last answer stands: its hosts may well be there.
                if last_error is not type(error.__cause__):
                    log.warning("cannot find the hosts of %s: %s", pattern, error)
                last_error = type(error.__cause__)
            else:
                last_error = None
                self._take(pattern, hosts)
            await asyncio.sleep(_PERIOD_S if self._found.get(pattern) else _PERIOD_S / 5)

    def _take(self, pattern: Pattern, hosts: Iterable[str]) -> None:
        names = (host.lower().partition(".") for host in hosts)
        uris = {pattern.on(label) for label, _, domain in names if domain == pattern.domain}
        found = sorted(filter(pattern.matches, uris))[:MAX_HOSTS]
        if found != self._found.get(pattern):
            log.info("%s stands for %d hosts", pattern, len(found))
            self._found[pattern] = found
            self.members = list(dict.fromkeys(chain(self._entries.named, *self._found.values())))


async def _hosts(name: str) -> list[str]:
    """The targets of a name's SRV records. Raises LookupError, also if there are none."""
    from dns import asyncresolver, exception  # slow to import, and only patterns need it

    try:
        records = await asyncresolver.resolve(name, "SRV", lifetime=_LOOK_UP_S)
    except (exception.DNSException, OSError) as error:
        raise LookupError(str(error)) from error
    return [record.target.to_text(omit_final_dot=True) for record in records]
