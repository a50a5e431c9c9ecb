import pickle
import re
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest

from sdcp import SdcpError, Settings
from sdcp.api.options import ApiOptions
from sdcp.config.settings import ApiSettings, EngineSettings, NodeSettings, TargetSettings, keys
from sdcp.drafter.options import DrafterOptions
from sdcp.router.registry import Peer
from sdcp.verifier.options import VerifierOptions

ROUTER = Settings().router


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"verifiers": 0}, "verifiers needs a number from 1 to 64, not 0"),
        ({"processes": "perhaps"}, "processes needs true or false"),
        ({"target_weights": b"short"}, "target_weights needs a digest"),
        ({"targets": [TargetSettings(" ")]}, "targets.target needs a string that is not empty"),
        ({"api": ApiSettings(port=70000)}, "api.port needs a number from 0 to 65535"),
        ({"engine": EngineSettings(dtype="int4")}, "engine.dtype needs one of auto, float32"),
        ({"verifier": VerifierOptions(poll_s=-1)}, "verifier.poll_s needs a number above 0"),
        ({"verifier": DrafterOptions()}, "verifier needs VerifierOptions, not DrafterOptions"),
        ({"api": {"port": 1}}, "api needs ApiSettings, not dict"),
        ({"node": NodeSettings(routers="https://a")}, "node.routers needs a list"),
        ({"router": replace(ROUTER, peers=[Peer("http://a")])}, "router.peers.uri: 'http://a'"),
    ],
)
def test_a_bad_value_from_python_is_refused_by_its_key(fields, cause):
    with pytest.raises(SdcpError, match=re.escape(cause)):
        Settings(**fields)
    with pytest.raises(SdcpError, match=re.escape(cause)):
        replace(Settings(), **fields)


def test_values_from_python_take_their_canonical_form():
    node = NodeSettings(routers=["https://R:443/"])
    settings = Settings(target=Path("/m"), draft=[Path("/d")], state_dir="s", node=node)
    assert (settings.target, settings.draft, settings.state_dir) == ("/m", ("/d",), Path("s"))
    assert settings.node.routers == ("https://r",)
    assert pickle.loads(pickle.dumps(settings)) == settings
    with pytest.raises(FrozenInstanceError):
        settings.verifiers = 2


def test_a_section_may_be_of_its_base_class():
    sections = {"draft_engine": EngineSettings("cpu", "float32"), "api": ApiOptions(("k",))}
    settings = Settings(**sections)
    assert {name: getattr(settings, name) for name in sections} == sections


@pytest.mark.parametrize("key", [key for key in keys().values() if key.kind in (int, float)])
def test_every_number_has_a_range(key):
    for value in (-1, 2**64, float("nan")):
        with pytest.raises(SdcpError, match=f"{key.name} needs"):
            key.check(value)


def test_the_largest_toml_integer_can_stand_for_no_time_limit():
    assert keys()["router.give_up_s"].check(2**63 - 1, strict=True) == 2.0**63
