"""Loads a pickle of plain data, which can run no code and cannot crash the interpreter.

The unpickler hashes each key. A deeply nested tuple overflows the C stack there, and one whose
members are shared takes for ever. So the opcodes are scanned on their way in, and each tuple that
is not plainly flat passes through `persistent_load`, which makes it a list if it holds another.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import re
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NoReturn

from memory._errors import FormatError

_BLOCK = 1 << 20
_LONGEST_TUPLE = 16
_SMALL_INT = rb"(?:K.|M..|J....)"
_SHORT = b"|".join(rb"\x%02x.{%d}" % (n, n) for n in range(256))  # a length, and that many bytes
# Complete opcodes that need no attention, the commonest first. Each round of the loop is costly, so
# it takes a remembered key with its value where it can.
_ORDINARY = re.compile(
    rb"(?:h.(?:h.|\x8a\x07.{7}|\x8a\x06.{6}|K.K.\x86|K.|M..|j....|)|j....(?:j....|)|u?\}\x94\("
    rb"|%b%b\x86|u(?!e)|[\x94(}\]eas)N\x88\x89ld012\x8f\x90]|K.|M..|[Jr]....|[q\x80]."
    rb"|G.{8}|[\x8a\x8cCU](?:%b)|[IFLSVpg][^\n]*+\n"
    # Before Python 3.11.5, a possessive loop keeps part of a failed round unless it ends like this.
    rb"|(?!))*+" % (_SMALL_INT, _SMALL_INT, _SHORT),
    re.DOTALL,
)
_MAKES_TUPLE = b"t\x85\x86\x87\x91"  # or a frozenset
_LENGTH_BYTES = {ord("X"): 4, ord("B"): 4, ord("T"): 4, 0x8D: 8, 0x8E: 8, 0x96: 8}
_FRAME, _LONG4, _STACK_GLOBAL, _STOP, _SETITEMS = b"\x95\x8b\x93.u"
_NAMES_A_CLASS = re.compile(rb"[ci]([\w.]+)\n([\w.]+)\n")


def load(file: BinaryIO, on_dicts: Callable[[list[Any]], None]) -> Any:
    """Raises FormatError, or MemoryError. `on_dicts` is shown lists as they gain new dicts."""
    try:
        # CPython may print a SystemError of its own when a damaged length is refused.
        with contextlib.redirect_stderr(io.StringIO()):
            unpickler = _DataOnly(io.BufferedReader(_Stream(_checked(file)), _BLOCK))
            unpickler.on_dicts = on_dicts
            return unpickler.load()
    except (FormatError, MemoryError, OSError):
        raise
    except Exception as error:
        raise _damaged(str(error)[:100] or type(error).__name__) from None


class _DataOnly(pickle.Unpickler):
    on_dicts: Callable[[list[Any]], None]

    def find_class(self, module: str, name: str) -> NoReturn:
        raise _not_plain(module, name)

    def persistent_load(self, made: Any) -> Any:
        if isinstance(made, list):
            self.on_dicts(made)
        if not isinstance(made, tuple | frozenset):
            return made
        nested = any(isinstance(member, tuple | frozenset) for member in made)
        return list(made) if nested or len(made) > _LONGEST_TUPLE else made


def _checked(file: BinaryIO) -> Iterator[bytes]:
    """The pickle without its frames, and with BINPERSID after each object that needs a look."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    rest = b""
    while block := file.read(max(_BLOCK, len(rest))):
        data, at, parts = rest + block, 0, []
        while True:
            found = _ORDINARY.match(data, at)
            parts.append(data[at : (at := found.end() if found else at)])
            opcode = data[at] if at < len(data) else None
            if opcode is None or (length := _length(data, at)) > len(data) - at:
                break
            if opcode != _FRAME:
                looked_at = opcode in _MAKES_TUPLE or opcode == _SETITEMS
                parts.append(data[at : at + length] + pickle.BINPERSID * looked_at)
            if opcode in (_STOP, _STACK_GLOBAL):  # `find_class` refuses the latter
                yield b"".join(parts)
                return
            at += length
        yield b"".join(parts)
        if (rest := data[at:]) and _length(rest, 0) - len(rest) > size - file.tell():
            break
    raise _damaged("it ends too soon")


def _length(data: bytes, at: int) -> int:
    """Of an opcode that `_ORDINARY` did not take. It may be more than there is."""
    opcode = data[at]
    if opcode in _MAKES_TUPLE or opcode in (_STOP, _STACK_GLOBAL):
        return 1
    if opcode == _SETITEMS:  # and APPENDS
        return 2
    if opcode == _FRAME:
        return 9
    if count := _LENGTH_BYTES.get(opcode):
        return 1 + count + int.from_bytes(data[at + 1 : at + 1 + count], "little")
    if opcode in b"hjKMJrq\x80G\x8a\x8cCUIFLSVpg":  # ordinary, but cut off
        return len(data) - at + 1
    if opcode == _LONG4:
        raise FormatError("it holds a huge number, which no trace does")
    if named := _NAMES_A_CLASS.match(data, at):
        raise _not_plain(named[1].decode(), named[2].decode())
    raise _damaged(f"{bytes([opcode])!r} is no opcode for plain data")


class _Stream(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _not_plain(module: str, name: str) -> FormatError:
    what = reprlib.repr(f"{module}.{name}")
    return FormatError(f"it refers to {what}, and a trace holds plain data only")


def _damaged(cause: str) -> FormatError:
    return FormatError(f"it is damaged, or not a pickle: {cause}")
