"""The files of `sdcp batch`. The first byte picks: an input, or an output to carry on from."""

import contextlib
import io
import json

from sdcp.cli.batch import reader
from sdcp.cli.batch.results import Answer, open_results
from sdcp.cli.batch.spool import Spool
from sdcp.errors import SdcpError
from tests.support.commands import ROOT

FIXTURE = ROOT / "tests/fixtures/batch-v1"
INPUT = (FIXTURE / "input.jsonl").read_bytes()


def seeds():
    yield b"\0" + INPUT
    yield b"\0\xef\xbb\xbf" + (INPUT + b"\n" + INPUT).replace(b"\n", b"\r\n")
    yield b"\0[" + INPUT.splitlines()[0] + b"]"
    yield b"\1" + (FIXTURE / "output.jsonl").read_bytes()


@contextlib.contextmanager
def target(folder):
    path = folder / "output.jsonl"
    yield lambda data: check(path, *((INPUT, data[1:]) if data[:1] == b"\1" else (data[1:], b"")))


def check(path, source, earlier):
    """A refusal changes nothing. Otherwise each line ends with one result, and is not run again."""
    path.write_bytes(earlier)
    try:
        lines, _ = run(path, source)
    except SdcpError:
        assert path.read_bytes() == earlier
        return False
    assert run(path, source) == (lines, 0)
    assert len({json.loads(line)["id"] for line in path.read_bytes().split(b"\n")[:-1]}) == lines
    return True


def run(path, source):
    with contextlib.closing(Spool()) as spool:
        spool.fill(reader.read(io.BytesIO(source), "input"))
        with open_results(path, spool, ["m"]) as results:
            for bad in spool.bad_lines():
                assert bad.message.isprintable()
                results.add_bad_line(bad)
            for request in spool.requests():
                assert request.route in reader.ROUTES
                assert not json.loads(request.body.decode()).get("stream")
                results.add_answer(request, Answer(200, "", {"model": "m"}))
        return spool.lines, spool.unanswered
