"""From what follows `run` to a program that can be executed."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from memory._errors import InvalidValueError

_PYTHON_FILES = (".py", ".pyw", ".pyc", ".pyz", ".zip")


class NotStarted(Exception):
    """With the status that a shell would give."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.status = status


class Command(NamedTuple):
    path: str
    argv: list[str]


def resolve(words: list[str], is_module: bool) -> Command:
    """A Python file, folder or module runs in this Python. All else runs as in a shell."""
    if not words:
        raise InvalidValueError("run needs a script, a command, or -m and a module")
    name = words[0]
    if is_module:
        return _in_python(["-m", *words])
    if name.endswith(_PYTHON_FILES) and os.path.exists(name):
        return _in_python(words)
    if (path := _executable(name)) is not None:
        return Command(path, words)
    if os.path.isdir(name) or (os.path.exists(name) and not _is_for_another_program(name)):
        return _in_python(words)
    if os.access(name, os.X_OK):
        return Command(os.path.join(os.curdir, name), words)
    if os.path.exists(name):
        raise NotStarted(f"{name!r} is not executable, and is no Python script", 126)
    if name.endswith(_PYTHON_FILES):
        raise NotStarted(f"there is no file {name!r}", 2)
    raise NotStarted(f"there is no command or file {name!r}", 127)


def _executable(name: str) -> str | None:
    folders = [""] if os.sep in name else [each or os.curdir for each in os.get_exec_path()]
    paths = (os.path.join(folder, name) for folder in folders)
    return next((each for each in paths if os.path.isfile(each) and os.access(each, os.X_OK)), None)


def _is_for_another_program(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        line = file.readline(256)
    is_script = line.startswith(b"#!") and b"python" not in line
    return is_script or line.startswith(b"\x7fELF") or path.endswith(".sh")


def _in_python(words: list[str]) -> Command:
    """With the options that this Python was given, as in `python -u -m memory run train.py`."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and options[-1].endswith("m") and sys.argv[0].endswith("__main__.py"):
        last = options.pop().removesuffix("m")
        options += [last] if last != "-" else []
    dashes = ["--"] if words[0].startswith("-") and words[0] != "-m" else []
    return Command(sys.executable, [sys.executable, *options, *dashes, *words])
