"""The objects that the events of a viewer's file share: words, frames and tags, in pickle's memo.

Only opcodes that the unpickler of torch's viewer knows are used.
"""

from __future__ import annotations

import json
import pickle
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memory._native.signals import Ignoring
from memory.recording.origins import is_our_frame
from memory.recording.trace_file import WORDS

KEYS = ("frames", "module", "role", "tags", "user_metadata")  # whose values are shared
_OTHER_KEYS = ("action", "addr", "device_free", "size", "stream", "time_us")
WORD = {word: number for number, word in enumerate((*_OTHER_KEYS, *KEYS, *WORDS.values()))}
_NO_FRAMES = len(WORD)


class Memo:
    """It numbers from 0, and so overwrites the entries of what was pickled before it."""

    def __init__(self) -> None:
        self.places: dict[int, str] = {}
        self._count = 0
        self._pending: list[bytes] = []
        self._texts: dict[str, int] = {}
        self._frames: dict[tuple[Any, ...], bytes] = {}
        # Rows of an id and the entries for its KEYS. 0 stands for none, and row 0 for any other id.
        self._stacks = array("I", [0, _NO_FRAMES, 0, 0])
        self._tags = array("I", [0, 0, 0])
        self._tables: list[NDArray[np.uint32]] = []

    @staticmethod
    def text(value: str) -> bytes:
        data = value.encode(errors="surrogatepass")
        return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data

    def plain(self, value: Any) -> bytes:
        """Of dicts, lists, strings and whole numbers, with no use of the memo."""
        if isinstance(value, dict):
            items = b"".join(self.plain(key) + self.plain(each) for key, each in value.items())
            return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
        if isinstance(value, list):
            return _list(map(self.plain, value))
        if isinstance(value, int):
            return pickle.LONG1 + b"\x08" + value.to_bytes(8, "little", signed=True)
        return self.text(str(value))

    def fill(self, notes: Iterable[bytes]) -> Iterator[bytes]:
        """Opcodes that append each shared object to the list below, and remember it."""
        for data in (*map(self.text, WORD), pickle.EMPTY_LIST):
            self._put(data)
        for line in notes:
            with Ignoring(ValueError, TypeError, KeyError, OverflowError):
                self._add(json.loads(line.decode(errors="replace")))
            yield b"".join(self._pending)
            self._pending.clear()
        yield b"".join(self._pending)
        for rows, width in ((self._stacks, 4), (self._tags, 3)):
            table = np.frombuffer(rows, np.uint32).reshape(-1, width)
            self._tables.append(table[np.argsort(table[:, 0], kind="stable")].T.copy())

    def look_up(self, stacks: NDArray[Any], tags: NDArray[Any]) -> dict[str, NDArray[np.uint32]]:
        """For each of KEYS, the entry of each event."""
        columns: list[NDArray[np.uint32]] = []
        for table, ids in zip(self._tables, (stacks, tags), strict=True):
            rows = np.searchsorted(table[0], ids, side="right") - 1
            rows[table[0][rows] != ids] = 0
            columns += [column[rows] for column in table[1:]]
        return dict(zip(KEYS, columns, strict=True))

    def _add(self, note: Any) -> None:
        if note["note"] == "place":
            self.places[note["id"]] = note["name"]
        elif note["note"] == "tags" and note["names"]:
            names, joined = self._put(self.plain(note["names"])), "/".join(note["names"])
            self._tags += array("I", [note["id"], names, self._entry_of(joined)])
        elif note["note"] == "stack":
            frames = self._put(_list([self._frame(tuple(frame)) for frame in note["frames"]]))
            module, role = (self._entry_of(note.get(key) or "") for key in ("module", "role"))
            self._stacks += array("I", [note["id"], frames, module, role])

    def _frame(self, frame: tuple[Any, ...]) -> bytes:
        if (found := self._frames.get(frame)) is None:
            file, line, function = frame
            found = b""
            if not is_our_frame(str(file)):
                made = self._put(self.plain({"filename": file, "line": line, "name": function}))
                found = pickle.LONG_BINGET + made.to_bytes(4, "little")
            self._frames[frame] = found
        return found

    def _entry_of(self, text: str) -> int:
        if text and text not in self._texts:
            self._texts[text] = self._put(self.plain(text))
        return self._texts.get(text, 0)

    def _put(self, data: bytes) -> int:
        number, self._count = self._count, self._count + 1
        self._pending += [data, pickle.LONG_BINPUT, number.to_bytes(4, "little"), pickle.APPEND]
        return number


def _list(items: Iterable[bytes]) -> bytes:
    return pickle.EMPTY_LIST + pickle.MARK + b"".join(items) + pickle.APPENDS
