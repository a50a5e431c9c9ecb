"""Carries requests for drafts from the event loop to the engine's thread, and the drafts back."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from sdcp.drafter.proposers.base import Context, DraftingFailed
from sdcp.drafter.selector import ProposerSelector
from sdcp.drafter.session import MakeDraft
from sdcp.runner.thread import EngineThread
from sdcp.sampling.draft import Draft

log = logging.getLogger(__name__)

_Call = tuple[bytes, Callable[[], None]]  # on the selector, for that session


class Drafting:
    """The event loop's handle on the selector. Its calls reach the selector in their order."""

    def __init__(self, selector: ProposerSelector, thread: EngineThread) -> None:
        self._selector = selector
        self._thread = thread
        self._calls: list[_Call] = []  # for the next turn
        self._futures: dict[bytes, asyncio.Future[Draft]] = {}

    @property
    def waiting(self) -> int:
        return len(self._futures)

    def open(self, context: Context, loaded_blocks: dict[bytes, memoryview]) -> None:
        """Hands a new assignment over. From here on it belongs to the engine's thread."""
        self._call(context.id, partial(self._selector.open, context, loaded_blocks))

    def close(self, session: bytes, park: bool = False) -> None:
        self._call(session, partial(self._selector.park if park else self._selector.close, session))

    def draft(self, session: bytes, request: MakeDraft) -> asyncio.Future[Draft]:
        self._call(session, partial(self._selector.request, session, request))
        future = self._futures[session] = asyncio.get_running_loop().create_future()
        return future

    def _call(self, session: bytes, call: Callable[[], None]) -> None:
        self._futures.pop(session, None)  # a draft that is on its way is for an older request
        self._calls.append((session, call))
        self._thread.wake()

    async def turn(self) -> None:
        calls, self._calls, asked = self._calls, [], dict(self._futures)
        with self._thread.load.busy():
            drafts = await self._thread.call(partial(self._work, calls, list(asked)))
        for session, draft in drafts.items():
            future = asked.get(session)
            if future is None or future is not self._futures.get(session) or future.done():
                continue
            del self._futures[session]
            if isinstance(draft, Draft):
                future.set_result(draft)
            else:
                future.set_exception(draft)

    def _work(self, calls: list[_Call], asked: list[bytes]) -> dict[bytes, Draft | DraftingFailed]:
        """One turn on the engine's thread. A proposer that raises fails the sessions concerned."""
        failed: dict[bytes, Draft | DraftingFailed] = {}
        for session, call in calls:
            try:
                call()
            except Exception as error:
                failed[session] = _failure(error)
        try:
            return self._selector.propose() | failed
        except Exception as error:
            return dict.fromkeys(asked, _failure(error))


def _failure(error: Exception) -> DraftingFailed:
    log.error("drafting failed", exc_info=error)
    return DraftingFailed(f"drafting failed: {error!r}")
