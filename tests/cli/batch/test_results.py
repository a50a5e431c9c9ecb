import errno
import io
import json
import os
import shutil
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from sdcp.cli.batch import reader
from sdcp.cli.batch.results import Answer, open_results
from sdcp.cli.batch.spool import Spool
from sdcp.errors import SdcpError
from tests.support.commands import ROOT

FIXTURE = ROOT / "tests/fixtures/batch-v1"


def lines(**prompts):
    entries = (
        {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt}}
        for name, prompt in prompts.items()
    )
    return "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()


@contextmanager
def opened(path, data, model="m"):
    with closing(Spool()) as spool:
        spool.fill(reader.read(io.BytesIO(data), "in.jsonl"))
        with open_results(path, spool, [model]) as results:
            yield spool, results


def run(path, data, model="m"):
    """Answers what is left, and returns those ids. The prompt "no" is refused."""
    with opened(path, data, model) as (spool, results):
        for bad in spool.bad_lines():
            results.add_bad_line(bad)
        requests = list(spool.requests())
        for request in requests:
            refused = Answer(400, "id", {"error": {}}, ("invalid_value", "no"))
            answer = refused if b'"no"' in request.body else Answer(200, "id", {"model": model})
            results.add_answer(request, answer)
    return "".join(request.custom_id for request in requests)


def entries(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


ABC = lines(a="1", b="2", c="3")


def test_a_file_cut_at_any_byte_is_completed_to_the_same_file(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    data = lines(a="1", b="2")
    assert run(path, data) == "ab"
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert run(path, data) == "ab"[whole[: size + 1].count(b"\n") :]
        assert path.read_bytes() == whole
    path.write_bytes(whole[: whole.index(b"\n") + 5] + bytes(40))
    assert run(path, data) == "b" and path.read_bytes() == whole
    assert list(path.parent.iterdir()) == [path]


def test_after_mending_only_the_failed_lines_run_and_their_errors_go(path):
    assert run(path, lines(a="1") + b"{oops\n" + lines(c="no") + lines(a="4")) == "ac"
    errors = [(e["custom_id"], e["error"]["line"], e["error"]["code"]) for e in entries(path)[:2]]
    assert errors == [(None, 2, "invalid_json_line"), (None, 4, "duplicate_custom_id")]
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    assert run(link, lines(d="4", c="3", b="2", a="1")) == "dcb"
    assert [(e["custom_id"], e["error"]) for e in entries(path)] == [(n, None) for n in "adcb"]
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_an_output_that_an_editor_saved_is_still_progress(path):
    run(path, ABC)
    first, _, third = path.read_bytes().splitlines()
    path.write_bytes(b"\xef\xbb\xbf" + first + b"\r\n\r\n" + third)
    assert run(path, ABC) == "b"
    assert [entry["custom_id"] for entry in entries(path)] == ["a", "c", "b"]


@pytest.mark.parametrize(
    ("data", "model", "cause"),
    [
        (lines(x="1"), "m", 'line 1 .* "a", which the input does not have'),
        (lines(b="changed", a="1", c="3"), "m", "line 2 .* another request than is now on line 1"),
        (ABC.replace(b"POST", b"PUT"), "m", "another request"),
        (ABC, "other", 'from the model "m", which is not served'),
    ],
    ids=["another input", "edited", "spoilt", "another model"],
)
def test_answers_to_something_else_are_not_progress(path, data, model, cause):
    run(path, ABC)
    path.write_bytes(before := path.read_bytes() + b'{"id":"ba')
    with pytest.raises(SdcpError, match=cause):
        run(path, data, model)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (ABC, "line 1 .* is not a result"),
        (b"notes without a newline", "is not a result"),
        (bytes(100), "is not a result"),
        (b" " * 70_000 + b"x", "is not a result"),
        (b'{"id":"batch_req_1","custom_id":"a","response":null,"error":{}}\n', "is not a result"),
        (b'{"id":"batch_req_sdcp1_0","custom\n', "is not a result"),
        (b'{"id":"batch_req_sdcp1_0","error":{}}\nx\n', "line 2 .* or delete that line"),
        (b'{"id":"batch_req_sdcp2_0"}\n', "has version 2"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_is_not_its_own_is_left_alone(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(SdcpError, match=cause):
        run(path, ABC)
    assert path.read_bytes() == content


def test_nothing_follows_a_line_that_a_full_disk_tore(path, monkeypatch):
    write = os.write

    def fill_up(descriptor, data):
        write(descriptor, data[:30])
        monkeypatch.undo()  # there is room again
        raise OSError(errno.ENOSPC, "No space left")

    with opened(path, ABC) as (spool, results):
        monkeypatch.setattr(os, "write", fill_up)
        for request in spool.requests():
            with pytest.raises(SdcpError, match="No space left"):
                results.add_answer(request, Answer(200, "id", {}))
    assert run(path, ABC) == "abc"


def test_the_output_cannot_take_standard_error_too(path, monkeypatch):
    with path.open("w") as errors, pytest.raises(SdcpError, match="standard error goes to"):
        monkeypatch.setattr("sys.__stderr__", errors)
        run(path, ABC)


def test_an_output_that_cannot_record_progress_is_refused(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    os.mkfifo(path)
    for stream in (path, Path("-")):
        with pytest.raises(SdcpError, match="must be a regular file"):
            run(stream, ABC)
    with pytest.raises(SdcpError, match=r"cannot write .*No such file"):
        run(path.parent / "absent/out", ABC)


@pytest.mark.parametrize("content", [b"", b'{"id'], ids=["appended to", "replaced"])
def test_two_runs_cannot_write_one_file(path, content):
    path.write_bytes(content)
    with opened(path, ABC), pytest.raises(SdcpError, match="another sdcp batch"):
        run(path, ABC)
    assert run(path, ABC) == "abc"


def test_version_1_is_carried_on(path):
    shutil.copy(FIXTURE / "output.jsonl", path)
    assert run(path, (FIXTURE / "input.jsonl").read_bytes()) == "cd"
