"""Runs a batch from its input file to its output file."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from sdcp import process
from sdcp.cli import output
from sdcp.cli.batch import reader
from sdcp.cli.batch.progress import Progress
from sdcp.cli.batch.results import Answer, Results, open_results
from sdcp.cli.batch.sender import Sender
from sdcp.cli.batch.spool import Spool
from sdcp.cli.endpoint import Endpoint
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError

SOME_FAILED = 3  # the exit status; 1 and 2 are for a run that could not go on or begin


@dataclass(frozen=True)
class Batch:
    """What to answer, and how."""

    source: Path
    output: Path
    model: str | None  # replaces that of every line
    concurrency: int
    patience_s: float


def run(batch: Batch, settings: Settings, server: Endpoint | None) -> int:
    """Returns the exit status. With no `server`, the models of `settings` run in this process."""
    try:
        with closing(Spool()) as spool:
            _read(batch, spool)
            own = [] if server else [settings.target_name, *settings.adapter_sources]
            models = server.models(batch.patience_s) if server else own
            if batch.model not in (None, *models):
                raise SdcpError(output.printable(f"--model must be one of {', '.join(models)}"))
            with open_results(batch.output, spool, models) as results:
                return _answer(batch, settings, server, spool, results)
    except sqlite3.Error as error:
        raise SdcpError(f"cannot copy {batch.source} to the temporary folder: {error}") from None


def _read(batch: Batch, spool: Spool) -> None:
    try:
        with batch.source.open("rb") as file:
            spool.fill(reader.read(file, str(batch.source), batch.model))
    except OSError as error:
        raise SdcpError(f"cannot read {batch.source}: {error.strerror}") from None


def _answer(
    batch: Batch, settings: Settings, server: Endpoint | None, spool: Spool, results: Results
) -> int:
    progress = Progress(spool.lines, spool.answered)

    def record(request: reader.Request, answer: Answer) -> None:
        results.add_answer(request, answer)
        if answer.error is None:
            progress.succeed(answer.body)
        else:
            progress.fail(request.line, answer.error[1])

    async def send(endpoint: Endpoint) -> None:
        sender = Sender(endpoint, batch.patience_s, record, progress.warn)
        with progress.running():
            await sender.run(spool.requests(), min(batch.concurrency, spool.unanswered))

    async def work() -> None:
        if server is not None:
            await send(server)
        else:
            from sdcp.cluster.private import with_own_api  # slow to import

            await with_own_api(settings, output.note, lambda url, key: send(Endpoint(url, key)))

    try:
        for bad in spool.bad_lines():
            results.add_bad_line(bad)
            progress.fail(bad.line, bad.message)
        number = process.run(work()) if spool.unanswered else None
    finally:
        output.note(progress.summary())
    if number is not None:
        return 128 + number
    return SOME_FAILED if progress.failed else 0
