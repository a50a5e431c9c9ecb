"""Points the conformance checker at a role in a rig."""

import dataclasses
import socket

import cbor2

from sdcp.conformance.runner import run
from sdcp.conformance.subject import Subject
from tests.support.rig import Node

VOCAB = 128


def subject(rig, role, node, **settings):
    card, caches = rig.card, (rig.cache.uri,)
    plain = Subject(role, node.uri, rig.authority.folder, caches, card.weights, card.tokenizer)
    return dataclasses.replace(plain, **{"quiet_s": 0.1, **settings})


def unused_uri():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"https://127.0.0.1:{listener.getsockname()[1]}"


def report_to_checker(rig):
    """Roles started after this report to a router that the checker is then to serve."""
    rig.router_node = Node(unused_uri())
    rig.routers.append(rig.router_node)
    return rig.router_node.uri


async def assert_caught(subject, name, reason, control):
    """That check fails for that reason, while `control` still passes."""
    results = {result.name: result for result in await run(subject, [name, control])}
    [caught] = [result for full, result in results.items() if full.startswith(name)]
    assert caught.outcome == "fail" and reason in caught.reason, caught
    assert [result.outcome for result in results.values() if result is not caught] == ["pass"]


def edit_requests(ending, edit):
    """An interceptor that changes the messages sent to paths with this ending."""

    async def intercept(request, handle):
        if request.body and request.path.endswith(ending):
            request = request._replace(body=cbor2.dumps(edit(cbor2.loads(request.body))))
        return await handle(request)

    return intercept


def as_router(ending):
    """An interceptor under which anyone may use the resource."""

    async def intercept(request, handle):
        if request.path.endswith(ending):
            request = request._replace(peer=request.peer._replace(role="router"))
        return await handle(request)

    return intercept


def wrap(patch, owner, name, wrapper):
    """`wrapper` is given the real function before its arguments."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **named: wrapper(real, *args, **named))


class Faults:
    """A fault patches a role, and may return an interceptor for its requests."""

    def __init__(self):
        self.by_label = {}

    def __call__(self, check, reason):
        def register(fault):
            self.by_label[fault.__name__] = (fault, check, reason)
            return fault

        return register
