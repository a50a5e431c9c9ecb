import pytest

from sdcp._native import wire
from sdcp.cli import history
from sdcp.cluster import Settings
from sdcp.errors import SdcpError

START = bytes(32)


@pytest.mark.parametrize(
    ("has_start", "altered_round", "verdict"),
    [
        (True, None, "the chain holds: 3 rounds, 3 tokens, epoch 0\n"),
        (False, None, "its first link needs the prompt\n"),
        (True, 1, "after round 0"),
        (False, 2, "after round 1"),
    ],
)
async def test_the_chain_is_verified(monkeypatch, capfd, has_start, altered_round, verdict):
    digest, log = START, b""
    for number in (1, 2, 3):
        digest = wire.chain_extend(digest, [number])
        emitted = [99 if number == altered_round else number]
        record = {"epoch": 0, "round": number, "emitted": emitted, "committed": number}
        start = {"x_start": START} if has_start and number == 1 else {}
        log += wire.encode(record | {"digest": digest} | start)

    async def read(*_):
        return log

    monkeypatch.setattr(history, "_read", read)
    if altered_round is None:
        await history.show(Settings(), "s", as_json=False)
        assert capfd.readouterr().out.endswith(verdict)
    else:
        with pytest.raises(SdcpError, match=verdict):
            await history.show(Settings(), "s", as_json=False)
        assert " 99\n" in capfd.readouterr().out
