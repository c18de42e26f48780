"""Which source line a stack is charged to, and how names from a file become text."""

from __future__ import annotations

import functools
import os
import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from memory._errors import InvalidValueError
from memory._native.signals import Ignoring

GROUPINGS = ("tag", "line", "module", "role")
NO_TAG, NO_LINE, NO_MODULE = "(no tag)", "(no stack)", "(no module)"
BEFORE_RECORDING = "(from before the recording)"
_PLUMBING = re.compile(r"(^|[/\\])(torch|numpy)[/\\]|[/\\]copy\.py$")
# By the look of the path, since the trace may come from another machine.
_INSTALLED = re.compile(
    r"(^|[/\\])(site|dist)-packages[/\\]"
    r"|[/\\]lib(64)?[/\\]python3[.\d]*t?(\.zip)?[/\\]|\\Lib\\"
    r"|/bin/[^/.]+$"  # a package's launcher
    r"|^<(frozen |eval_with_key|attrs generated|__array_function__|torch)|^fx_generated_"
    r"|[/\\](torchinductor_[^/\\]*|transformers_modules)[/\\]"
    r"|(^|[/\\])(torch|numpy)[/\\]"
)
_LIBRARY_ROOT = re.compile(r"^.*(-packages|/lib(64)?/python3[.\d]*t?)/")
_NATIVE = (".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".so", ".S", "??")
_ALLOCATOR = re.compile(r"unwind|Traceback|gather|Allocator|^c10::|empty_(generic|strided|cuda)")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def check_layout(by: str | None, depth: int | None, top: int) -> None:
    if by not in (None, *GROUPINGS):
        raise InvalidValueError(f"by must be one of {', '.join(GROUPINGS)}, got {by!r}")
    for name, value in (("depth", 1 if depth is None else depth), ("top", top)):
        if type(value) is not int or value < 1:
            raise InvalidValueError(f"{name} must be a whole number from 1, got {value!r}")


def as_text(value: str, most: int = 300) -> str:
    """Names come from a file, so control characters must not reach a terminal."""
    if (value := value[:most]).isprintable():
        return value
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value)


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def is_python(frame: Frame) -> bool:
    return frame.line != 0 and not frame.file.endswith(_NATIVE)


def owner_lines(frames: Sequence[Frame]) -> tuple[str, str]:
    """The user's innermost line, and the library's line that it led to, or "".

    Where no line is the user's, the innermost outside torch and NumPy takes its place.
    """
    python = [frame for frame in frames if is_python(frame)]
    for depth, frame in enumerate(python):
        if is_the_users(frame):
            return frame_text(frame), library_text(_nearest(python[:depth])) if depth else ""
    if python or not frames:
        return frame_text(_nearest(python)) if python else NO_LINE, ""
    return _native_line(frames), ""


def _native_line(frames: Sequence[Frame]) -> str:
    """For a thread with no Python: autograd's node, or else the first frame past the allocator."""
    nodes = (frame for frame in frames if "autograd::generated::" in frame.function)
    callers = (frame for frame in frames if not _ALLOCATOR.search(frame.function))
    if (frame := next(nodes, None) or next(callers, None)) is None:
        return NO_LINE
    return frame_text(frame) if frame.line else as_text(frame.function)


def frame_text(frame: Frame) -> str:
    file = frame.file
    with Ignoring(OSError):
        file = file.removeprefix(os.getcwd() + os.sep)
    return as_text(f"{file[-200:]}:{frame.line} in {frame.function}")


def library_text(frame: Frame) -> str:
    return frame_text(frame._replace(file=_LIBRARY_ROOT.sub("", frame.file)))


def _nearest(frames: Sequence[Frame]) -> Frame:
    return next((frame for frame in frames if not _is_plumbing(frame.file)), frames[0])


def is_the_users(frame: Frame) -> bool:
    made_by_dataclasses = frame.file == "<string>" and frame.function == "__init__"
    return not made_by_dataclasses and not _is_installed(frame.file)


@functools.lru_cache(4096)
def _is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


@functools.lru_cache(4096)
def _is_plumbing(file: str) -> bool:
    return bool(_PLUMBING.search(file))
