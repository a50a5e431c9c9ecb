"""Lists of base URIs, in which one entry can stand for a pool of hosts: `https://*.pool:7000`."""

import re
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from sdcp.limits import Check, Text
from sdcp.transport.uris import address, normalise, split

_PATTERN = re.compile(r"(https://[\w-]*)\*(\.[^*]+)", re.ASCII | re.IGNORECASE)


class Pattern(NamedTuple):
    """A base URI with a `*`, which stands for one or more last characters of the first label."""

    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.before}*{self.after}"

    @property
    def domain(self) -> str:
        return address(self.on("any"))[0].partition(".")[2]

    def on(self, label: str) -> str:
        return f"https://{label}{self.after}"

    def base_for(self, url: str) -> str | None:
        """The one base URI of this pattern that `url` could lie below."""
        try:
            start = split(url)[0].partition(".")[0]
        except ValueError:
            return None
        fits = start.startswith(self.before) and start != self.before and ":" not in start[6:]
        return start + self.after if fits else None

    def matches(self, uri: str) -> bool:
        return self.base_for(uri) == uri


def parse(entry: str) -> Pattern | str:
    """A pattern or a base URI, in canonical form. Raises ValueError with the cause."""
    if "*" not in "/".join(entry.split("/")[:3]):
        return normalise(entry)
    match = _PATTERN.fullmatch(entry)
    if match is None:
        raise ValueError(f"{entry!r} is not like https://*.DOMAIN or https://START*.DOMAIN")
    stand_in = f"{match[1]}x{match[2]}"
    try:
        example = normalise(stand_in)
    except ValueError as error:
        raise ValueError(str(error).replace(stand_in, entry)) from None
    if address(example)[0].rpartition(".")[2].isdigit():
        raise ValueError(f"{entry!r} has a * in an IP address, not in a name")
    return Pattern(match[1].lower(), example[len(match[1]) + 1 :])


def canonical(entry: str) -> str:
    return str(parse(entry))


UriPattern = Annotated[Text, Check(canonical)]  # an option that is a base URI or a pattern


class UriSet:
    """A set of base URIs, given by name or by pattern."""

    def __init__(self, entries: Iterable[str]) -> None:
        parsed = dict.fromkeys(map(parse, entries))
        self.named = [entry for entry in parsed if isinstance(entry, str)]
        self.patterns = [entry for entry in parsed if isinstance(entry, Pattern)]
        self._named = set(self.named)

    def __contains__(self, uri: str) -> bool:
        """Whether the set has `uri`, which must be in canonical form."""
        return uri in self._named or any(pattern.matches(uri) for pattern in self.patterns)

    def outside(self, other: "UriSet") -> list[str]:
        """The entries that stand for a base URI which `other` lacks."""
        return [uri for uri in self.named if uri not in other] + [
            str(mine)
            for mine in self.patterns
            if not any(
                mine.after == p.after and mine.before.startswith(p.before) for p in other.patterns
            )
        ]
