"""Runs a chat: a server to talk to, and the loop over the user's messages."""

import asyncio
import re
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import httpx
import uvloop

from sdcp import process
from sdcp.cli import output
from sdcp.cli.chat.conversation import Conversation, TurnFailed
from sdcp.cli.chat.terminal import QUOTES, Keyboard, Screen
from sdcp.cli.endpoint import Endpoint
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError

_LOADING_S = 600.0
_HELP = f"""/undo   forgets the last message and its answer
/clear  forgets them all
/bye    leaves, as does Ctrl-D
Ctrl-C stops an answer. Lines between {QUOTES} and {QUOTES} are one message."""


class _Ended(BaseException):
    """A signal other than Ctrl-C has asked the command to end. Its argument is the number."""


def run(
    settings: Settings,
    server: Endpoint | None,
    system: str | None,
    quick: str | None,
    fields: dict[str, Any],
) -> int:
    """Returns the exit status. With no `server`, the models of `settings` run in this process."""

    def end(number: int, _frame: object) -> NoReturn:
        raise _Ended(number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, end)
    try:
        with nullcontext(server) if server else _own_server(settings) as endpoint:
            models = endpoint.models(_LOADING_S)
            model = fields.get("model", next(iter(models), None))
            if model not in models:
                raise SdcpError(output.printable(f"--model must be one of {', '.join(models)}"))
            with httpx.Client(**endpoint.client_options()) as http:
                conversation = Conversation(http, system, fields | {"model": model})
                if quick is None:
                    return _converse(conversation, model)
                _turn(conversation, quick)
                return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except _Ended as ended:
        return 128 + int(ended.args[0])


def _converse(conversation: Conversation, model: str) -> int:
    """Answers each message. Piped input ends with status 1 if any got no answer."""
    keyboard, failed = Keyboard(), False
    if keyboard.interactive:
        output.note(output.printable(f"Chatting with {model}. /help lists the commands."))
    while True:
        try:
            text = keyboard.message()
            if text is None and keyboard.interactive:
                output.note("")
            if text is None or text.strip() in ("/bye", "/exit"):
                return int(failed and not keyboard.interactive)
            if re.fullmatch(r"/(\w+|\?)", text.strip()):
                _command(conversation, text.strip())
            elif text.strip():
                _turn(conversation, text)
        except TurnFailed as error:
            output.note(f"sdcp: {error}. The conversation is as it was before this message.")
            failed = True
        except KeyboardInterrupt:
            if not keyboard.interactive:
                raise
            output.note("")


def _command(conversation: Conversation, name: str) -> None:
    if name in ("/clear", "/undo"):
        del conversation.history[0 if name == "/clear" else -2 :]
        output.note(f"The conversation has {len(conversation.history)} messages.")
    else:
        output.note(_HELP)


def _turn(conversation: Conversation, text: str) -> None:
    screen, finish = Screen(), None
    try:
        finish = conversation.say(text, screen.show)
    finally:
        screen.end(finish is not None)
    if finish == "length":
        output.note("(cut short by --max-tokens or the end of the context)")


@contextmanager
def _own_server(settings: Settings) -> Iterator[Endpoint]:
    """Runs every role on another thread, since line editing needs the main one for Ctrl-C."""
    from sdcp.cluster.private import with_own_api  # slow to import

    found: Future[Endpoint] = Future()

    async def hold(url: str, key: str) -> None:
        found.set_result(Endpoint(url, key))
        await asyncio.Future()

    async def serve() -> None:
        try:
            await with_own_api(settings, output.note, hold)
        except Exception as error:
            if found.done():
                output.note(f"sdcp: the model has stopped: {error}")
            else:
                found.set_exception(error)

    sys.setswitchinterval(process.SWITCH_S)
    loop = uvloop.new_event_loop()
    task = loop.create_task(serve())
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
    thread.start()
    try:
        yield found.result()
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # a second one must not cut the cleaning short
        loop.call_soon_threadsafe(task.cancel)
        thread.join(process.STOP_S)
