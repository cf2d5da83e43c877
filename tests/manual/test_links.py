"""Links between the pages lead somewhere."""

import re
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.manual.pages import PAGES, ROOT, blocks, spans


def links(page):
    """The file and the anchor of each link or picture that stays in the repository."""
    for span in spans(page, "link_open", "image"):
        url = urlsplit(span.attrGet("href") or span.attrGet("src"))
        if not url.scheme:
            path = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
            yield path.resolve(), unquote(url.fragment)


def anchors(page):
    """As GitHub makes them from the headings."""
    for opening, heading in pairwise(blocks(page)):
        if opening.type == "heading_open":
            title = "".join(span.content for span in heading.children)
            yield re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in set(links(page))
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_contents_lead_to_every_page():
    pages = {(ROOT / page).resolve() for page in PAGES if not page.endswith("README.md")}
    assert pages <= dict(links("docs/README.md")).keys()
