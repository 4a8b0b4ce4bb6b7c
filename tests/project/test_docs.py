"""The examples of the docs and docstrings run and print what is shown, and links lead somewhere."""

import ast
import doctest
import importlib
import re
from pathlib import Path

import pytest

from tests.support.pages import BLOCK, TRAINER_PAGE, run_examples

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if BLOCK.search(text_of(p)) and p != TRAINER_PAGE],
    ids=lambda p: p.name,
)
def test_samples_run(page, tmp_path, capsys):
    run_examples(page, tmp_path, capsys)


@pytest.mark.parametrize(
    "text",
    [
        "```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n",
        "```console\n$ lion-suite inspect absent\nA snapshot\n```\n",
    ],
    ids=["python", "console"],
)
def test_a_stale_output_fails(text, tmp_path, capsys):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match="it prints"):
        run_examples(page, tmp_path, capsys)


def modules_with_examples():
    for base, pattern in [(ROOT, "lion_*/**/*.py"), (ROOT / "conformance", "lion_*/**/*.py")]:
        for path in sorted(base.glob(pattern)):
            if ">>> " in text_of(path):
                yield ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(
                    ".__init__"
                )


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, runner = importlib.import_module(name), doctest.DocTestRunner()
    # doctest's own search passes over a class whose `__module__` is the public one.
    for node in ast.walk(ast.parse(text_of(Path(module.__file__)))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            text = ast.get_docstring(node) or ""
            runner.run(doctest.DocTestParser().get_doctest(text, vars(module), name, None, 0))
    assert runner.tries
    assert not runner.failures


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", text_of(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_the_command_that_ci_runs():
    readme = text_of(PAGES[0])
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []
    assert text_of(ROOT / ".ci" / "run").splitlines()[-1] in readme
