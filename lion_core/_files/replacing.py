"""Putting a file in place whole or not at all, and whether a command may put it there."""

import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from .._util.lists import one_line
from .mapped import displace

StrPath = str | os.PathLike[str]

_WORKSPACE = ".lion-suite.partial"


def write_whole(path: StrPath, fill: Callable[[Path], object], mode: int | None = None) -> None:
    """`fill` writes the file at the place that it is given, and may be called twice.

    A symbolic link is followed. Without a `mode`, a file that is replaced hands on its own.
    """
    target = Path(os.path.realpath(path))
    try:
        if os.path.lexists(target):
            old = target.stat().st_mode
            if not stat.S_ISREG(old):  # Renaming would replace a pipe or a device.
                raise FileExistsError("it exists, and is not a regular file")
            mode = old if mode is None else mode
        try:
            _through(target.with_name(_WORKSPACE), target, fill, mode)
        except OSError:  # A save beside this one took the workspace over.
            _through(target.with_name(f".{uuid.uuid4().hex}.partial"), target, fill, mode)
    except OSError as error:
        raise type(error)(one_line(f"cannot write {path}: {error.strerror or error}")) from error


def _through(
    workspace: Path, target: Path, fill: Callable[[Path], object], mode: int | None
) -> None:
    """The workspace is a folder, so that a later save finds what a killed one has left."""
    partial = workspace / uuid.uuid4().hex
    shutil.rmtree(workspace, ignore_errors=True)
    try:
        workspace.mkdir(0o700)
        partial.touch()
        mode = partial.stat().st_mode if mode is None else mode
        fill(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(stat.S_IMODE(mode))
        displace(target, lambda: partial.replace(target))
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def check_output(
    path: Path, inputs: Iterable[StrPath | None], is_own: Callable[[Path], bool], force: bool
) -> None:
    """Refuses a path at which a command would replace what it reads, or what it did not write.

    Args:
        inputs: Files and folders. They are known again under any other name or link.
        is_own: Whether the command wrote that file. It may lie in one of those folders.
        force: Another's file may go too, but still no input.
    """
    if not os.path.exists(path):
        return
    if not path.is_file():
        raise ValueError(f"{one_line(path)} exists, and is not a regular file")
    own = is_own(path)
    for source in map(Path, filter(None, inputs)):
        if _is_same(source, path):
            raise ValueError(f"{one_line(path)} is an input of this command: choose another name")
        if not own and os.path.isdir(source) and any(_is_same(x, path) for x in source.rglob("*")):
            raise ValueError(f"{one_line(path)} is part of {one_line(source)}: choose another name")
    if not (own or force or path.stat().st_size == 0):
        raise ValueError(
            f"{one_line(path)} exists, and this command did not write it: "
            "choose another name, or give --force to replace it"
        )


def _is_same(a: Path, b: Path) -> bool:
    return os.path.exists(a) and a.samefile(b)
