"""Runs the checks that apply to a subject, each within a time limit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from sdcp.conformance import common, store
from sdcp.conformance.checks import Checks, Failed, Result, Skipped
from sdcp.conformance.drafter import proposing, rows, verdicts
from sdcp.conformance.drafter.trial import DrafterTrial
from sdcp.conformance.stage import Stage
from sdcp.conformance.subject import Subject
from sdcp.conformance.verifier import acceptance, control, opening, recovery, sampling, steps
from sdcp.conformance.verifier.trial import ModelFacts, VerifierTrial
from sdcp.errors import SdcpError
from sdcp.transport.base import NoResponse, Role

Check = Callable[[Any], Awaitable[None]]

_MODULES: dict[str, list[Checks[Any]]] = {
    "verifier": [
        module.checks
        for module in (common, opening, steps, acceptance, sampling, control, recovery)
    ],
    "drafter": [module.checks for module in (common, proposing, verdicts, rows)],
}
# A drafter's checks mostly wait for silence. A verifier's would load it, and so lower its m_cap.
_AT_ONCE = {"verifier": 1, "drafter": 4}
_TIMEOUTS_PER_CHECK = 10
_MAX_UNANSWERED = 3


def select(role: str, only: Sequence[str] = ()) -> dict[str, Check]:
    """A role's checks, in the draft's order. Each of `only` is a section or a name's start."""

    def wanted(name: str) -> bool:
        starts = [(s,) if " " in s else (f"{s} ", f"{s}.") for s in only]
        return not only or any(name.startswith(start) for start in starts)

    checks = {name: check for module in _MODULES[role] for name, check in module.by_name.items()}
    names = sorted(filter(wanted, checks), key=lambda name: name.partition(" ")[0].split("."))
    return {name: checks[name] for name in names}


async def run(
    subject: Subject,
    only: Sequence[str] = (),
    on_result: Callable[[Result], None] = lambda _: None,
) -> list[Result]:
    """Runs the checks. Raises SdcpError if the subject or the cache cannot be reached at all."""
    async with Stage.set_up(subject) as stage:
        await _reach(stage)
        runner = _Runner(stage)
        results = []
        async with asyncio.TaskGroup() as group:
            checks = select(subject.role, only).items()
            for task in [group.create_task(runner.run(*check)) for check in checks]:
                results.append(await task)
                on_result(results[-1])
        return results


async def _reach(stage: Stage) -> None:
    subject = stage.subject
    uris: dict[Role, str] = {subject.role: subject.uri, "cache": subject.caches[0]}
    for role, uri in uris.items():
        try:
            await stage.router.client.request(
                "GET", f"{uri}/", role=role, timeout_s=subject.timeout_s
            )
        except NoResponse as error:
            raise SdcpError(f"cannot reach the {role} at {uri}: {error}") from None


class _Runner:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._slots = asyncio.Semaphore(_AT_ONCE[stage.subject.role])
        self._unanswered = 0  # checks in a row
        self._new_trial: Callable[[], VerifierTrial | DrafterTrial] = partial(DrafterTrial, stage)
        if stage.subject.role == "verifier":
            self._new_trial = partial(VerifierTrial, stage, ModelFacts())

    async def run(self, name: str, check: Check) -> Result:
        async with self._slots:
            if self._unanswered >= _MAX_UNANSWERED:
                return Result(name, "skip", f"the {self._stage.subject.role} stopped answering", 0)
            trial = self._new_trial()
            result = await self._judge(name, partial(check, trial))
            with suppress(Failed, Skipped, NoResponse, TimeoutError):
                async with asyncio.timeout(self._stage.subject.timeout_s):
                    try:
                        if not self._unanswered:
                            await trial.end_sessions()
                    finally:
                        for session in trial.sessions:
                            await store.call(self._stage.router, "DELETE", session.folder)
            return result

    async def _judge(self, name: str, check: Callable[[], Awaitable[None]]) -> Result:
        limit_s = _TIMEOUTS_PER_CHECK * self._stage.subject.timeout_s
        began = time.monotonic()
        result = Result(name, "pass", "", 0)
        answered = True
        try:
            async with asyncio.timeout(limit_s):
                await check()
        except Skipped as skipped:
            result = Result(name, "skip", str(skipped), 0)
        except Failed as failed:
            result = Result(name, "fail", str(failed), 0)
        except (NoResponse, TimeoutError) as error:
            result = Result(name, "fail", str(error) or f"not done in {limit_s:g} s", 0)
            answered = False
        except Exception as error:  # nonsense from the subject must not cost the other results
            result = Result(name, "fail", f"the check could not go on: {error!r}", 0)
        self._unanswered = 0 if answered else self._unanswered + 1
        return result._replace(seconds=round(time.monotonic() - began, 3))
