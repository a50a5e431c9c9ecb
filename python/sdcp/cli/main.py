"""The entry point of `sdcp`. It turns every foreseen failure into one line and an exit status."""

import signal
import sys
import warnings
from contextlib import suppress
from typing import NoReturn

from sdcp.errors import SdcpError
from sdcp.process import leave


def main() -> NoReturn:
    # Until a command has something to clean up, Ctrl-C just ends it, in mid-import too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.showwarning = _warn
    import typer

    from sdcp.cli.commands import app

    try:
        status = app(sys.argv[1:] or ["--help"], "sdcp", standalone_mode=False) or 0
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "sdcp")
        message = f"{error.format_message().rstrip('.')}; see `{command} --help`"
        status = _complain(message, error.exit_code)
    except SdcpError as error:
        status = _complain(str(error))
    leave(status)


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    _complain(str(message))


def _complain(message: str, status: int = 1) -> int:
    with suppress(OSError, AttributeError):
        sys.stderr.write(f"sdcp: {' '.join(message.splitlines())}\n")
    return status
