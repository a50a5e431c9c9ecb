"""The error that every reader of a model raises."""

from sdcp.errors import SdcpError


class ModelError(SdcpError):
    """A model cannot be found, fetched or read."""
