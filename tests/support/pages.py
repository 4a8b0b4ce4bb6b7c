"""Running the examples of a page of the docs.

Its `python` blocks run in order, in one namespace. A `text` block that directly follows one is what
it prints. A `console` block has `$ lion-suite` commands, each with its output. In an output, `...`
stands for any text.
"""

import contextlib
import doctest
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest

from lion_conformance._cli import main

BLOCK = re.compile(
    r"^```(?P<language>python|console)\n(?P<code>.*?)^```\n(\n```text\n(?P<output>.*?)^```)?",
    re.DOTALL | re.MULTILINE,
)
#: Importing the Trainer takes seconds, so this page runs beside the other tests of it.
TRAINER_PAGE = Path(__file__).parents[2] / "docs" / "guides" / "memory.md"


def run_examples(page, folder, capsys):
    text, module = page.read_text(encoding="utf-8"), ModuleType("sample")
    blocks = list(BLOCK.finditer(text))
    assert blocks
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "sample", module)
        for block in blocks:
            if block["language"] == "python":
                lines_before = "\n" * text.count("\n", 0, block.start("code"))
                exec(compile(lines_before + block["code"], page, "exec"), vars(module))
                _assert_shows(block["output"] or "...", capsys.readouterr().out)
            else:
                for entry in re.split(r"^\$ lion-suite ", block["code"], flags=re.MULTILINE)[1:]:
                    command, _, shown = entry.partition("\n")
                    main(shlex.split(command))
                    _assert_shows(shown, "".join(capsys.readouterr()))


def _assert_shows(shown, printed):
    options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, options), f"it prints:\n{printed}"
