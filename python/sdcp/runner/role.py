"""The life cycle, status and metrics that verifier and drafter have in common."""

import asyncio
from abc import ABC, abstractmethod
from concurrent.futures import Executor
from typing import NoReturn, cast

from prometheus_client import CollectorRegistry

from sdcp.aio import Tasks
from sdcp.cache.probe import failure_of
from sdcp.engine.base import Described, Rounded
from sdcp.grammar.compiler import Compiler, GrammarTokenizer
from sdcp.health import Health
from sdcp.protocol.codes import Feature, StatusRole
from sdcp.protocol.messages import Status
from sdcp.runner.kv_transfer import KvExchange
from sdcp.runner.self_check import SelfCheck
from sdcp.runner.thread import EngineThread
from sdcp.sampling.chain import option_features
from sdcp.service.host import Host
from sdcp.service.metrics import Reading, Readings
from sdcp.service.status import Reporter, Reporting


class EngineRole(ABC):
    """A role that has an engine's thread, and reports to routers.

    `executor` must run one call at a time, in order. Grammars need a `grammar_tokenizer`.
    """

    ROLE: StatusRole
    _kv: KvExchange
    _check: SelfCheck | None = None

    def __init__(
        self,
        host: Host,
        executor: Executor,
        reporting: Reporting,
        grammars: GrammarTokenizer | None,
        engine: object,
    ) -> None:
        self._host = host
        self._about: dict[str, str] = {}  # of the engine, for the status
        if isinstance(engine, Described):
            self._about |= {"x_engine": str(engine.engine), "x_device": str(engine.device)}
        if isinstance(engine, Rounded) and engine.precision:
            self._about["x_precision"] = engine.precision
        self._ttl_ms = reporting.ttl_ms
        self._boot = host.entropy(8)
        self._tasks = Tasks()
        self._thread = EngineThread(executor, host.now)
        self._compiler = None if grammars is None else Compiler(grammars)
        self.health = Health()
        self.reporter = Reporter(host, reporting, self._report, self._thread.load, self.health)
        self.metrics = CollectorRegistry()
        self.metrics.register(self.health)
        self.metrics.register(Readings(self._readings))

    @abstractmethod
    def _counts(self) -> tuple[int, int]:
        """How many sessions it has, and how many of them wait for the engine."""

    @abstractmethod
    def _advertise(self, status: Status) -> None:
        """Adds what a router with extensions should know of this role."""

    async def start(self) -> None:
        health, spawn = self.health, self._tasks.spawn_essential
        health.set("engine", await self._engine_trouble())
        spawn("watch on the engine", health.follow("engine", self._engine_trouble))
        spawn("probe", health.follow("cache", lambda: failure_of(self._host.cache.probe())))
        spawn("publisher of KV", self._kv.publish_forever())
        spawn("reporter", self.reporter.run())

    async def watch(self) -> NoReturn:
        """Waits for a failure that the role cannot outlive, and raises it. Close the role then."""
        await self._tasks.watch()

    async def _engine_trouble(self) -> str | None:
        if self._check is not None and self._check.failure is not None:
            if self._check.is_due:
                self._thread.wake()
            return f"its engine is broken: {self._check.failure}"
        return "its engine is stuck in a pass" if self._thread.load.late else None

    async def drain(self) -> None:
        """Returns once every session has moved or ended. Give it a time limit."""
        await self.reporter.leave()
        await self._kv.flush()
        while self._counts()[0]:
            await asyncio.sleep(0.02)
        await self._kv.flush()

    async def close(self) -> None:
        await self._tasks.close()
        if self._compiler is not None:
            self._compiler.close()

    def _readings(self) -> list[Reading]:
        (sessions, queue), load = self._counts(), self._thread.load
        return [
            Reading("sessions", "Sessions in progress.", sessions),
            Reading("queue", "Sessions waiting for the engine.", queue),
            Reading("load_percent", "Share of recent time that the engine was busy.", load.percent),
            Reading("engine_busy_seconds", "Time that the engine has been busy.", load.busy_s),
            *self._kv.readings(),
        ]

    def _status(self) -> Status:
        """The status as the draft has it."""
        return {
            "instance": self._host.uri,
            "role": self.ROLE,
            "load": self._thread.load.percent,
            "queue": self._counts()[1],
            "ttl_ms": self._ttl_ms,
        }

    def _report(self) -> Status:
        status = self._status()
        if self._host.extensions:
            features = [Feature.CONTROL, Feature.WATCH, Feature.METRICS, *option_features()]
            features += [Feature.PRIORITY]
            features += [Feature.GRAMMAR, Feature.THINKING] if self._compiler else []
            status |= {"x_uri": self._host.uri, "x_boot": self._boot, "x_features": features}
            values = {reading.name: reading.value for reading in self._readings()}
            if blocks := values.get("kv_blocks"):
                status["x_kv_milli"] = min(1000, round(1000 * values["kv_blocks_used"] / blocks))
            status.update(cast(Status, self._about))
            self._advertise(status)
        return status
