from importlib.metadata import version

import pytest

import sdcp
from sdcp.cli.commands import app
from sdcp.cli.endpoint import Endpoint
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError


def test_the_version_needs_no_heavy_import(shell):
    process = shell.python("-X", "importtime", "-m", "sdcp", "--version")
    out, imports = process.communicate()
    assert (process.returncode, out) == (0, f"sdcp {version('sdcp')}\n")
    assert sdcp.__version__ == version("sdcp")
    assert "typer" in imports and "numpy" not in imports and "sdcp.config" not in imports


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve ./a --target ./b", "the target is given twice"),
        ("chat ./a --url localhost:1", "--url is for a running server"),
        ("batch in -o out --target ./a --port 1", "--port is for a running server"),
        ("chat --draft suffix", "--draft needs a MODEL"),
        ("chat --min-p 2", "--min-p needs a number from 0 to 1"),
        ("chat --repetition-penalty nan", "--repetition-penalty needs a number"),
        ("plan ./a --acceptance 1 --prompts file", "leave out --acceptance"),
        ("plan --pass 9 --draft-step 1 --acceptance 1 --draft ./d", "--draft needs a MODEL"),
        ("plan ./a --acceptance 2", "--acceptance must be from 0 to 1"),
        ("plan ./a --streams 257", "--streams must be from 1 to 256"),
    ],
)
def test_flags_that_do_not_fit_are_named(line, cause):
    with pytest.raises(SdcpError, match=cause):
        app(line.split(), standalone_mode=False)


def test_a_url_is_read_as_people_write_it():
    for url in ("localhost:81", "http://localhost:81/", "http://localhost:81/v1/"):
        assert Endpoint.find(Settings(), url).url == "http://localhost:81"
    for url in ("ftp://localhost", "http://", "http://localhost:port", "http://[::1", "a:b@c"):
        with pytest.raises(SdcpError, match=r"not an http or https URL|--api-key"):
            Endpoint.find(Settings(), url)
