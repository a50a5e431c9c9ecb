"""OpenAI's client resumes a background response after its router is killed. All are processes."""

import httpx2
import openai
import pytest

from sdcp.transport.tls.pki import init_ca, issue
from tests.support.commands import Api, Shell, free_ports, until
from tests.support.responses import check_stream, valid
from tests.support.slow_engine import SLOW
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.full


def test_the_stock_client_resumes_at_another_router(tmp_path):
    target, pki = tiny_model(tmp_path / "target", context=1024), tmp_path / "pki"
    init_ca(pki)
    ports = free_ports(7)
    cache, verifier, drafter, *routers = (f"https://127.0.0.1:{port}" for port in ports[2:])
    reporting = [f"--router={uri}" for uri in routers]
    with Shell(tmp_path) as shell:

        def start(role, uri, *flags):
            cert = issue(pki, role, uri, tmp_path / uri.rpartition(":")[2]).cert
            own = ("--ca", pki / "ca.crt", "--cert", cert, "--state-dir", "state")
            return shell.daemon(role, *own, *flags)

        start("cache", cache)
        start("verifier", verifier, "--target", target, "--engine", SLOW, *reporting)
        start("drafter", drafter, "--target", target, "--draft", target, *reporting)
        apis = [
            Api(port, start("router", uri, "--target", target, "--port", port))
            for uri, port in zip(routers, ports, strict=False)
        ]
        first, second = (
            openai.OpenAI(base_url=f"{api.wait(2).url}/v1", api_key="unused") for api in apis
        )
        request = {"model": first.models.list().data[0].id, "input": "Hi", "max_output_tokens": 300}
        request |= {"background": True, "extra_body": {"seed": 7, "ignore_eos": True}}
        undisturbed = [e.to_dict() for e in first.responses.create(stream=True, **request)]

        (shell.brakes / "slow").touch()
        polled, events = first.responses.create(**request), []
        with pytest.raises((httpx2.TransportError, openai.APIConnectionError)):
            for event in first.responses.create(stream=True, **request):
                events.append(event.to_dict())
                if len(events) == 20:
                    apis[0].process.kill()
        (shell.brakes / "slow").unlink()
        assert 20 <= len(events) < len(undisturbed) - 50
        response_id, cursor = events[0]["response"]["id"], events[-1]["sequence_number"]
        rest = second.responses.retrieve(response_id, stream=True, starting_after=cursor)
        events += [event.to_dict() for event in rest]

        text = valid(check_stream(undisturbed)).output_text
        assert valid(check_stream(events)).output_text == text
        assert [event.get("delta") for event in events] == [e.get("delta") for e in undisturbed]
        with second.responses.stream(response_id=response_id, starting_after=cursor) as helper:
            assert [event.sequence_number for event in helper] == [*range(cursor + 1, len(events))]
        until(lambda: second.responses.retrieve(polled.id).output_text == text, "the polled one")
