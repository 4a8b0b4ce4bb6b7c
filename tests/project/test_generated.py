"""What derives from the rules' files is up to date, and those use only the public interface."""

import ast

import pytest

from tools.generate import ROOT, texts

RULE_FILES = sorted((ROOT / "lion_core" / "_rules").glob("[a-z]*.py"))


def test_the_generated_files_are_current():
    stale = [path.name for path, text in texts().items() if path.read_text("utf-8") != text]
    assert not stale, "run `python -m tools.generate`"


@pytest.mark.parametrize("path", RULE_FILES, ids=lambda path: path.name)
def test_a_rule_of_ours_uses_nothing_that_a_user_cannot(path):
    nodes = [node for file in RULE_FILES for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"__setattr__"}
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level > 1:
            assert (node.module or node.names[0].name) == "extend"
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            assert node.attr in own
