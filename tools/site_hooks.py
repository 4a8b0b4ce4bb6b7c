"""MkDocs hooks. The pages are written for a git host, and link to files outside docs/ too."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[1]
#: The page that shows each of those files.
_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"} | {
    f"examples/{path.name}": f"examples/{path.stem}.md" for path in _ROOT.glob("examples/*.*")
}
_UNSEARCHED = "---\nsearch: {exclude: true}\n---\n"
_LINK = re.compile(r"(?<=\]\()[\w./-]+\.\w+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> None:
    for source, page in _PAGES.items():
        text = (_ROOT / source).read_text(encoding="utf-8")
        if not source.endswith(".md"):
            text = f"{_UNSEARCHED}# {source}\n\n```{Path(source).suffix[1:]}\n{text}```\n"
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = page.file.src_uri
    source = next((path for path, its in _PAGES.items() if its == here), f"docs/{here}")

    def relinked(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0]))
        target = _PAGES.get(target) or posixpath.relpath(target, "docs")
        return posixpath.relpath(target, posixpath.dirname(here) or ".")

    markdown = markdown.replace("\\|", "|")  # Only a git host needs that escape in a table's code.
    return _LINK.sub(relinked, markdown)
