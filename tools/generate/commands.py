"""docs/reference/commands.md: each command of `lion-suite`, from its help."""

import argparse

from lion_conformance._cli import _COMMANDS, _parser

from . import docstrings
from .markdown import table

_HEAD = """# Commands

This page is generated from `lion-suite COMMAND --help`. A command exits with 0 if all agrees, with
1 if something differs, and with 2 if it could not run. [File formats](formats.md#json-output)
describes what `--json` prints. `lion-suite --version` prints the version."""


def page() -> str:
    (commands,) = (x for x in _parser()._actions if x.dest == "command")
    blocks = [_HEAD]
    for name, parser in commands.choices.items():
        actions = [x for x in parser._actions if x.dest != "help"]
        operands = [_usage(x) for x in actions if not x.option_strings]
        blocks += [
            f"## {name}",
            f"```sh\n{' '.join(['lion-suite', name, *operands, '[OPTIONS]'])}\n```",
            *docstrings.parsed(_COMMANDS[name]).paragraphs,
            table(["Argument", "Meaning"], [[f"`{_usage(x)}`", _meaning(x)] for x in actions]),
        ]
    return "\n\n".join(blocks) + "\n"


def _usage(action: argparse.Action) -> str:
    value = str(action.metavar or action.dest.upper())
    shapes = {0: "", "?": f"[{value}]", "+": f"{value} ...", "*": f"[{value} ...]", None: value}
    return f"{', '.join(action.option_strings)} {shapes[action.nargs]}".strip()


def _meaning(action: argparse.Action) -> str:
    text = (action.help or "").replace("*", "\\*")
    choices = ", ".join(f"`{choice}`" for choice in action.choices or ())
    return f"{text}. Choices: {choices}" if choices else text
