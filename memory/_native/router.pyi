from collections.abc import Callable
from typing import final

from memory._native.devices import CurrentStream, Poller
from memory._native.handles import Allocation
from memory._native.ledger import Counter
from memory._native.pool import Pool
from memory.interface.place import PlaceLike
from memory.interface.streams import Stream, StreamLike

@final
class StreamRoute:
    def __init__(
        self,
        current: CurrentStream,
        stream: Stream | None,
        find_pool: Callable[[Stream], Pool | None],
        works_in_capture: bool,
    ) -> None: ...

@final
class Routes:
    def add(
        self,
        first: object,
        second: object,
        value: Pool | StreamRoute | Counter,
        read_index: Callable[[], int] | None = None,
        index: int | None = None,
    ) -> None: ...
    def clear(self) -> None: ...

@final
class Router:
    def __init__(
        self,
        pools: Routes,
        slow_alloc: Callable[[PlaceLike, int, StreamLike | None, str | None, bool], Allocation],
        counters: Routes,
        slow_counter: Callable[[str, PlaceLike], object],
        poller: Poller,
    ) -> None: ...
    def alloc(
        self,
        place: PlaceLike,
        nbytes: int,
        *,
        stream: StreamLike | None = None,
        tag: str | None = None,
        reclaim: bool = True,
    ) -> Allocation: ...
    def stat_current(self, stat: str, place: PlaceLike) -> int: ...
    def stat_peak(self, stat: str, place: PlaceLike) -> int: ...
