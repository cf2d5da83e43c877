"""The manual, as a Markdown renderer reads it."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
DOCS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))
PAGES = ["README.md", "CHANGELOG.md", *DOCS]


def blocks(page):
    return MarkdownIt("js-default").parse((ROOT / page).read_text(encoding="utf-8"))


def spans(page, *kinds):
    return [span for block in blocks(page) for span in block.children or () if span.type in kinds]
