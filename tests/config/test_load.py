import codecs
import re
from dataclasses import fields
from pathlib import Path

import pytest

from sdcp import SdcpError
from sdcp.cli.flags import FLAGS
from sdcp.cluster import Settings
from sdcp.config.load import Given, load
from sdcp.config.settings import keys
from sdcp.drafter.options import DrafterOptions
from sdcp.engine.load import DTYPES
from sdcp.router.registry import Peer
from sdcp.transport.h2.limits import Limits
from sdcp.verifier.options import VerifierOptions
from tests.support.commands import ROOT

FIXTURE = ROOT / "tests/fixtures/config-v1.toml"


@pytest.fixture
def from_file(tmp_path):
    def from_file(content, **environ):
        path = tmp_path / "sdcp.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, environ)

    return from_file


def test_a_file_of_version_1_loads():
    settings = load(None, {"SDCP_CONFIG": str(FIXTURE)})
    assert settings.drafts == ("HuggingFaceTB/SmolLM2-135M-Instruct", "suffix")
    assert (settings.verifiers, settings.processes) == (2, True)
    assert settings.state_dir == FIXTURE.parent / "state"
    assert settings.api.api_keys == ("first-key", "second-key")
    assert (settings.engine.dtype, settings.draft_engine.dtype) == ("bfloat16", "int8")
    assert (settings.verifier.poll_s, settings.transport.streams) == (7.5, 64)
    digest = bytes.fromhex("00112233445566778899aabbccddeeff" * 2)
    assert settings.router.peers == (Peer("https://drafter.example:7001", True, digest),)
    assert "first-key" not in repr(settings)


