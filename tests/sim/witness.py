"""Watches every append and every message of a verifier, and objects at the first wrong one."""

from dataclasses import dataclass, field

from sdcp._native import wire
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import base64url


@dataclass
class Ledger:
    """The witness's own account of one commit log."""

    epoch: int = 1
    writer: object = None  # the process that has committed in this epoch
    commits: list = field(default_factory=list)
    tokens: list = field(default_factory=list)


class Witness:
    def __init__(self):
        self.world = None
        self.ledgers = {}  # by the session's label
        self._judged = {}  # by verifier and session, the last verdict's epoch, round and drafter

    def ledger(self, label):
        return self.ledgers.get(label) or self.ledgers.setdefault(label, Ledger())

    def _fail(self, kind, process, label, detail):
        self.world.loop.fail(kind, f"{process.name}, session {label}: {detail}")

    def see_append(self, process, append):
        label = append.ref.split("/")[-2]
        record = wire.decode("record", append.record)
        epoch = record["epoch"]
        if "x_owner" in record:
            self.world.trace("owner", process.name, label, epoch)
            return
        ledger = self.ledger(label)
        self.world.trace("logged", process.name, label, epoch, record.get("emitted", "fence"))
        if "round" not in record:
            if epoch <= ledger.epoch:
                self._fail("one writer", process, label, f"epoch {epoch} was given out again")
            ledger.epoch, ledger.writer = epoch, None
            return
        if epoch != ledger.epoch or ledger.writer not in (None, process):
            detail = f"it committed in epoch {epoch}, but epoch {ledger.epoch} is not its own"
            self._fail("one writer", process, label, detail)
        ledger.writer = process
        ledger.commits.append(record)
        ledger.tokens += record["emitted"]
        if (record["round"], record["committed"]) != (len(ledger.commits), len(ledger.tokens)):
            detail = f"round {record['round']} came after round {len(ledger.commits) - 1}"
            self._fail("log", process, label, detail)

    def see_release(self, process, label, start, tokens):
        logged = self.ledger(label).tokens
        if tokens and start + len(tokens) > len(logged):
            detail = f"it released {start + len(tokens)} tokens, with {len(logged)} in the log"
            self._fail("durable", process, label, detail)
        elif logged[start : start + len(tokens)] != tokens:
            self._fail("output", process, label, f"{tokens} from {start} are not the log's")

    def see_request(self, process, request):
        if request.path == "x-outputs":
            for output in wire.decode("outputs", request.body):
                self._see_output(process, output)

    def see_response(self, process, request, response):
        if request.path == "x-proposals" and response.status == 200:
            proposals = wire.decode("proposals", request.body)
            replies = wire.decode("replies", response.body)
            for proposal, reply in zip(proposals, replies, strict=True):
                self._see_reply(process, request, proposal, reply)
        elif request.path == "proposals" and response.status in (200, 409):
            reply = {"status": response.status, "problem": response.body}
            if response.status == 200:
                reply = wire.decode("verdict", response.body)
            self._see_reply(process, request, wire.decode("proposal", request.body), reply)
        elif request.path.endswith("/output") and response.status == 200:
            self._see_output(process, wire.decode("output", response.body))

    def _see_output(self, process, output):
        self.see_release(process, base64url(output["session"]), output["from"], output["tokens"])

    def _see_reply(self, process, request, proposal, reply):
        label = base64url(proposal["session"])
        asked = (proposal["epoch"], proposal["round"], request.peer)
        if "problem" not in reply:
            start = reply["committed"] - len(reply["emitted"])
            self.see_release(process, label, start, reply["emitted"])
            self._judged[process, label] = asked
        elif reply["status"] == 409 and self._judged.get((process, label)) == asked:
            problem = Problem.parse(409, reply["problem"])
            if problem.kind == Kind.STALE_BASE and problem.state["round"] == proposal["round"]:
                self._fail("repeat", process, label, "a repeated proposal did not get its verdict")
