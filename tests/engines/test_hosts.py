"""The watch between the machines of one engine, on a real store."""

import time
from concurrent.futures import Future
from types import SimpleNamespace

from torch.distributed import TCPStore

from sdcp.engine.vllm import hosts


def test_a_machine_is_missed_only_once_it_has_begun_to_beat(monkeypatch):
    monkeypatch.setattr(hosts, "_BEAT_S", 0.02)
    monkeypatch.setattr(hosts, "_SILENCE_S", 1.0)
    store, lost = TCPStore("127.0.0.1", 0, is_master=True), Future()
    place = {"master_addr": "127.0.0.1", "master_port": store.port, "nnodes": 2, "node_rank": 1}
    hosts.watch(SimpleNamespace(**place), lambda cause: lost.done() or lost.set_result(cause))
    time.sleep(1.5)
    assert not lost.done()
    store.add("sdcp-beat-0", 1)
    assert "has been silent" in lost.result(30)
