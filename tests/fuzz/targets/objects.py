"""Stored objects: a page of KV, and the envelope in which the tiers keep it.

The first byte picks which, and whether the checksums are put right, which no fuzzer could do by
chance. The second is the size of the chunks in which an envelope arrives.
"""

import contextlib
import json
import time

import safetensors.numpy
import xxhash

from sdcp.cache.refs import Ref
from sdcp.cache.tiers import envelope
from sdcp.runner.kv_pages import PageFormat

PAGES = PageFormat(bytes(32), "layout", 48)
PREFIX = bytes(range(32))
REFS = [Ref("", "scopes/a", name) for name in ("target_kv-1", "draft_kv-1", "prompt")]
MAX_BYTES = 200


def sealed(payload):
    page = memoryview(bytearray(PAGES.size))
    PAGES.payload(page)[:] = payload
    PAGES.seal(page, PREFIX)
    return bytes(page)


def seeds():
    yield b"\0\0" + sealed(bytes(range(48)))
    yield b"\1\0" + sealed(bytes(48))
    for number, ref in enumerate(REFS):
        for writer in ("router", "verifier", "drafter", "cache"):
            for content in (b"", b"content", bytes(MAX_BYTES + 1)):
                header = envelope.header(ref, envelope.Metadata(writer, 2**40, 0), content)
                for mended in (2, 3):
                    yield bytes([4 * number + mended, 7]) + header + content


@contextlib.contextmanager
def target(folder):
    def check(data):
        mode, chunk, data = data[0], sum(data[1:2]) + 1, data[2:]
        if mode & 2:
            return check_envelope(folder / "object", REFS[mode // 4 % 3], mode & 1, chunk, data)
        return check_page(mode & 1, data)

    yield check


def check_page(mend, page):
    digest = xxhash.xxh3_128_hexdigest(page[1024:])
    if mend and (at := page.find(b'"xxh3_128": "')) >= 0:
        page = page[: at + 13] + digest.encode() + page[at + 45 :]
    if not PAGES.is_sound(memoryview(page), PREFIX):
        assert len(page) != PAGES.size or page != sealed(page[1024:])
        return False
    assert safetensors.numpy.load(page)["kv"].tobytes() == PAGES.payload(memoryview(page))
    metadata = json.loads(page[8:1024])["__metadata__"]
    assert (metadata["model"], metadata["prefix"]) == (bytes(32).hex(), PREFIX.hex())
    assert metadata["xxh3_128"] == xxhash.xxh3_128_hexdigest(page[1024:])
    assert not PAGES.is_sound(memoryview(page), bytes(32))
    return True


def check_envelope(path, ref, mend, chunk, data):
    content = data[envelope.HEADER_BYTES :]
    if mend:
        fields = data[:24] + xxhash.xxh3_128_digest(content)
        data = fields + xxhash.xxh3_64_digest(fields + str(ref).encode()) + content
    chunks = [data[at : at + chunk] for at in range(0, len(data), chunk)]
    label = None
    with contextlib.suppress(envelope.Damaged):
        label = envelope.unpack(ref, chunks, str(path), MAX_BYTES)
    assert path.exists() == (label is not None)
    if label is None:
        return False
    assert path.read_bytes() == content == data[envelope.HEADER_BYTES :]
    path.unlink()
    assert label.size == len(content) <= MAX_BYTES and label.expires_unix_s > time.time() - 60
    assert label.writer != "drafter" or ref.name.startswith("draft_kv")
    # But for the expiry, which a float rounds, the header is the one that we would write.
    again = envelope.header(ref, label._replace(expires_unix_s=0), content)
    assert (again[:8], again[16:40]) == (data[:8], data[16:40])
    with contextlib.suppress(envelope.Damaged):
        assert not envelope.unpack(ref._replace(space="scopes/b"), chunks, str(path), MAX_BYTES)
    return True
