"""The examples of the docs and docstrings run and print what is shown, and links lead somewhere.

A page's `python` blocks run in order, in one namespace. A `text` block that directly follows one is
what it prints. A `console` block has `$ lion-suite` commands, each with its output. In an output,
`...` stands for any text.
"""

import ast
import doctest
import importlib
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest

from lion_conformance._cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^```(?P<language>python|console)\n(?P<code>.*?)^```\n(\n```text\n(?P<output>.*?)^```)?",
    re.DOTALL | re.MULTILINE,
)


def text_of(page):
    return page.read_text(encoding="utf-8")


def assert_shows(shown, printed):
    options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, options), f"it prints:\n{printed}"


def run_examples(page, module, capsys):
    text = text_of(page)
    for block in BLOCK.finditer(text):
        if block["language"] == "python":
            lines_before = "\n" * text.count("\n", 0, block.start("code"))
            exec(compile(lines_before + block["code"], page, "exec"), vars(module))
            printed = capsys.readouterr().out
            if block["output"]:
                assert_shows(block["output"], printed)
        else:
            for entry in re.split(r"^\$ lion-suite ", block["code"], flags=re.MULTILINE)[1:]:
                command, _, shown = entry.partition("\n")
                main(shlex.split(command))
                assert_shows(shown, "".join(capsys.readouterr()))


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sample", ModuleType("sample"))
    return sys.modules["sample"]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(text_of(p))], ids=lambda p: p.name
)
def test_samples_run(page, module, capsys):
    run_examples(page, module, capsys)


@pytest.mark.parametrize(
    "text",
    [
        "```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n",
        "```console\n$ lion-suite inspect absent\nA snapshot\n```\n",
    ],
    ids=["python", "console"],
)
def test_a_stale_output_fails(text, module, capsys, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match="it prints"):
        run_examples(page, module, capsys)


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
