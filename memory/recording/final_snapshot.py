"""The snapshot of one process at the end of its journal, with no events."""

from __future__ import annotations

import functools
import json
from typing import Any

from memory._native.journal import Remains
from memory._native.signals import Ignoring
from memory.recording import trace_file
from memory.recording.journal_file import Chunk, JournalFile
from memory.recording.viewer_segments import owner_of, segments_of

_MOST_BLOCKS = 50_000  # beyond which small neighbours are joined
_LARGEST_SMALL = 1 << 20


def final_snapshot(source: JournalFile, events: list[Chunk], notes: list[Chunk]) -> dict[str, Any]:
    remains = Remains()
    for chunk in events:
        remains.feed(source.data(chunk))
    pieces = remains.pieces(_MOST_BLOCKS)
    wanted = {piece[6] for piece in pieces}
    known: dict[str, dict[int, Any]] = {"place": {}, "tags": {}, "stack": {}}
    folded = 0
    for line in source.lines(notes):
        with Ignoring(ValueError, TypeError, KeyError):
            note = json.loads(line.decode(errors="replace"))
            if note["note"] == "folded":
                folded += sum(count for _, count in note["events"])
            elif note["note"] != "stack" or note["id"] in wanted:
                known[note["note"]][note["id"]] = note
    names = {number: note["name"] for number, note in known["place"].items()}
    places = sorted(set(names.values()), key=trace_file.place_order)

    @functools.cache
    def owner(key: tuple[int, int]) -> dict[str, Any]:
        stack, tags = known["stack"].get(key[0], {}), known["tags"].get(key[1], {})
        keys = "filename", "line", "name"
        frames = [dict(zip(keys, frame, strict=True)) for frame in stack.get("frames", ())]
        return owner_of(tags.get("names", []), stack.get("module", ""), "", frames)

    def row(piece: tuple[int, ...]) -> tuple[Any, ...]:
        place, is_first, address, size, nbytes, stream, stack, tags = piece
        device, is_small = places.index(names[place]), size <= _LARGEST_SMALL
        return device, is_first, is_small, False, address, size, nbytes, 0, stream, (stack, tags)

    rows = (row(piece) for piece in pieces if piece[0] in names)
    return {
        "segments": segments_of(rows, owner, {}),
        "device_traces": [[] for _ in places],
        trace_file.KEY: {"version": trace_file.VERSION, "places": places, "dropped": folded},
    }
