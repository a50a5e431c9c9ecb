"""The base of every error that is meant for a user to read."""


class SdcpError(Exception):
    """Its text is one line that names the cause."""
