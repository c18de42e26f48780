"""The host places: cpu and pinned."""

from __future__ import annotations

import mmap
import os
import platform
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from memory._forks import no_fork
from memory._native.operands import move_bytes
from memory._native.signals import Ignoring
from memory._native.system import HostRange, container_limits, trim_malloc
from memory.interface.backend import AddressRange, Backend, Span
from memory.interface.options import Settings
from memory.interface.place import Place
from memory.interface.records import DeviceInfo, Usage
from memory.interface.streams import Stream

if TYPE_CHECKING:
    from memory._native.pages import HostReservation, Pages


def reserve_host_range(nbytes: int, huge_pages: str, readable_holes: bool) -> HostReservation:
    with no_fork():
        from memory._native.pages import HostReservation  # which another allocator's table spares

    return HostReservation(huge_pages, nbytes, readable_holes)


class HostBackend(Backend):
    """The host places are all the library's own, so the allocators may ask them more."""

    addressable = host_visible = True
    alignment = 64
    options: tuple[str, ...] = ()  # those of `init` that apply beyond strategy, limit and debug
    own_strategy: Any = None  # a class that serves in place of the one that was asked for
    is_shared = False  # other processes can map its blocks
    is_on_disk = False  # so it takes no RAM that the kernel cannot reclaim
    shares_pages_with_children = False  # so a forked child must not reuse them
    # If torch queues work on exported blocks without telling us: the streams that it may be on.
    export_streams: Callable[[], Iterable[Stream]] | None = None
    _huge_pages = "auto"

    def apply_settings(self, settings: Settings) -> None:
        self._huge_pages = settings.huge_pages

    def free_waits_for_devices(self, handle: Any) -> bool:
        """If so, `free` is put off to a call that may block."""
        return False

    def resident_bytes(self) -> int | None:
        """The real size of the process, where this place is what that is made of."""
        return None

    def trim(self) -> None:
        """After the pool has given its cache back."""

    def explain_shortage(self) -> str:
        """What to add to a refusal that no limit has caused."""
        return ""

    def _new_range(self, nbytes: int, alignment: int, locked: bool = False) -> HostRange:
        wanted = {"always": True, "never": False, "auto": locked or None}[self._huge_pages]
        # After a fork, a write would move a private page, and the device would keep the old one.
        return HostRange(nbytes, alignment, huge_pages=wanted, shared=locked)

    def device_count(self) -> int:
        return 1

    def info(self, index: int) -> DeviceInfo:
        fields = _processor_fields()
        features = {*fields.get("flags", "").split(), *fields.get("Features", "").split()}
        return DeviceInfo(
            place=Place(self.kind),
            vendor="cpu",
            name=fields.get("model name") or platform.processor(),
            architecture=platform.machine(),
            compute_units=len(os.sched_getaffinity(0)),
            total_memory=self.usage(0).total,
            supports_bf16=bool(features & {"avx512_bf16", "amx_bf16", "bf16"}) if fields else None,
        )

    def can_copy(self, dst: Place, src: Place) -> bool:
        return dst.is_host and src.is_host

    def copy(self, dst: Span, src: Span, stream: Stream) -> None:
        move_bytes(dst.address, src.address, src.nbytes)

    def usage(self, index: int) -> Usage:
        with no_fork():
            import psutil

        host = psutil.virtual_memory()
        return within_container(Usage(host.available, host.total))


class CpuBackend(HostBackend):
    """Ordinary host memory. Its pool commits pages natively, and does not call `allocate`."""

    kind = "cpu"
    strategies = ("pool", "direct", "torch")
    options = ("idle_seconds", "huge_pages")

    def allocate(self, index: int, nbytes: int) -> HostRange:
        return self._new_range(nbytes, self.alignment)

    def free(self, index: int, handle: HostRange, nbytes: int) -> None:
        """The range is freed with its handle."""

    def address(self, handle: HostRange) -> int:
        return handle.address

    def _page_source(self, cached: bool) -> Pages | None:
        with no_fork():
            from memory._native.pages import HostPages

        return HostPages(self._huge_pages) if cached else None

    def reserve_range(self, index: int, nbytes: int) -> AddressRange:
        return reserve_host_range(nbytes, self._huge_pages, readable_holes=True)

    def resident_bytes(self) -> int:
        with no_fork():
            import psutil

        return int(psutil.Process().memory_info().rss)

    def trim(self) -> None:
        trim_malloc()  # the objects of freed tensors and arrays were its


def as_host(backend: Backend) -> HostBackend | None:
    return backend if isinstance(backend, HostBackend) else None


def locks_pages(driver: Backend | None) -> bool:
    """The simulated driver only pretends to."""
    return driver is not None and driver.kind != "sim"


@attrs.define(eq=False)
class _Pinned:
    range: HostRange
    driver: Backend | None
    pid: int = attrs.Factory(os.getpid)


class PinnedBackend(HostBackend):
    """Host memory that is registered with an accelerator's driver, a segment at a time."""

    kind = "pinned"
    options = ("huge_pages",)

    def __init__(
        self,
        find_driver: Callable[[], Backend | None],
        started_streams: Callable[[], Iterable[Stream]],
    ) -> None:
        self._find_driver = find_driver
        self.export_streams = started_streams  # torch does not track our pinned blocks

    def info(self, index: int) -> DeviceInfo:
        driver = self._find_driver()
        name = "Ordinary host memory (no accelerator here can pin it)"
        if driver is not None:
            name = f"Host memory pinned for {driver.kind}"
        return attrs.evolve(super().info(index), name=name, page_locked=driver is not None)

    def allocate(self, index: int, nbytes: int) -> _Pinned:
        driver = self._find_driver()
        # Whole pages: a driver refuses a range that shares one with another.
        locked = locks_pages(driver)
        memory = self._new_range(nbytes, mmap.PAGESIZE, locked)
        if driver is not None:
            driver.pin(memory.address, memory.nbytes)
        self.shares_pages_with_children |= locked
        return _Pinned(memory, driver)

    def free(self, index: int, handle: _Pinned, nbytes: int) -> None:
        if handle.driver is None or (locks_pages(handle.driver) and handle.pid != os.getpid()):
            return
        handle.driver.unpin(handle.range.address, handle.range.nbytes)

    def free_waits_for_devices(self, handle: _Pinned) -> bool:
        return locks_pages(handle.driver)

    def address(self, handle: _Pinned) -> int:
        return handle.range.address

    def capturing(self) -> bool:
        driver = self._find_driver()
        return driver is not None and driver.capturing()


def within_container(host: Usage, root: str = "") -> Usage:
    """The host's figures, cut down to the tightest cgroup limit on this process."""
    free, total = host
    for limit, used in container_limits(root):
        if limit < host.total:
            total = min(total, limit)
            free = min(free, max(limit - used, 0))
    return Usage(free, total)


def _processor_fields() -> dict[str, str]:
    first = ""
    with Ignoring(OSError):
        first = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    rows = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in rows}
