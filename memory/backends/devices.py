"""Which devices there are, which is current, and the back end of each."""

from __future__ import annotations

import functools
import numbers
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import attrs

from memory._errors import BackendError, InvalidTypeError, PlaceError
from memory._forks import no_fork
from memory._native.dispatch import CurrentPlace
from memory._native.signals import Undo, is_interrupt
from memory.backends.host import CpuBackend, PinnedBackend, locks_pages
from memory.backends.sim import SimBackend
from memory.interface import kinds
from memory.interface.backend import Backend
from memory.interface.options import SimDevice
from memory.interface.place import CPU, PINNED, Place, PlaceLike
from memory.interface.records import DeviceInfo
from memory.interface.signals import Scope
from memory.interface.streams import Stream, StreamLike
from memory.interface.table import utils
from memory.interface.threads import ProcessLock, choice
from memory.interface.watchers import forget_cached

if TYPE_CHECKING:
    from memory._native.devices import CurrentStream
    from memory.backends.torch_cache import TorchCache

_UNNAMED = {"nvidia": "NVIDIA {} GPU", "amd": "AMD {} GPU", "intel": "Intel {} XPU"}


class Devices:
    def __init__(
        self, sim_devices: Sequence[SimDevice], more: Mapping[str, Callable[[], Backend]]
    ) -> None:
        """`more` opens the kinds that features add."""
        self._more = more
        self._lock = ProcessLock()  # so that a back end is opened once
        self._backends: dict[str, Backend] = {
            "cpu": CpuBackend(),
            "pinned": PinnedBackend(self._pinning_backend, self.started_streams),
        }
        self.current = CurrentPlace(choice, self._find_current_place)
        utils.watch(self._forget_current, "device_info")
        self.set_sim_devices(sim_devices)

    def set_sim_devices(self, sim_devices: Sequence[SimDevice]) -> None:
        self.simulated = self._backends[SimBackend.kind] = SimBackend(sim_devices)
        self._infos: dict[Place, DeviceInfo] = {}
        self._seen: tuple[object, list[Backend]] | None = None
        self._present = {CPU, PINNED, *map(Place, self._more)}
        forget_cached()

    def backend(self, kind: str) -> Backend:
        if kind not in self._backends:
            with self._lock():
                if kind not in self._backends:
                    self._backends[kind] = self._more[kind]() if kind in self._more else _open(kind)
        return self._backends[kind]

    def is_open(self, kind: str) -> bool:
        """Whether `backend` would give it without loading anything."""
        return kind in self._backends

    def get_backend(self, place: PlaceLike) -> Backend:
        return self.backend(self.resolve(place).kind)

    def accelerators(self, fresh: bool = False) -> list[Backend]:
        """The back ends that have devices, the default one first. Counting can be slow."""
        if fresh or self._seen is None or self._seen[0] != _extensions():
            found = [self.backend(kind) for kind in kinds.BUILT_IN if kind not in kinds.HOST]
            found = [backend for backend in found if backend.device_count()]
            for kind in kinds.known()[len(kinds.BUILT_IN) :]:
                try:
                    if self.backend(kind).device_count():
                        found.append(self.backend(kind))
                except Exception as error:  # one broken plug-in must not hide the others
                    if is_interrupt(error):
                        raise
                    warnings.warn(f"skipping the {kind} back end: {error}", RuntimeWarning, 2)
            if self._seen is not None and self._seen[1] != found:
                self.forget_info(PINNED)
            self._seen = (_extensions(), found)
        return self._seen[1]

    def forget_info(self, place: Place) -> None:
        self._infos.pop(place, None)
        forget_cached()

    def _pinning_backend(self) -> Backend | None:
        """A real driver if there is one, since the simulated one locks no pages."""
        able = [backend for backend in self.accelerators() if backend.can_pin]
        return min(able, key=lambda backend: not locks_pages(backend), default=None)

    def places(self) -> list[Place]:
        counts = [(each.kind, each.device_count()) for each in self.accelerators(fresh=True)]
        return [CPU, PINNED, *(Place(kind, i) for kind, count in counts for i in range(count))]

    def resolve(self, place: PlaceLike) -> Place:
        """The present device that `place` means to this thread, now."""
        resolved = Place.of(place)
        if resolved.index is None:
            resolved = Place(resolved.kind, self.backend(resolved.kind).current_device())
        if resolved not in self._present:
            backend, index = self.backend(resolved.kind), resolved.index or 0
            if index >= backend.device_count():
                present = ", ".join(map(str, self.places()))
                raise PlaceError(f"there is no {str(place)!r} here; the places are {present}")
            if backend.started(index):  # until then the visible devices can change
                self._present.add(resolved)
        return resolved

    def resolve_all(self, places: Iterable[PlaceLike]) -> list[Place]:
        if isinstance(places, str) or not isinstance(places, Iterable):
            raise InvalidTypeError(f"places must be a list of places, got {places!r}")
        return [self.resolve(place) for place in places]

    def _find_current_place(self, place: PlaceLike | int | None = None) -> Place:
        if place is not None:
            return self._named(place)
        backend = self._backends.get(choice.kind)
        # The choice may be left from an earlier init().
        if backend is None or backend is not choice.backend:
            backend = self._default_backend()
        current = self.resolve(Place(backend.kind, backend.current_device()))
        if current in self._present:  # or else reading its index could start the driver
            self.current.remember(index_reader(backend), current)
        return current

    def _forget_current(self) -> None:
        self.current.forget()

    def _default_backend(self) -> Backend:
        # Nothing can come before the simulated devices, and torch need not be loaded to see that.
        if self.simulated.device_count():
            return self.simulated
        return next(iter(self.accelerators()), self._backends["cpu"])

    def _named(self, place: PlaceLike | int) -> Place:
        """An int is an index of the current accelerator's kind."""
        if not isinstance(place, int | numbers.Integral):
            return self.resolve(place)
        current = self._find_current_place()
        kind = self._default_backend().kind if current.is_host else current.kind
        return self.resolve(Place(kind, place))

    def set_current(self, place: PlaceLike | int) -> None:
        resolved = self._named(place)
        self.backend(resolved.kind).set_device(resolved.index or 0)
        self._choose(resolved)

    def use(self, place: PlaceLike | int) -> Scope[Place]:
        def switch(undo: Undo) -> Place:
            resolved, previous = self._named(place), (choice.backend, choice.kind)
            undo.enter(self.backend(resolved.kind).use_device(resolved.index or 0))
            undo.add(choice.choose, *previous)
            self._choose(resolved)
            return resolved

        return Scope(switch)

    def _choose(self, place: Place) -> None:
        kind = kinds.processor(place.kind)
        choice.choose(self.backend(kind), kind)

    def init_devices(self, places: Iterable[PlaceLike]) -> None:
        for place in self.resolve_all(places):
            self.backend(place.kind).start(place.index or 0)

    def info(self, place: PlaceLike) -> DeviceInfo:
        place = self.resolve(place)
        if place not in self._infos:
            info = self.backend(place.kind).info(place.index or 0)
            self._infos.setdefault(place, attrs.evolve(info, name=_useful_name(info)))
        return self._infos[place]

    def current_stream(self, place: Place) -> Stream:
        return self.backend(place.kind).current_stream(place.index or 0)

    def started_streams(self) -> list[Stream]:
        """This thread's current stream on each device whose driver runs, and torch's others."""
        return [
            stream
            for backend in self.accelerators()
            for index in range(backend.device_count())
            if backend.started(index)
            for stream in (backend.current_stream(index), all_streams(backend, index, often=True))
            if stream is not None
        ]

    def stream(self, stream: StreamLike) -> Stream:
        """Our Stream for one of ours or of torch's."""
        if Stream in type(stream).__mro__:  # isinstance is slow for a protocol
            return stream  # type: ignore[return-value]
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(stream, torch.Stream | torch.cpu.Stream):
            kind = stream.device.type if isinstance(stream, torch.Stream) else "cpu"
            if kind == "cpu":
                return self.backend(kind).default_stream(0)
            if driver := self.get_backend(kind)._torch:
                return cast(Stream, driver.wrap_stream(stream))
        raise InvalidTypeError(f"expected a Stream or a torch stream, got {stream!r}")


