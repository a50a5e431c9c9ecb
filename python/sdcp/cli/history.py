"""`sdcp log`: reads a commit log through this host's cache daemon."""

import json
from typing import Any

from sdcp.cache.base import CacheError, Missing
from sdcp.cache.client import GrpcCache
from sdcp.cli import output
from sdcp.cluster.state import State
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError
from sdcp.protocol.log import BrokenLog, parse, replay
from sdcp.protocol.messages import Record
from sdcp.protocol.refs import parse_session

_CONNECT_S = 1.0


async def show(settings: Settings, session: str, as_json: bool) -> None:
    """Prints a session's log and verifies it. A broken one is printed too, and then raises."""
    log = await _read(settings, session)
    records = parse(log)
    start = next((record["x_start"] for record in records if "x_start" in record), None)
    try:
        history, broken = replay(log, start), None
    except BrokenLog as error:
        history, broken = None, error
    if as_json:
        document = {
            "session": session,
            "records": records,
            "verified": broken is None,
            "from_start": start is not None,
            "token_ids": history and history.tokens,
        }
        output.write(json.dumps(document, default=bytes.hex) + "\n")
    else:
        heading = ["EPOCH", "ROUND", "COMMITTED", "DIGEST", "TOKENS"]
        output.write(output.table([heading, *map(_row, records)]))
    if history is None:
        raise SdcpError(str(broken))
    if not as_json:
        counts = f"{history.round} rounds, {len(history.tokens)} tokens, epoch {history.epoch}"
        unchecked = "" if start or not history.round else "; its first link needs the prompt"
        output.write(f"the chain holds: {counts}{unchecked}\n")


def _row(record: Record) -> list[str]:
    if "round" not in record:
        return [str(record["epoch"]), "fence", "", "", ""]
    cells: list[Any] = [record["epoch"], record["round"], record["committed"]]
    return [*map(str, cells), record["digest"].hex()[:16], " ".join(map(str, record["emitted"]))]


async def _read(settings: Settings, session: str) -> bytes:
    is_ref = session.startswith("https://")
    if not is_ref and parse_session(session) is None:
        raise SdcpError(f"{session!r} is not a session id, which has 22 base64url characters")
    socket_dir = settings.node.socket_dir or State.of_host(settings.state_dir).sockets
    try:
        cache = await GrpcCache.connect(socket_dir, "router", _CONNECT_S)
    except CacheError as error:
        raise SdcpError(f"{error}; give the --state-dir of a running sdcp") from None
    try:
        ref = session if is_ref else f"{cache.uri}/sessions/{session}/log"
        return (await cache.read_log(ref)).records
    except Missing:
        raise SdcpError(f"there is no log of session {session}; it may have expired") from None
    except CacheError as error:
        raise SdcpError(f"cannot read the log of {session}: {error}") from None
    finally:
        await cache.close()
