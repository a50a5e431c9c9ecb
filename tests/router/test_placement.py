from dataclasses import replace

import pytest

from sdcp.router import contract
from sdcp.router.placement import Affinity, honours
from sdcp.router.request import BadRequest
from tests.router.scenario import EXTENDED, REQUEST, Scenario

OPTIONS = {"logprobs": 1, "grammar": 'start: "a"', "mirostat_milli": 5}  # no release has the last
ALL = (*EXTENDED, "grammar", "mirostat_milli")


@pytest.mark.parametrize(
    ("feature", "option"),
    [("options", "logprobs"), ("grammar", "grammar"), ("mirostat_milli", "mirostat_milli")],
)
def test_a_verifier_must_list_the_feature_of_every_option(feature, option):
    play, request = Scenario(), replace(REQUEST, options=OPTIONS)
    lacking = play.verifier("a", [each for each in ALL if each != feature])
    able = play.verifier("b", ALL, load=90)
    assert honours(able, request) and not honours(lacking, request)
    with pytest.raises(BadRequest, match=f"does not offer is needed: .*{option}$"):
        contract.check_fit(request, lacking)

    session = play.start(able, options=OPTIONS)
    assert play.opening.message["x_options"] == OPTIONS
    able.lost = True
    assert session.successor(play.now) is None


@pytest.mark.parametrize(
    ("features", "sent"),
    [
        (ALL, set(OPTIONS)),
        (EXTENDED, {"logprobs"}),
        (("control", "mirostat_milli"), {"mirostat_milli"}),
        ((), set()),
    ],
)
def test_a_drafter_is_sent_only_the_options_whose_features_it_lists(features, sent):
    play = Scenario()
    play.drafter(features=features)
    play.start(play.verifier(features=ALL), options=OPTIONS)
    assignment = play.reassign()[-1].message
    assert assignment.get("x_options") == ({key: OPTIONS[key] for key in sent} or None)


def test_a_prefix_is_remembered_by_whole_strides_and_within_its_scope():
    affinity, verifier = Affinity(), Scenario().verifier()
    request = replace(REQUEST, prompt=list(range(200)))
    affinity.place(request, [verifier])
    assert affinity.holders(request) == [verifier.uri] * 3
    assert affinity.holders(replace(request, prompt=[*range(127), 0, 0])) == [verifier.uri]
    assert affinity.holders(replace(request, scope=b"another scope 16")) == []
