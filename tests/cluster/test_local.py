import shutil

import pytest

from sdcp import SdcpError
from sdcp.cluster import LocalCluster, Settings, engines
from sdcp.cluster.state import State, claim
from sdcp.config.settings import DEFAULT_DRAFT, DEFAULT_TARGET
from sdcp.frontend.completion import Completion
from sdcp.frontend.params import Params
from tests.support.commands import ROOT
from tests.support.tiny_models import assert_greedy


@pytest.mark.parametrize(
    ("draft", "extensions"), [("model", True), ("model", False), ("suffix", False), ("none", True)]
)
async def test_it_generates_the_targets_greedy_output(target, draft, extensions):
    drafts = (target if draft == "model" else draft,)
    settings = Settings(target=target, draft=drafts, extensions=extensions, always_speculate=True)
    prompt, params = list(b"hello"), Params(max_tokens=24, ignore_eos=True)
    async with LocalCluster(settings) as cluster:
        assert len(cluster.router.registry.instances) == (1 if draft == "none" else 2)
        completion = await Completion.start(cluster.router, cluster.model, prompt, params)
        await completion.wait()
        metrics = cluster.verifiers[0].metrics
        proposals = metrics.get_sample_value("sdcp_spec_decode_num_drafts_total")
    assert (proposals > 0) == (draft != "none")
    assert len(completion.token_ids) == 24
    assert_greedy(target, prompt, completion.token_ids)
    assert not cluster.state.folder.exists()


async def test_only_draft_models_are_quantised(target, monkeypatch):
    dtypes, load = [], engines.load
    monkeypatch.setattr(engines, "load", lambda c, s, *a: dtypes.append(s.dtype) or load(c, s, *a))
    async with LocalCluster(Settings(target=target, draft=(target, "suffix"))) as cluster:
        assert all(
            instance.peer.trusted == (instance.identity.role == "drafter")
            for instance in cluster.router.registry.instances.values()
        )
    assert dtypes == ["int8", "auto"]


def test_the_default_drafts():
    assert (Settings().target_model, Settings().drafts) == (DEFAULT_TARGET, (DEFAULT_DRAFT,))
    assert Settings(target="m").drafts == ("suffix",)
    assert Settings(target="m", draft=("none",)).drafts == ()
    assert Settings(draft=("a", "suffix")).drafts == ("a", "suffix")


def test_a_state_folder_of_version_1_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/state-v1", tmp_path / "state")
    with claim(folder) as state:
        assert not state.roster.exists()
        assert (state.pki / "ca.crt").exists()


@pytest.mark.parametrize(
    ("marker", "cause"), [('{"version": 2}', "has version 2"), ("[", "damaged"), ("[]", "damaged")]
)
def test_another_version_of_the_state_folder_is_refused(tmp_path, marker, cause):
    (tmp_path / "state.json").write_text(marker)
    with pytest.raises(SdcpError, match=cause):
        State(tmp_path).prepare()
