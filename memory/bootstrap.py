"""Fills the table with the standard implementation. A feature is imported at its first use."""

from __future__ import annotations

import atexit
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from memory._forks import no_fork
from memory._native.handles import Allocation
from memory._native.ledger import past_soft_limit
from memory._native.pool import note_notebook
from memory._native.router import Router
from memory.allocators.arenas import Arenas
from memory.allocators.facade import Facade
from memory.backends import pending
from memory.backends.devices import Devices
from memory.interface.backend import Backend
from memory.interface.options import JOB_LEVELS, Options
from memory.interface.place import CPU, DISK, PlaceLike
from memory.interface.protocols import Trace, WithBlock
from memory.interface.records import JobStats
from memory.interface.slots import MemoryMethods
from memory.interface.streams import StreamLike
from memory.interface.table import require_interpreter_lock, table_lock
from memory.interface.threads import reclaiming
from memory.services.buffer_growth import Growth
from memory.services.copying import Copies
from memory.services.counters import Counters, last_oom
from memory.services.defaults import device_slots
from memory.services.reservation import Reservations
from memory.services.tags import Budgets, tagged

if TYPE_CHECKING:
    from memory.hooks.installation import Hooks
    from memory.job.membership import TableJob


def standard_methods(given: Mapping[str, Any], unasked: bool = False) -> MemoryMethods:
    require_interpreter_lock()  # before anything is set up
    options = Options.from_environment(given)
    if "IPython" in sys.modules and hasattr(sys, "ps1"):
        note_notebook()
    _check_folders(options, ("disk_dir", "spill"))

    def disk_dir() -> str | None:
        found = own_arenas()
        return (options if found is None else found.options).disk_dir

    opened_late = {"shared": _open_shared, "disk": lambda: _open_disk(disk_dir)}
    devices = Devices(options.sim_devices, opened_late)
    arenas = Arenas(options, devices)
    own_arenas = weakref.ref(arenas)  # a cycle through a pool would be hidden from the collector
    facade, counters, budgets = Facade(arenas), Counters(arenas), Budgets(arenas)
    features = _Features(facade)
    features.apply_job_options([name for name in JOB_LEVELS if getattr(options, name) is not None])
    budgets.take_over_early_limits()

    def alloc(
        place: PlaceLike, nbytes: int, stream: StreamLike | None, tag: str | None, reclaim: bool
    ) -> Allocation:
        with tagged(tag):
            return reclaiming(reclaim, facade.alloc, place, nbytes, stream)

    router = Router(facade.routes, alloc, counters.routes, counters.counter, pending.poller())
    fast_alloc, copies = router.alloc, Copies(devices, facade.alloc)
    reservations = Reservations(facade, copies)

    def configure(**options: Any) -> None:
        _check_folders(arenas.options.updated(options), options)
        arenas.configure(options, even_in_use=unasked)
        features.apply_job_options([name for name in JOB_LEVELS if name in options])
        if "disk_dir" in options:
            devices.forget_info(DISK)
        facade.routes.clear()
        counters.routes.clear()
        # These are process-wide, and another table may have had them meanwhile.
        arenas.get(CPU).strategy.activate()
        if features.hooks is not None:
            features.hooks.switch()
        budgets.switch(True)

    def close() -> None:
        atexit.unregister(arenas.faults)
        arenas.faults()
        features.uninstall()
        if features.job is not None:
            features.job.close()
        budgets.switch(False)
        pending.poll()
        arenas.close()

    atexit.register(arenas.faults)  # under the debug option, looking for faults prints them
    return MemoryMethods(
        **device_slots(devices, copies, facade.get_following),
        alloc=fast_alloc,
        allocator_facade=lambda: facade,
        release=facade.release,
        stat_current=router.stat_current,
        stat_peak=router.stat_peak,
        reset_peak=counters.reset_peak,
        counter=counters.counter,
        stats=counters.stats,
        measure=counters.measure,
        headroom=counters.headroom,
        set_limit=arenas.set_limit,
        get_limit=arenas.get_limit,
        add_reclaimer=facade.reclaimers.add,
        last_oom=last_oom,
        tag=budgets.tag,
        tag_stats=counters.tag_stats,
        grow_buffer=Growth(arenas, facade, fast_alloc).grow_buffer,
        reserve_buffer=reservations.reserve_buffer,
        sleep=reservations.sleep,
        wake=reservations.wake,
        install=features.install,
        uninstall=features.uninstall,
        record=features.record,
        snapshot=features.snapshot,
        check=arenas.check,
        job_stats=_job_stats,
        past_soft_limit=past_soft_limit,
        prometheus_collector=_prometheus_collector,
        configure=configure,
        close=close,
    )


def _report(snapshot: dict[str, Any], by: str | None, depth: int | None, top: int) -> str:
    with no_fork():
        from memory.report.inline import report

    return report(snapshot, by, depth, top)


class _Features:
    def __init__(self, facade: Facade) -> None:
        self._facade, self._arenas = facade, facade.arenas
        self.hooks: Hooks | None = None
        self.job: TableJob | None = None

    def install(
        self,
        *,
        torch: bool = True,
        numpy: bool = True,
        devices: bool = False,
        loaders: bool = False,
    ) -> WithBlock:
        with no_fork():
            from memory.hooks.installation import Hooks

        with table_lock():
            hooks = self.hooks = self.hooks or Hooks(self._facade, _loader_switch)
        return hooks.install(torch, numpy, devices, loaders)

    def uninstall(self) -> None:
        if self.hooks is not None:
            self.hooks.uninstall()

    def record(self, *, stacks: bool = False, max_events: int = 1_000_000) -> Trace:
        with no_fork():
            from memory.recording.traces import Recording

        return Recording(self._arenas, _report, stacks=stacks, max_events=max_events)

    def snapshot(self) -> dict[str, Any]:
        with no_fork():
            from memory.recording.traces import snapshot

        return snapshot(self._arenas.opened())

    def apply_job_options(self, levels: list[str]) -> None:
        options = self._arenas.options
        if self.job is None and (options.job or options.spill or levels):
            with no_fork():
                from memory.job.membership import TableJob

            self.job = TableJob(lambda: self._arenas.get(CPU).backend.usage(0).total)
        if self.job is not None:
            self.job.apply(options, levels)


def _prometheus_collector() -> Any:
    with no_fork():
        from memory.ext.prometheus import Collector

    return Collector()


def _open_shared() -> Backend:
    with no_fork():
        from memory.shared import reductions
        from memory.shared.place import SharedBackend

    reductions.enable()
    return SharedBackend()


def _open_disk(folder: Callable[[], str | None]) -> Backend:
    with no_fork():
        from memory.shared import reductions
        from memory.shared.disk import DiskBackend

    reductions.enable()
    return DiskBackend(folder)


def _check_folders(options: Options, given: Collection[str]) -> None:
    for name in ("disk_dir", "spill"):
        if name in given and (folder := getattr(options, name)) is not None:
            with no_fork():
                from memory.shared.folders import check_folder

            check_folder(folder, name)


def _loader_switch() -> Callable[[bool], None]:
    with no_fork():
        from memory.loader.workers import switch

    return switch


def _job_stats() -> JobStats:
    with no_fork():
        from memory.job.figures import job_stats

    return job_stats()
