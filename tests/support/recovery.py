"""A greedy run to disturb, and ways to disturb it."""

from sdcp.protocol import log
from tests.support.toy import ToyScorer

PROMPT = [2, 7, 1, 8]
COUNT = 120
GREEDY = ToyScorer().greedy(PROMPT, COUNT)


def slow():
    return ToyScorer(delay_s=0.003)


def holder(generation, nodes):
    return next(node for node in nodes if node.uri == generation.session.verifier.uri)


def log_ref(rig, generation):
    return f"{rig.cache.uri}/sessions/{generation.id}/log"


async def records(rig, generation):
    return log.parse((await rig.router_node.host.cache.read_log(log_ref(rig, generation))).records)


class FaultyCache:
    """Passes calls on, but lets `append_fault(number, append)` stand in for each append."""

    def __init__(self, append_fault):
        self._fault = append_fault
        self.appends = 0

    def __call__(self, cache):
        self._cache = cache
        return self

    def __getattr__(self, name):
        return getattr(self._cache, name)

    async def append(self, appends):
        self.appends += 1
        return await self._fault(self.appends, lambda: self._cache.append(appends))
