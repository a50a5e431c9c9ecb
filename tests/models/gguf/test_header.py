import io
import re
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest

from sdcp.models.gguf import header
from tests.support.tiny_gguf import tiny_gguf

STRING, ARRAY, FLOAT32 = 8, 9, 6


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(data):
    return struct.pack("<Q", len(data)) + data


def key(layout, *values, name=b"k"):
    return text(name) + struct.pack(f"<{layout}", *values)


def test_a_header_is_read_as_the_gguf_package_reads_it(tmp_path):
    extra = {"a.flag": True, "a.reals": [0.5, -2.0], "a.text": "é\0", "a.signed": -7}
    path = tiny_gguf(tmp_path / "a.gguf", metadata=extra | {"tokenizer.ggml.merges": ["a b"]})
    theirs = gguf.GGUFReader(path)
    with path.open("rb") as stream:
        ours = header.parse(lambda _: stream.read(7))  # every field straddles some chunk
    fields = {name: each.contents() for name, each in theirs.fields.items() if "GGUF." not in name}
    np.testing.assert_equal(ours.metadata.values, fields)
    data = ours.aligned(ours.size)
    assert [(t.name, t.shape[::-1], t.kind, data + t.offset) for t in ours.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type, t.data_offset) for t in theirs.tensors
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs", "not GGUF: it begins with b'vers'"),
        (start(version=1), "has version 1"),
        (start(version=3 << 24), "is big-endian"),
        (start(tensors=1 << 60), f"claims {1 << 60} tensors"),
        (start(keys=1 << 32), f"claims {1 << 32} keys"),
        (start(keys=1) + struct.pack("<Q", 1 << 40), "bytes in a name"),
        (start(keys=1) + key("I", 0, name=b"a\nb"), r"is named b'a\\nb'"),
        (start(keys=1) + key("IQ", STRING, 1 << 63), "its header claims"),
        (start(keys=1) + key("I", STRING) + text(b"\xff"), "k is not UTF-8"),
        (start(keys=1) + key("IIQ", ARRAY, STRING, 1 << 22), "4194304 strings in k"),
        (start(keys=1) + key("IIQ", ARRAY, FLOAT32, 1 << 62), "numbers in k"),
        (start(keys=1) + key("IIQ", ARRAY, ARRAY, 1), "k has values of type 9"),
        (start(keys=1) + key("I", 99), "k has values of type 99"),
        (start(keys=2) + key("IB", 0, 0) * 2, "has k twice"),
        (start(keys=1) + key("II", 4, 48, name=b"general.alignment"), "not a power of two"),
        (start(tensors=1) + key("I", 5), "5 dimensions in k"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_without_reading_on(data, cause):
    stream = io.BytesIO(data.ljust(2 << 20, b"\0"))
    with pytest.raises(header.Refused, match=cause):
        header.parse(stream.read)
    assert stream.tell() <= 1 << 20


def test_a_header_that_ends_anywhere_is_cut_short():
    data = start(1, 2) + key("IIQ", ARRAY, STRING, 2) + text(b"ab") * 2
    data += key("IIQf", ARRAY, FLOAT32, 1, 0.5, name=b"j") + key("IQIQ", 1, 32, 0, 0)
    assert header.parse(io.BytesIO(data).read).size == len(data)
    for size in range(len(data)):
        with pytest.raises(header.Refused, match=f"cut short.* after {size} bytes"):
            header.parse(io.BytesIO(data[:size]).read)


def test_the_limit_on_strings_is_for_all_arrays_together(monkeypatch):
    monkeypatch.setattr(header, "MAX_STRINGS", 5)
    arrays = [key("IIQ", ARRAY, STRING, 3, name=name) + text(b"") * 3 for name in (b"j", b"k")]
    with pytest.raises(header.Refused, match="3 strings in k, and the limit is 2"):
        header.parse(io.BytesIO(start(keys=2) + b"".join(arrays)).read)


@pytest.mark.full
def test_the_largest_header_that_is_allowed_stays_within_its_memory(tmp_path):
    # One wide character makes Python store each of a string's characters in four bytes.
    string, count = text("\U0001f600".encode() + b"a" * 19), header.MAX_STRINGS
    path = tmp_path / "large.gguf"
    path.write_bytes(start(keys=1) + key("IIQ", ARRAY, STRING, count) + string * count)
    assert path.stat().st_size > 0.95 * header.MAX_BYTES
    code = (
        "import sys; from sdcp.models.gguf.header import parse; parse(sys.stdin.buffer.read);"
        "print(open('/proc/self/status').read())"
    )
    with path.open("rb") as stream:
        status = subprocess.check_output([sys.executable, "-c", code], stdin=stream, text=True)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 512 << 10
