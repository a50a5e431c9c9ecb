"""The entry point of `sdcp`. It turns every foreseen failure into one line and an exit status."""

import signal
import sys
import warnings
from typing import NoReturn

from sdcp.cli.output import note
from sdcp.errors import SdcpError
from sdcp.process import leave


def main() -> NoReturn:
    # Until a command has something to clean up, Ctrl-C just ends it, in mid-import too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.showwarning = lambda message, *_, **__: _complain(message)
    import typer

    from sdcp.cli.commands import app

    status = 1
    try:
        status = app(sys.argv[1:] or ["--help"], "sdcp", standalone_mode=False) or 0
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "sdcp")
        _complain(f"{error.format_message().rstrip('.')}; see `{command} --help`")
        status = error.exit_code
    except SdcpError as error:
        _complain(error)
    leave(status)


def _complain(message: object) -> None:
    note(f"sdcp: {' '.join(str(message).splitlines())}")
