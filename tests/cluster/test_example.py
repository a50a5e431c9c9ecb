import json
import shlex
import shutil
import subprocess
from itertools import pairwise

import pytest

from sdcp.cluster.example import suggestion
from sdcp.config.settings import ApiSettings
from sdcp.transport.tls.pki import init_ca, issue
from tests.support.commands import until

NAME = """it's "$HOME" `id` é!"""


def certificate(folder, host):
    init_ca(folder / "pki")
    return issue(folder / "pki", "router", f"https://{host}:1", folder / "the api")


@pytest.mark.parametrize(
    ("host", "named", "url", "goes_to"),
    [
        ("0.0.0.0", None, "http://127.0.0.1:81", None),
        ("::", None, "http://[::1]:81", None),
        ("127.0.0.1", "127.0.0.1", "https://127.0.0.1:81", None),
        ("::", "llm.invalid", "https://llm.invalid:81", "::[::1]:81"),
    ],
)
def test_the_url_is_one_that_this_machine_reaches(tmp_path, host, named, url, goes_to):
    settings = ApiSettings(tls_cert=named and certificate(tmp_path, named).cert)
    words = shlex.split(suggestion(settings, host, 81, NAME, True).removeprefix("try: "))
    after = dict(pairwise(words))
    assert f"{url}/v1/chat/completions" in words and after.get("--connect-to") == goes_to
    assert json.loads(after["-d"])["model"] == NAME


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("awkward", [False, True])
def test_serve_ends_its_start_up_with_a_command_that_works(shell, target, awkward):
    flags, keys = ["--cors-origin", "https://app.invalid"], {}
    if awkward:
        target = shutil.copytree(target, shell.folder / "base")
        config = json.loads((path := target / "tokenizer_config.json").read_text())
        path.write_text(json.dumps(config | {"chat_template": None}))
        files, keys = certificate(shell.folder, "localhost"), {"SDCP_API_KEYS": "sesame,other"}
        flags += ["--set", f"api.tls_cert={files.cert}", "--set", f"api.tls_key={files.key}"]
        flags += ["--processes", "--log-format", "json"]
    process = shell.daemon(
        "serve", target, "--port", 0, "--served-name", NAME, *flags, environ=keys
    )
    until(lambda: "try: " in process.log.read_text() or process.poll(), "the end of the start-up")
    *_, serving, last = process.log.read_text().splitlines()
    if awkward:
        serving, last = (json.loads(line)["message"] for line in (serving, last))
    assert f"serving {NAME} at http" in serving and "sesame" not in last

    command = f"{last.partition('try: ')[2]} -i -H 'Origin: https://app.invalid'"
    reply = subprocess.check_output(command, shell=True, env=shell.environ | keys, text=True)
    assert "access-control-allow-origin: https://app.invalid" in reply
    body = json.loads(reply.splitlines()[-1])
    assert (body["model"], body["object"] == "text_completion") == (NAME, awkward)
    if not awkward:
        url = serving.rpartition(" at ")[2]
        assert shell.run("chat", "--url", url, "-q", "hi", "--max-tokens", 9, "--seed", 1).strip()
    process.terminate()
    assert process.wait() == 0
