"""The `lion-suite` command. A subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import io
import os
import re
import signal
import sys
import textwrap
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from lion_core._util.lists import one_line

from .._common.isolated import isolated
from .._common.targets.text import resolve
from . import check, convert, diff, identify, inspect, translate
from .common import COULD_NOT_RUN, print_error

#: A module's docstring is its help.
_COMMANDS = {
    "check": check,
    "translate": translate,
    "identify": identify,
    "convert": convert,
    "diff": diff,
    "inspect": inspect,
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code: 0 agrees, 1 differs, 2 could not run.

    Without `argv` this is the program itself, which runs someone's code in another process.
    """
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names may not fit the console's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if argv is None and (vars(args).get("target") or vars(args).get("source") or args.modules):
            return _run_isolated(sys.argv[1:])
        for module in args.modules or ():
            resolve(f"{module}:__name__")
        code = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader has gone, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_RUN
    except Exception as error:  # Python's own exit code would be 1, which means "differs".
        expected = isinstance(error, ValueError | TypeError | OSError | ImportError)
        message = str(error) if expected else f"{type(error).__name__}: {error}"
        print_error(f"lion-suite {args.command}: error: {message}")
        return COULD_NOT_RUN


def _run_isolated(argv: Sequence[str]) -> int:
    """That code can end a process with any status, as `os._exit(0)` does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Which stops the child too.
    with isolated() as call:
        try:
            return call(main, argv)
        except ChildProcessError as error:
            raise ChildProcessError(f"the optimizer's process {error} before any verdict") from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(one_line(message))


def _wrapped(about: str) -> str:
    """argparse would join all paragraphs, and the items of a list."""

    def fill(found: re.Match[str]) -> str:
        indent = "  " if found[0].startswith("- ") else ""
        words = " ".join(found[0].split())
        return textwrap.fill(words, 78, subsequent_indent=indent, break_on_hyphens=False)

    return re.sub(r".+(\n(?!- ).+)*", fill, about)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lion-suite",
        description="Optimizers with identical values in PyTorch, Keras and JAX.",
        epilog="Exit codes: 0 agrees, 1 differs, 2 could not run.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=metadata.version("lion-suite"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        about = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=about.partition("\n")[0],
            description=_wrapped(about),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.configure(command)
        about = "import a module first, for the rules of your own in it"
        command.add_argument(
            "--import", dest="modules", action="append", metavar="MODULE", help=about
        )
    return parser
