"""`sdcp templates`."""

import codecs
import json

import pytest

from sdcp.cli import templates
from sdcp.errors import SdcpError
from tests.frontend.chat.families import FAMILIES, UNREADABLE

GLM = FAMILIES["glm"].template


def report(capfd, *paths):
    status = templates.show([*paths], as_json=True)
    found = json.loads(capfd.readouterr().out)
    return status, {each["template"]: each["calls"] for each in found["templates"]}


@pytest.mark.full
def test_every_family_is_read_wherever_its_text_is_cut(tmp_path, capfd):
    for name, family in FAMILIES.items():
        (tmp_path / f"{name}.jinja").write_text(family.template)
    others = {"granite": "known", "lfm2": "known", "smollm3": "known", "smollm2": "taught"}
    assert report(capfd, tmp_path) == (0, {f"{n}.jinja": others.get(n, "read") for n in FAMILIES})


def test_a_bad_file_is_reported_without_losing_the_rest(tmp_path, capfd):
    saved = FAMILIES["qwen3"].template.replace("\n", "\r\n")
    (tmp_path / "windows.JINJA").write_bytes(codecs.BOM_UTF8 + saved.encode())
    (tmp_path / "wide.jinja").write_text(GLM, "utf-16")
    (tmp_path / "broken.jinja").write_text("{% if %}")
    (tmp_path / "odd.jinja").write_text(UNREADABLE)
    (tmp_path / "README.md").write_text("No template.")
    refused = dict.fromkeys(["wide.jinja", "broken.jinja", "odd.jinja"], "refused")
    assert report(capfd, tmp_path) == (0, refused | {"windows.JINJA": "read"})
    templates.show([tmp_path / "wide.jinja"], as_json=False)
    assert "save the file as UTF-8" in capfd.readouterr().out


def test_a_template_that_changes_some_values_is_not_served_and_not_called_read(tmp_path, capfd):
    escaping = GLM.replace("v if v is string", "v | replace('<', '&lt;') if v is string")
    (file := tmp_path / "escaping.jinja").write_text(escaping)
    assert report(capfd, file) == (0, {"escaping.jinja": "refused"})
    trimming = GLM.replace("v if v is string", "v | trim if v is string")
    file.write_text(trimming)
    assert report(capfd, file) == (1, {"escaping.jinja": "misread"})


def test_a_path_without_templates_is_an_error(tmp_path):
    with pytest.raises(SdcpError, match="no such folder"):
        templates.show([tmp_path / "absent"], as_json=False)
    with pytest.raises(SdcpError, match=r"no file that ends in \.jinja"):
        templates.show([tmp_path], as_json=False)
