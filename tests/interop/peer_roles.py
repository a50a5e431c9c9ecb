"""A router and a drafter that know the draft and the cache's HTTP interface, and nothing else."""

import base64
import os
import random
from urllib.parse import quote

import cbor2

from tests.interop import peer_maths as maths

CONTINUE, REDUCE, FINISH = 0, 1, 4


def folder(base, session):
    return f"{base}/sessions/{base64.urlsafe_b64encode(session).rstrip(b'=').decode()}"


class Router:
    def __init__(self, http, cache):
        self.http, self.cache = http, cache

    async def generate(self, verifier, drafter, contract, prompt):
        session = os.urandom(16)
        log = f"{folder(self.cache, session)}/log"
        await self.http.raw("PUT", log, headers={"if-none-match": "*"})
        common = {"session": session, "epoch": 1, "contract": contract, "prompt": prompt}
        state = await self.http.call("POST", f"{verifier}/sessions", common | {"commit_log": log})
        start = {"round": 0, "committed": 0, "digest": maths.chain(contract, prompt, [])}
        assert {key: state[key] for key in start} == start

        assignment = common | start | {"verifier": verifier, "drafter": drafter, "m_init": 2}
        await self.http.call("PUT", f"{folder(verifier, session)}/drafter", assignment)
        await self.http.call("POST", f"{drafter}/assignments", assignment)
        tokens = []
        while True:
            url = f"{folder(verifier, session)}/output?from={len(tokens)}"
            output = await self.http.call("GET", url)
            tokens += output["tokens"]
            if output["final"]:
                assert output["finish"] == FINISH
                return tokens


class Drafter:
    """`model` gives the logits after each of some tokens. `rounds` keeps what was exchanged."""

    def __init__(self, http, cache, model):
        self.http, self.cache, self.model = http, cache, model
        self.rounds = []  # (proposal, rows, verdict)
        self.assignment = None
        self._random = random.Random(1)
        self._status = {"instance": http.uri, "role": 1, "load": 0, "queue": 0, "ttl_ms": 120_000}

    async def report(self, router):
        url = f"{router}/instances/{quote(self.http.uri, safe='')}/status"
        await self.http.call("PUT", url, self._status)

    async def serve_one_session(self):
        action = None
        while action != FINISH:
            path, self.assignment = await self.http.inbox.get()
            assert path == "/assignments"
            action = await self._follow(self.assignment)

    async def _follow(self, assignment):
        contract, prompt, output = assignment["contract"], assignment["prompt"], []
        if "committed_tokens" in assignment:
            output = cbor2.loads(
                (await self.http.raw("GET", assignment["committed_tokens"])).content
            )
        verdict = assignment | {"m_cap": assignment["m_init"], "action": CONTINUE}
        while verdict["action"] in (CONTINUE, REDUCE):
            assert verdict["digest"] == maths.chain(contract, prompt, output)
            count = self._random.randint(1, min(4, verdict["m_cap"], contract["m_max"]))
            tokens, rows = self._draft(contract, prompt + output, count)
            proposal = {
                "session": assignment["session"],
                "epoch": assignment["epoch"],
                "round": verdict["round"] + 1,
                "drafter": self.http.uri,
                "base": len(output),
                "base_digest": verdict["digest"],
                "tokens": tokens,
                "status": self._status,
            }
            if contract["rule"] == 2:
                name = f"rows-{proposal['epoch']}-{proposal['round']}"
                proposal["q_rows"] = f"{folder(self.cache, assignment['session'])}/{name}"
                await self.http.raw("PUT", proposal["q_rows"], maths.pack_rows(rows))
            verdict = await self.http.call("POST", f"{assignment['verifier']}/proposals", proposal)
            self.rounds.append((proposal, rows, verdict))
            output += verdict["emitted"]
        return verdict["action"]

    def _draft(self, contract, text, count):
        judge = maths.Judge(contract["sampling"] if contract["rule"] == 2 else {"top_k": 1})
        tokens, rows = [], []
        for _ in range(count):
            exact = judge.distribution(self.model(text + tokens)[-1])
            # The token must come from the binary32 values that are published.
            rows += maths.unpack_rows(maths.pack_rows([exact]), 1)
            tokens.append(judge.pick(rows[-1], self._random.random()))
        return tokens, rows
