"""Commit logs. The first byte picks: raw records, calls on a log file, or damage to such a file."""

import asyncio
import contextlib
import struct
from pathlib import Path

from sdcp._native import wire
from sdcp.cache import records
from sdcp.cache.base import CacheError, Conflict, Malformed, Missing, Stale
from sdcp.cache.logstore.embedded import EmbeddedLogs
from sdcp.cache.logstore.log_file import LogFile
from sdcp.errors import SdcpError
from sdcp.protocol import log

START = bytes(32)
SPACES = ("sessions/a", "sessions/b")
_PATCH = struct.Struct("<HB")


def chain():
    digest, count = START, 0
    for number, (epoch, emitted) in enumerate([(1, [5, 6]), (1, [7]), (2, []), (2, [2**32 - 1])]):
        if number in (0, 2):
            yield wire.encode({"epoch": epoch})
        digest, count = wire.chain_extend(digest, emitted), count + len(emitted)
        commit = {"epoch": epoch, "round": number + 1, "emitted": emitted, "committed": count}
        yield wire.encode(commit | {"digest": digest, "x_origins": bytes(len(emitted))})


def seeds():
    whole = list(chain())
    for count in range(len(whole) + 1):
        yield b"\0" + b"".join(whole[:count])
    yield b"\0" + b"".join([*whole, whole[1]])
    yield b"\1" + bytes([0, 0, 1, 3, 2, 3, 8, 0, 9, 255, 6, 0, 2, 1, 3, 3, 4, 0, 0, 0, 5, 0])
    yield b"\2"
    # SQLite fills a page from its end.
    for page in (1, 2, 3):
        for back in range(1, 400, 23):
            yield b"\2" + _PATCH.pack(page * 4096 - back, 0x41)


@contextlib.contextmanager
def target(folder):
    path = folder / "log.sqlite"
    with contextlib.closing(LogFile(fresh(path))) as file, file.transaction():
        for space in SPACES:
            etag = file.create(space)
            for record in chain():
                (etag,) = file.extend([extension(space, etag, record)])
    sound = path.read_bytes()
    with asyncio.Runner() as runner:
        checks = (
            check_records,
            lambda data: check_calls(fresh(path), data),
            lambda data: runner.run(check_damage(fresh(path), sound, data)),
        )
        yield lambda data: checks[data[0] if data[0] < len(checks) else 0](data[1:])


def fresh(path):
    for ending in ("", "-wal", "-shm"):
        Path(f"{path}{ending}").unlink(missing_ok=True)
    return path


def extension(space, etag, data):
    return records.LogWrite(space, etag, data, records.inspect(data))


def check_records(data):
    with contextlib.suppress(Malformed, Conflict):
        infos = records.inspect(data, many=True)
        records.admit(records.EMPTY_EPOCH, infos)
        assert infos == sorted(infos, key=lambda info: (info[0], not info[1]))
    with contextlib.suppress(log.BrokenLog):
        unlinked = log.replay(data, None)
        assert unlinked.round == 0 or unlinked.last_commit["committed"] == len(unlinked.tokens)
    try:
        history = log.replay(data, START)
    except log.BrokenLog:
        return False
    assert history.digest == wire.chain_extend(START, history.tokens)
    assert history.tokens == unlinked.tokens
    # A fenced verifier's commit changes nothing.
    if history.epoch:
        late = {"round": history.round + 1, "emitted": [1], "committed": len(history.tokens) + 1}
        late |= {"epoch": history.epoch - 1, "digest": wire.chain_extend(history.digest, [1])}
        assert log.replay(data + wire.encode(late), START) == history
    return True


def check_calls(path, data):
    """The file against a model of it: for each space, a tag, an epoch and the bytes."""
    file, model = LogFile(path), {}
    try:
        for call, value in zip(data[:48:2], data[1::2], strict=False):
            space, call = SPACES[call >> 3 & 1], call & 7
            if call == 6:
                file.close()
                file = LogFile(path)
            # Call 7 is a commit whose transaction fails.
            with contextlib.suppress(InterruptedError), file.transaction():
                after = apply(file, dict(model), space, call, value)
                if call == 7:
                    raise InterruptedError
                model = after
            with file.transaction():
                assert len(file) == len(model)
                for space, (etag, _, content) in model.items():
                    assert tuple(file.read(space)) == (content, etag)
    finally:
        file.close()
    return bool(model)


def apply(file, model, space, call, value):
    if call == 0 and space not in model:
        model[space] = (file.create(space), -1, b"")
    elif call == 4 and space in model:
        file.delete(space, model.pop(space)[0])
    elif call == 5:
        while file.trim(-1):
            pass
        model.clear()
    elif call in (1, 2, 3, 7):
        etag, highest, content = model.get(space, ("", 0, b""))
        epoch = value if value < 128 else 2**64 - 256 + value
        commit = {"round": 1, "emitted": [value], "committed": 1, "digest": START}
        record = wire.encode({"epoch": epoch} | ({} if call == 1 else commit))
        (result,) = file.extend([extension(space, '"old"' if call == 3 else etag, record)])
        if space not in model:
            assert type(result) is Missing
        elif call == 3:
            assert type(result) is Stale
        elif epoch < highest + (call == 1):
            assert type(result) is Conflict
        else:
            assert isinstance(result, str) and result != etag
            model[space] = (result, epoch, content + record)
    return model


async def check_damage(path, sound, data):
    """A damaged file is refused, or its logs replay as far as they are intact, or not at all."""
    damaged = bytearray(sound)
    for at, value in _PATCH.iter_unpack(data[: len(data) - len(data) % _PATCH.size]):
        damaged[at % len(damaged)] = value
    path.write_bytes(damaged)
    try:
        logs = await EmbeddedLogs.open(path)
    except SdcpError:
        return False
    try:
        for space in SPACES:
            with contextlib.suppress(CacheError, log.BrokenLog):
                content, etag = await logs.read(space)
                await logs.extend([extension(space, etag, wire.encode({"epoch": 9}))])
                tokens = log.replay(content, START).tokens
                assert tokens == [5, 6, 7, 2**32 - 1][: len(tokens)]
        with contextlib.suppress(CacheError):
            await logs.expire(0)
    finally:
        await logs.close()
    return True
