"""Step 5 of section 6.3: fetches the q rows to which a rule 2 proposal refers."""

import hashlib

from sdcp._native.sampling import BadRows, DraftRows
from sdcp.cache.base import CacheError
from sdcp.protocol.messages import Contract, Proposal
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import belongs_to
from sdcp.service.host import Host


async def fetch(
    host: Host, contract: Contract, proposal: Proposal, vocab: int
) -> DraftRows | Problem:
    ref = proposal["q_rows"]
    try:
        if not belongs_to(ref, proposal["session"], contract.get("scope")):
            raise CacheError("the reference is outside the session's scope")
        path = await host.cache.locate(ref)
        if host.extensions and "x_q_sha256" in proposal:
            with open(path, "rb") as file:
                if hashlib.file_digest(file, "sha256").digest() != proposal["x_q_sha256"]:
                    raise CacheError("the object does not match x_q_sha256")
        return DraftRows.mapped(path, proposal["tokens"], vocab)
    except BadRows as error:
        return Problem(Kind.BAD_PROPOSAL, str(error))
    except (CacheError, OSError) as error:
        return Problem(Kind.Q_UNAVAILABLE, f"q_rows: {error}")
