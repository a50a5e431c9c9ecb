"""The error for a client's schema or grammar."""

from sdcp.errors import SdcpError


class BadGrammar(SdcpError):
    """A client's schema or grammar is refused. The text follows its name: "is not JSON"."""