@functools.cache
def default_devices() -> Devices:
    """The process's own, for a table that has none and for use with no table."""
    return Devices((), {})


def torch_cache(backend: Backend) -> TorchCache | None:
    """torch's caching allocator, on a device that has one."""
    return cast("TorchCache | None", backend._torch and backend._torch.cache)


def all_streams(backend: Backend, index: int, often: bool = False) -> Stream | None:
    """Stands for the streams that torch may use unseen."""
    return cast("Stream | None", backend._torch and backend._torch.all_streams(index, often))


def stream_reader(backend: Backend, index: int) -> CurrentStream | None:
    """What gives `current_stream` with no Python frame."""
    return cast("CurrentStream | None", backend._torch and backend._torch.stream_reader(index))


def index_reader(backend: Backend) -> Callable[[], int]:
    """`current_device` of a started driver, with no Python frame where that is possible."""
    if backend._torch:
        return cast(Callable[[], int], backend._torch.index_reader())
    is_overridden = type(backend).current_device is not Backend.current_device
    return backend.current_device if is_overridden else backend._index.get


def _extensions() -> object:
    return len(kinds.registered), kinds.private_use()


def _open(kind: str) -> Backend:
    if kind in kinds.registered or (kind not in kinds.BUILT_IN and kind in kinds.entry_points()):
        try:
            source = kinds.registered.get(kind) or kinds.entry_points()[kind]()
            backend = source if isinstance(source, Backend) else source()
        except Exception as error:
            if is_interrupt(error):
                raise
            raise BackendError(f"the {kind} back end failed to load: {error!r}") from error
        if not isinstance(backend, Backend) or backend.kind != kind:
            raise BackendError(f"expected a Backend of kind {kind!r}, got {backend!r}")
        return backend
    if kind in kinds.HOST:
        raise PlaceError(f"the place {kind!r} needs the table of memory.init()")
    with no_fork():
        from memory.backends.cuda_device import CudaBackend
        from memory.backends.torch_device import TorchBackend
        from memory.backends.vendors import VENDORS, private_use_vendor

    vendor = VENDORS.get(kind) or private_use_vendor(kind)
    return CudaBackend(vendor) if kind == "cuda" else TorchBackend(vendor)


def _useful_name(info: DeviceInfo) -> str:
    """Drivers give empty names, and many AMD cards share one."""
    name = info.name.strip()
    bare = re.sub(r"\(.*?\)", "", name).strip(" .").lower().split()
    if name and not (info.vendor == "amd" and bare in ([], ["amd", "radeon", "graphics"])):
        return name
    fallback = _UNNAMED.get(info.vendor, f"{info.place.kind.upper()} {{}} device")
    architecture = "" if info.architecture == info.place.kind else info.architecture
    return " ".join(fallback.format(architecture).split())
