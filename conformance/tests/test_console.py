"""The command line on a console that is not UTF-8."""

import os
import subprocess
import sys

import lion_core


def test_names_that_the_console_cannot_show_are_escaped(tmp_path):
    path = tmp_path / "rule.json"
    path.write_text(lion_core.Lion(no_decay=["gewichté"]).to_json())
    command = [sys.executable, "-m", "lion_conformance", "inspect", path]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert rb"gewicht\xe9" in output
