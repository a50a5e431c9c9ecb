"""Finer failures than a role needs, for which HTTP has statuses of their own."""

from sdcp.cache.base import Conflict, Denied, Unavailable


class Malformed(Denied):
    """Not a reference, or not a record."""


class Stale(Conflict):
    """The precondition failed."""


class Full(Unavailable):
    """There is no room, and nothing was written."""
