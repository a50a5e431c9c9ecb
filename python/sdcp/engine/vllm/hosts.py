"""The addresses of an engine that spans machines, and the watch that they keep on each other.

vLLM notices only the death of a rank on its own machine.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from sdcp.errors import SdcpError, one_line

_LOOPBACK = "127.0.0.1"
_RESOLVE_S = 300.0  # a pod's name appears some time after the pod
_BEAT_S, _SILENCE_S = 1.0, 20.0


def choose_address(master: str | None) -> None:
    """Has vLLM use the address that reaches the first machine, or loopback if there is no other."""
    if master is not None and os.environ["VLLM_HOST_IP"] == _LOOPBACK:
        os.environ["VLLM_HOST_IP"] = _address_towards(master)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == os.environ["VLLM_HOST_IP"] for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def watch(parallel: Any, lose: Callable[[str], None]) -> None:
    """Counts up a key in the ranks' store, and calls `lose` once any machine's stands still.

    A machine counts from its first beat: the verifier's starts minutes after the others.
    """
    heard_at = {parallel.node_rank: time.monotonic()}

    def beat() -> None:
        counts = [0] * parallel.nnodes
        try:
            store = TCPStore(parallel.master_addr, parallel.master_port)
            while True:
                for node, before in enumerate(counts):
                    counts[node] = store.add(f"sdcp-beat-{node}", int(node == parallel.node_rank))
                    if counts[node] != before:
                        heard_at[node] = time.monotonic()
                time.sleep(_BEAT_S)
        except RuntimeError as error:
            lose(f"its first machine is out of reach: {one_line(error)}")

    def listen() -> None:
        """Has a thread of its own, since a call on the store can block for ever."""
        while time.monotonic() - min(heard_at.copy().values()) < _SILENCE_S:
            time.sleep(_BEAT_S)
        lose(f"one of its machines has been silent for {_SILENCE_S:g} s")

    for work in (beat, listen):
        threading.Thread(target=work, name=f"sdcp-{work.__name__}", daemon=True).start()


def _address_towards(host: str) -> str:
    deadline = time.monotonic() + _RESOLVE_S
    while True:
        try:
            family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # only picks a route; nothing is sent
                return str(probe.getsockname()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                raise SdcpError(f"cannot reach --master-addr {host}: {error}") from None
            time.sleep(1.0)
