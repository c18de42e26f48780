"""When a dropped block may be used again."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import attrs

from memory.backends import ordering, pending
from memory.interface.place import Place
from memory.interface.streams import Stream


@attrs.frozen(kw_only=True)
class ReusePolicy:
    """A pool reads the flags once, and calls the methods as its blocks are dropped.

    By default a block goes straight back to work on its own stream, behind what is queued there,
    and waits only for the streams that were recorded on it.
    """

    place: Place
    # For memory that the CPU writes at its free, or that goes elsewhere next.
    waits_for_own_stream: bool = False
    # The streams on which an exported block may be in use without having been recorded.
    export_streams: Callable[[], Iterable[Stream]] | None = None
    # For memory that is unmapped: the device's streams as one, since any of them may be using it.
    all_streams: Stream | None = None
    # A cache is freed when its stream is dropped, so the stream must last until its work is done.
    keeps_stream: bool = False

    @property
    def waits_after_export(self) -> bool:
        return self.export_streams is not None

    def defer(self, block: object, own: Stream | None, used: list[Stream], exported: bool) -> None:
        streams = list(used)
        if own is not None and self.waits_for_own_stream:
            streams.append(own)
        if self.all_streams is not None:
            streams.append(self.all_streams)
        if exported and self.export_streams is not None:
            streams += self.export_streams()
        for stream in dict.fromkeys(streams):
            pending.hold(stream, block, self.place)

    take_on_current_stream = staticmethod(ordering.take_on_current_stream)
    follow_copies = staticmethod(ordering.follow_copies)

    def keep_stream(self, stream: Stream) -> None:
        """Called when the last block that held the stream has been dropped."""
        pending.hold(stream, None)
