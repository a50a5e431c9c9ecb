import pytest

from sdcp.api.completion import Completion, Params
from sdcp.cluster import LocalCluster, Settings
from tests.support.tiny_models import assert_greedy, tiny_model


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return str(tiny_model(tmp_path_factory.mktemp("target")))


@pytest.mark.parametrize("extensions", [True, False])
@pytest.mark.parametrize("draft", ["model", "suffix", "none"])
async def test_it_generates_the_targets_greedy_output(target, draft, extensions):
    drafts = (target if draft == "model" else draft,)
    settings = Settings(target=target, draft=drafts, extensions=extensions, always_speculate=True)
    prompt, params = list(b"hello"), Params(max_tokens=24, ignore_eos=True)
    async with LocalCluster(settings) as cluster:
        assert len(cluster.router.registry.instances) == (1 if draft == "none" else 2)
        completion = await Completion.start(cluster.router, cluster.model, prompt, params)
        await completion.wait()
    assert len(completion.token_ids) == 24
    assert_greedy(target, prompt, completion.token_ids)
    assert not cluster.state.folder.exists()