def test_flags_beat_variables_which_beat_the_file():
    environ = {"SDCP_API_PORT": "1", "SDCP_VERIFIERS": " 3", "SDCP_API_KEYS": ""}
    environ |= {"SDCP_PROCESSES": "No", "SDCP_DRAFT": "a, b"}
    environ |= {"SDCP_ROUTER_PEERS": '[{uri = "https://D:443/"}]'}
    settings = load(FIXTURE, environ, [Given("api.port", "2", "--port")])
    assert (settings.api.port, settings.verifiers, settings.transport.streams) == (2, 3, 64)
    assert (settings.processes, settings.draft) == (False, ("a", "b"))
    assert settings.router.peers == (Peer("https://d"),)
    assert len(settings.api.api_keys) == 2


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.encode("utf-16"),
        lambda text: "\n\n" + text.replace(" = ", "\t=").replace("\n", " \t\n\n  ").rstrip(),
    ],
)
def test_files_as_editors_save_them(from_file, save):
    text = FIXTURE.read_text(encoding="utf-8")
    assert from_file(save(text)) == from_file(text) != Settings()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("version = 2", "has version 2"),
        ('version = "1"', "version needs an integer"),
        ('[engine]\ndevice = "gpu"', "engine.device needs auto, cpu, cuda or cuda:N, not 'gpu'"),
        ("verifers = 2", "unknown key verifers; the nearest is verifiers"),
        ("port = 1", "unknown key port; the nearest is api.port"),
        ("[draftr]\nsparse-top = 1", "the nearest is drafter.sparse_top"),
        ("[apy]", "unknown key apy"),
        ('engine = "a:B"', "engine is a [section]"),
        ("[[router.peers]]\nuri = 'https://a'\ntrust = true", "nearest is router.peers.trusted"),
        ("[[router.peers]]\ntrusted = true", "router.peers.uri is missing"),
        ("[[router.peers]]\nuri = 'https://a'\ntrusted = 1", "trusted needs true or false"),
        ("[node]\nlisten = 'host'", "node.listen needs the form HOST:PORT"),
        ("state_dir = ''", "state_dir needs a string that is not empty"),
        ("[api]\nport = 70000", "api.port needs a number from 0 to 65535, not 70000"),
        ('[api]\nport = "80"', "api.port needs an integer, not '80'"),
        ("verifiers = true", "verifiers needs an integer, not true"),
        ("[verifier]\npoll_s = nan", "verifier.poll_s needs a finite number"),
        ("[transport]\nidle_s = 0", "transport.idle_s needs a number above 0"),
        ("[cache]\nretention_s = 9\nmemory_bytes = 5", "cache.memory_bytes: the cache's"),
        (
            '[node]\nrouters = ["http://a"]',
            "node.routers: 'http://a' does not start with https://",
        ),
        ('target_weights = "abc"', "64 hex digits"),
        ('[log]\nlevel = "loud"', "one of debug, info"),
        ("verifiers = 1\nverifiers = 2\n", "line 2"),
        ("verifiers\u00a0= 2", "a no-break space"),
        ("target = \u201cm\u201d", "a curly quote"),
        ("\n# déjà".encode("cp1252"), "line 2, is not UTF-8"),
        ("verifiers = 2".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_a_mistake_is_named_with_its_file(from_file, content, cause):
    with pytest.raises(SdcpError, match=rf"sdcp\.toml.*{re.escape(cause)}"):
        from_file(content)


@pytest.mark.parametrize("line", ['keys = ["top secret"]', "keys = [4711]", "keys = secret"])
def test_a_refusal_never_shows_a_key(from_file, line):
    with pytest.raises(SdcpError) as refusal:
        from_file(f"[api]\n{line}")
    assert not re.search("secret|4711", str(refusal.value).rpartition("sdcp.toml")[2])


def test_variables(from_file):
    with pytest.raises(SdcpError, match="SDCP_API_KEY; the nearest is SDCP_API_KEYS"):
        from_file("", SDCP_API_KEY="k")
    with pytest.raises(SdcpError, match="SDCP_VERIFIERS: verifiers needs an integer, not 'two'"):
        from_file("", SDCP_VERIFIERS="two")
    with pytest.warns(UserWarning, match="SDCP_XYZZY"):
        assert from_file("", SDCP_XYZZY="1") == Settings()
    assert from_file("", SDCP_API_PORT="tcp://127.0.0.1:80", SDCP_SERVICE_HOST="h") == Settings()


def test_every_option_is_a_key_and_takes_its_default():
    owners = {"transport": Limits, "verifier": VerifierOptions, "drafter": DrafterOptions}
    assert {f"{s}.{f.name}" for s, kind in owners.items() for f in fields(kind)} <= keys().keys()
    assert {key for flag in FLAGS.values() for key in flag.keys} <= keys().keys()
    environ = {k.variable: str(k.default) for k in keys().values() if k.default not in (None, ())}
    assert load(None, environ) == Settings()
    assert len({key.variable for key in keys().values()}) == len(keys())
    assert all(load(None, {"SDCP_ENGINE_DTYPE": d}).engine.dtype == d for d in DTYPES)


def test_the_reference_lists_every_key_with_its_default():
    def shown(default):
        if default in (None, ()) or isinstance(default, Path):
            return ""
        return (
            str(default).lower() if isinstance(default, bool) else str(default).removesuffix(".0")
        )

    page = (ROOT / "docs/configuration.md").read_text().partition("\n## Keys\n")[2]
    listed = dict(re.findall(r"^\| `([a-z0-9_.]+)` \| ?(.*?) ?\|", page, re.MULTILINE))
    assert listed == {name: shown(key.default) for name, key in keys().items()}


def test_the_engines_prefix_cache_can_be_turned_off(from_file):
    settings = from_file("[verifier]\nprefix_tokens = 0\n[drafter]\nprefix_tokens = 0")
    assert settings.verifier.prefix_tokens == settings.drafter.prefix_tokens == 0


@pytest.mark.parametrize(
    ("text", "count"), [("4096", 4096), ("32k", 32000), ("32K", 32768), ("25.6k", 25600)]
)
def test_a_context_is_spelt_as_in_vllm(text, count):
    assert load(environ={"SDCP_MAX_MODEL_LEN": text}).max_model_len == count


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('max_model_len = "1.0001k"', "max_model_len needs an integer"),
        ("max_model_len = 0", "max_model_len needs a number from 2"),
        ('revision = "a/../b"', "revision needs a branch, a tag or a commit"),
        ('targets = [{target = "a", reasoning = "x"}]', "reasoning needs one of separate, inline"),
        ('revision = "v1"\ntargets = [{target = "a"}]', "need a target; or put them in targets"),
    ],
)
def test_a_bad_key_of_a_target_is_refused(from_file, text, cause):
    with pytest.raises(SdcpError, match=cause):
        from_file(text).each_target()


def test_a_target_inherits_only_the_keys_that_suit_any_model(tmp_path):
    (path := tmp_path / "sdcp.toml").write_text("""
        target = "a"
        chat_template = "a.jinja"
        generation_config = "auto"
        max_model_len = 100
        targets = [
            {target = "b", chat_template = "b.jinja", max_model_len = "1K"},
            {target = "a", revision = "v1", reasoning = "inline"},
            {target = "c", generation_config = "none"},
        ]
    """)
    assert [
        (e.chat_template, e.revision, e.max_model_len, e.generation_config, e.reasoning)
        for e in load(path).each_target()
    ] == [
        (tmp_path / "a.jinja", "v1", 100, "auto", "inline"),
        (tmp_path / "b.jinja", None, 1024, "auto", "separate"),
        (None, None, 100, "none", "separate"),
    ]
