"""Gives each instance a process, and starts it again at the same URI when it dies or freezes."""

import asyncio
import logging
import pickle
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from sdcp.aio import backoff, together
from sdcp.cluster import ports
from sdcp.cluster.child import PULSE, READY, Orders
from sdcp.cluster.layout import Slot
from sdcp.errors import SdcpError
from sdcp.process import STOP_S, spawn
from sdcp.transport.uris import address

log = logging.getLogger(__name__)

_POLL_S = 0.02
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 10.0
_STEADY_S = 30.0  # a child that served for this long starts its pauses afresh
_HAND_OVER_S = 3.0
_STAGES = (("cache",), ("router",), ("drafter", "verifier"))


class Child:
    """The process of one instance, across its restarts."""

    def __init__(self, slot: Slot, public: socket.socket | None, awaited: Sequence[str]) -> None:
        self.slot = slot
        self.role = slot.member.role
        self.has_served = asyncio.Event()
        self._public = public
        self._awaited = tuple(awaited)
        self._spawn(slot.reserved)

    def _spawn(self, reserved: socket.socket) -> None:
        """Starts a process. We keep no copy of its port, so a dead child's peers are refused."""
        member = self.slot.member
        if self._public is None:  # only the router needs the API keys
            api = replace(member.settings.api, api_keys=())
            member = replace(member, settings=replace(member.settings, api=api))
        public = None if self._public is None else self._public.fileno()
        passed = [reserved.fileno(), *([] if public is None else [public])]
        link, far_end = socket.socketpair()
        with reserved, far_end:
            self._orders = Orders(member, reserved.fileno(), public, self._awaited)
            try:
                # The argument is only for those who read a list of processes.
                self.process = spawn("sdcp.cluster.child", [self.role], far_end.fileno(), passed)
            except OSError as error:
                link.close()
                raise SdcpError(f"cannot start a process for the {self.role}: {error}") from None
        link.setblocking(False)
        self._link = link

    async def keep(
        self, after: Sequence["Child"], peers: Sequence["Child"], spawned: Callable[[], None]
    ) -> None:
        """Runs the role once `after` serve, and restarts it. Raises only if it never served."""
        for other in after:
            await other.has_served.wait()
        pauses = backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        while True:
            began = time.monotonic()
            cause = await self._follow()
            if not self.has_served.is_set():
                raise SdcpError(f"the {self.role} cannot start: {cause}")
            log.warning("restarting the %s at %s: %s", self.role, self.slot.uri, cause)
            if time.monotonic() - began > _STEADY_S:
                pauses = backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
            self._awaited = ()
            if self.role == "verifier" and any(peer.process.poll() is None for peer in peers):
                # Loading weights now would take cores from the one that rebuilds its sessions' KV.
                await asyncio.sleep(_HAND_OVER_S)
            while True:
                await asyncio.sleep(next(pauses))
                try:
                    self._spawn(ports.reserve(*address(self.slot.uri)))
                    spawned()
                except SdcpError as error:
                    log.error("%s", error)
                if self.process.poll() is None:
                    break

    async def _follow(self) -> str:
        """Sends the process its orders, watches it until it ends, and returns why it did."""
        loop, said = asyncio.get_running_loop(), b""
        with suppress(OSError):
            await loop.sock_sendall(self._link, pickle.dumps(self._orders))
        frozen_s, silent_s = self.slot.member.settings.node.frozen_s, 0.0
        while True:
            status = self.process.poll()
            with suppress(OSError):
                if heard := self._link.recv(8192):
                    said, silent_s = said + heard.replace(PULSE, b""), 0.0
            lines = said.decode(errors="replace").splitlines()
            if READY in lines:
                self.has_served.set()
                silent_s += _POLL_S  # not by the clock, or a pause of the whole machine would count
            if status is not None:
                break
            if silent_s > frozen_s:
                self.process.kill()
            await asyncio.sleep(_POLL_S)
        self._link.close()
        if silent_s > frozen_s:
            return f"its process was frozen for {frozen_s:g} s"
        if lines and lines[-1] != READY:
            return lines[-1]
        if status < 0:
            return f"its process ended on signal {-status} ({signal.strsignal(-status)})"
        return f"its process exited with status {status}"

    async def stop(self) -> None:
        deadline = time.monotonic() + STOP_S + self.slot.member.settings.longest_drain_s
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        while self.process.poll() is None:
            if time.monotonic() > deadline:
                self.process.kill()
            await asyncio.sleep(_POLL_S)
        self._link.close()


async def supervise(
    slots: Sequence[Slot], public: socket.socket, publish: Callable[[dict[str, int]], None]
) -> None:
    """Runs every instance until cancelled. `publish` gets each URI's pid whenever one changes."""
    children: list[Child] = []

    def spawned() -> None:
        publish({child.slot.uri: child.process.pid for child in children})

    def of(*roles: str) -> list[Child]:
        return [child for child in children if child.role in roles]

    try:
        awaited = [slot.uri for slot in slots if slot.model]
        for slot in slots:
            children.append(Child(slot, public if slot.member.role == "router" else None, awaited))
        spawned()
        # All import at once, and then each stage waits for the one before it.
        await together(
            child.keep(of(*earlier), of(child.role), spawned)
            for earlier, stage in pairwise(((), *_STAGES))
            for child in of(*stage)
        )
    finally:
        public.close()
        for stage in (_STAGES[1], _STAGES[2], _STAGES[0]):  # the router lets requests finish first
            await asyncio.gather(*(child.stop() for child in of(*stage)))
