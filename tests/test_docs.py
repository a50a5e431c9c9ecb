import re

from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)(.+?)\)", prose(page))
    ]
    assert {page for page, _ in links} >= {ROOT / "README.md", ROOT / "docs/api.md"}
    assert [f"{page.name}: {link}" for page, link in links if not resolves(page, link)] == []
