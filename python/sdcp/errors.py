"""Errors that are meant for a user to read."""


class SdcpError(Exception):
    """An error for a user to read. Its text is one line that names the cause."""


class ModelError(SdcpError):
    """A model cannot be found, fetched or read."""


def one_line(error: BaseException) -> str:
    """Any exception's text, shortened to fit inside the text of an `SdcpError`."""
    return " ".join(str(error).split())[:300] or type(error).__name__
