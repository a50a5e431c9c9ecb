import io
import json

import pytest

from sdcp.cli.batch import reader
from sdcp.cli.batch.reader import BadLine, Request
from sdcp.errors import SdcpError


def line(**changes):
    entry = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "hi"}}
    return json.dumps(entry | changes, ensure_ascii=False).encode(errors="backslashreplace")


def read(data, model=None):
    return list(reader.read(io.BytesIO(data), "in.jsonl", model))


TEXT = "a\u2028b\x85c\u2029\ufeff é \ud800"
LINES = [line(body={"prompt": TEXT}), line(custom_id="b")]
BOM = b"\xef\xbb\xbf"


@pytest.mark.parametrize(
    "data",
    [
        b"\n".join(LINES),
        BOM + b"\r\n".join(LINES) + b"\r\n",
        b"\r".join(LINES) + b"\r",
        BOM + b"\r\n \t\r\n" + b"\n\n\n".join(LINES) + b"\n\n ",
        b"".join(BOM + each + b"\n" for each in LINES),  # two files, joined
        b"\n".join(json.dumps(json.loads(each), separators=",:").encode() for each in LINES),
    ],
)
def test_a_file_as_people_save_it_is_read_as_a_clean_one(data):
    clean = read(b"\n".join(LINES) + b"\n")
    assert json.loads(clean[0].body) == {"prompt": TEXT}
    assert [(*each[1:], each.digest) for each in read(data)] == [
        (*each[1:], each.digest) for each in clean
    ]


@pytest.mark.parametrize(
    ("data", "code", "cause"),
    [
        (b'{"custom_id": "a",', "invalid_json_line", "not JSON at column 19"),
        (b'{"custom_id": "\xe9"}', "invalid_json_line", "byte 16 is not UTF-8"),
        (b"[1]", "invalid_json_line", "not a JSON object"),
        (b"[" * 100_000, "invalid_json_line", "nests too deeply"),
        (b"1" * 5000, "invalid_json_line", "too long a number"),
        (line(custom_id=None), "invalid_custom_id", "custom_id must be a string"),
        (line(custom_id=7), "invalid_custom_id", "a string of 1 to 512 characters, not 7"),
        (line(custom_id="x" * 513), "invalid_custom_id", "1 to 512"),
        (line(method="GET"), "invalid_method", 'not "GET"'),
        (line(url="/v1/embeddings"), "invalid_url", "/v1/messages"),
        (line(url="http://host.invalid/v1/completions"), "invalid_url", "must be one of"),
        (line(url="//host.invalid/v1/completions"), "invalid_url", "must be one of"),
        (line(url="/v1/completions/../../metrics"), "invalid_url", "must be one of"),
        (line(url=["/v1/completions"]), "invalid_url", "not an array"),
        (line(body="hi"), "invalid_body", "must be an object"),
        (line(body={"stream": True}), "invalid_body", "stream must be false"),
        (line(body={"background": True}), "invalid_body", "background must be false"),
        (line(body={"top_p": float("nan")}), "invalid_body", "not finite"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_line_has_its_number_and_spares_the_next(data, code, cause):
    bad, good = read(b"\n" + data + b"\n" + line())
    assert (bad.line, bad.code) == (2, code) and cause in bad.message
    assert isinstance(good, Request) and good.line == 3


@pytest.mark.parametrize(("start", "end"), [(b"", b"\n"), (BOM, b"\r\n"), (BOM, b"\r")])
@pytest.mark.parametrize("over", [0, 1, 2, 3, 4, 5, 6, 3 << 20])
def test_the_limit_of_a_line_is_exact(monkeypatch, start, end, over):
    monkeypatch.setattr(reader, "MAX_LINE_BYTES", len(line()))
    first, second = read(start + line(custom_id="a" * (1 + over)) + end + line())
    assert (isinstance(first, BadLine) and first.code) == (over > 0 and "line_too_long")
    assert isinstance(second, Request) and second.line == 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        *((line().decode().encode(name), "UTF-16") for name in ("utf-16", "utf-16-be", "utf-32")),
        (b"[" + line() + b"]\r\n", "JSON array"),
        (b"[" + b",".join([line()] * 20) + b"]\n", "JSON array"),
        (BOM + b"[\n" + line() + b",\n" + line() + b"\n]\n", "JSON array"),
        (json.dumps(json.loads(line()), indent=2).encode(), "indented JSON"),
        (BOM + b"\r\n", "has no requests"),
        (b"\n" * 11, "over 10 lines"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_file_of_another_kind_gets_one_message(monkeypatch, data, cause):
    monkeypatch.setattr(reader, "MAX_LINES", 10)
    monkeypatch.setattr(reader, "MAX_LINE_BYTES", 500)
    with pytest.raises(SdcpError, match=cause):
        read(data)


def test_the_digest_covers_all_that_is_asked():
    lines = [line(), line(custom_id="b"), line(url="/v1/messages"), line(body={"prompt": "ho"})]
    requests = [*read(b"\n".join(lines)), *read(line(), "other")]
    assert len({request.digest for request in requests}) == 5
    assert json.loads(requests[-1].body) == {"prompt": "hi", "model": "other"}
