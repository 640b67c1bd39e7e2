"""The manual's pages, and the fenced blocks on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FORMULA = re.compile(r"[^#\n]* [=~] ")
_PRINTED_SUMMARY = re.compile(r"Read \S+: ")


def blocks(page, language):
    """Return the text of each of the page's blocks in this language. `sh` stands for any shell."""
    from markdown_it import MarkdownIt  # Modules with CUDA tests import this one, and must not need it.

    fences = [token for token in MarkdownIt().parse(text_of(page)) if token.type == "fence"]
    return [fence.content for fence in fences if _language(fence) == language]


def text_of(page):
    return page.read_text(encoding="utf-8")


def _language(fence):
    """A block counts as shell unless it is known to be something else, so that none escapes the tests."""
    label = fence.info.strip()
    if label in ("python", "text", "yaml", "json"):
        return label
    looks_like_text = _FORMULA.match(fence.content) or _PRINTED_SUMMARY.match(fence.content)
    looks_like_code = re.search(r"\b(recmodels|import)\b", fence.content)
    if not label and looks_like_text and not looks_like_code:
        return "text"
    return "sh"
