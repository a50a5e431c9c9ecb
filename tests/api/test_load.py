"""Many streams at once, and streams that outlive their verifier."""

import asyncio

import openai
import pytest

from tests.api.serving import cluster_of, likeness, scorer_of, serve
from tests.support.cache import until
from tests.support.tiny_models import tiny_model

STREAMS = 200


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    target = tiny_model(folder / "target", context=8192)
    return target, likeness(target, folder / "draft")


@pytest.mark.full
async def test_200_streams_of_which_a_third_disconnect(models):
    def request(index):
        sampling = {"temperature": 1, "seed": index} if index % 2 else {}
        return {"prompt": f"Stream number {index}", "max_tokens": 10 + index % 9, **sampling}

    async def leave(index):
        """Some publish rule 2's rows, and some go before their first token."""
        endless = request(index) | {"max_tokens": 8000}
        rule = {"rule": 2} if index % 4 == 1 else {}
        async with await api.create(**endless, sdcp=rule, stream=True) as stream:
            for _ in range(index % 5):
                await anext(stream)

    async with cluster_of(*models) as cluster, serve(cluster) as api:
        # The verifier takes none until all are in, so that they really are concurrent.
        async def gate(request, handle):
            await all_in.wait()
            return await handle(request)

        all_in = asyncio.Event()
        cluster.verifier.intercept = gate
        streams = asyncio.gather(
            *(api.streamed(**request(i)) if i % 3 else leave(i) for i in range(STREAMS))
        )
        await until(lambda: len(cluster.router.generations) == STREAMS)
        all_in.set()
        outputs = await streams
        await api.idle()

        total = await api.metrics()
        assert total("sdcp_choices_total", outcome="cancelled") == outputs.count(None) == 67
        assert total("sdcp_spec_decode_num_accepted_tokens_total") > 0
        assert total("sdcp_scrape_up") == 3
        assert total("sdcp_sessions") == total("sdcp_kv_blocks_used") == 0
        assert total("sdcp_kv_blocks") > 0
        held = cluster.rig.cache.role.stats()
        assert held.leases == 0
        assert held.objects <= total("sdcp_kv_pages_published")  # these are for later prompts
        assert not any(each.sessions for each in cluster.router.registry.instances.values())

        for index, output in enumerate(outputs):
            if output is not None:
                solo = await api.whole(**request(index))
                assert (output.tokens, output.text) == (solo.tokens, solo.text), index


async def test_penalties_and_logprobs_survive_the_loss_of_the_only_verifier(models):
    request = {"max_tokens": 300, "temperature": 0.9, "seed": 3, "logprobs": 2}
    request |= {"frequency_penalty": 0.5, "presence_penalty": 1, "logit_bias": {"101": 4}}
    async with cluster_of(*models) as cluster, serve(cluster) as api:
        [expected] = (await api.create("Once", **request)).choices
        stream = await api.create("Once", stream=True, **request)
        choices = [(await anext(stream)).choices[0] for _ in range(5)]

        await cluster.verifier.kill()
        await until(lambda: not cluster.router.ready(cluster.model.target))
        assert (await api.http.get("/health")).status_code == 503
        with pytest.raises(openai.InternalServerError) as refusal:
            await api.create("Twice")
        assert refusal.value.status_code == 503 and "retry-after" in refusal.value.response.headers
        await cluster.rig.verifier(scorer_of(models[0]))
        assert (await api.http.get("/health")).status_code == 200

        choices += [event.choices[0] async for event in stream]
        assert "".join(choice.text for choice in choices) == expected.text
        for key, entries in expected.logprobs:
            assert [entry for c in choices for entry in getattr(c.logprobs, key)] == entries
        status = (await api.http.get("/sdcp/status")).json()
        assert status["counters"]["failovers"] >= 1
        assert {"failover", "instance_lost"} <= {each["kind"] for each in status["incidents"]}
        assert [each["alive"] for each in status["instances"]].count(False) == 1


async def test_a_verifier_without_extensions_serves_all_but_the_options(models):
    async with cluster_of(*models) as cluster, serve(cluster) as api:
        expected = await api.whole("Once")
        await cluster.verifier.kill()
        await until(lambda: not cluster.router.ready(cluster.model.target))
        await cluster.rig.verifier(scorer_of(models[0]), extensions=False)
        output = await api.streamed("Once", presence_penalty=0)
        assert (output.text, output.origins) == (expected.text, [None] * 16)
        assert output.usage.completion_tokens_details is None
        with pytest.raises(openai.BadRequestError, match="presence_penalty"):
            await api.create("Once", presence_penalty=1)
