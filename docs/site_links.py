"""MkDocs hooks that make the manual, which is written to be read on a git host, work as a site.

README.md becomes the home page, and a file outside docs/ that a page links to is copied into the site. A link
to a missing file is left as it is, so that the strict build reports it.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
README = ROOT / "README.md"
_RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")
_CODE_SPAN = re.compile(r"`[^`\n]+`")
_TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add README.md, and every other file outside docs/ that a page links to."""
    linked = {README}
    for page in [README, *DOCS.glob("*.md")]:
        targets = _RELATIVE_LINK.findall(page.read_text(encoding="utf-8"))
        linked.update((page.parent / target).resolve() for target in targets)
    for path in sorted(linked):
        if path.is_relative_to(DOCS) or not path.exists():
            continue
        if path.is_dir():
            listing = "\n".join(sorted(child.name for child in path.iterdir()))
            files.append(File.generated(config, _site_path(path), content=listing))
        else:
            files.append(File.generated(config, _site_path(path), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point the page's links at the site's files, and mend the pipes in its tables."""
    folder = Path(page.file.abs_src_path).parent

    def relink(link: re.Match[str]) -> str:
        path = (folder / link[1]).resolve()
        return f"]({_site_path(path)}" if path.exists() else link[0]

    return _TABLE_ROW.sub(_unescape_pipes, _RELATIVE_LINK.sub(relink, markdown))


def _site_path(path: Path) -> str:
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    # A browser shows a .txt file, where it would download a .py file.
    suffix = "" if path.suffix == ".ipynb" else ".txt"
    return f"repository/{path.relative_to(ROOT).as_posix()}{suffix}"


def _unescape_pipes(row: re.Match[str]) -> str:
    """A git host needs a backslash before a pipe in a table's code, and Python-Markdown would show it."""
    return _CODE_SPAN.sub(lambda code: code[0].replace(r"\|", "|"), row[0])
