"""Fills the table with the standard implementation."""

from __future__ import annotations

import atexit
import ctypes
import functools
import warnings
from collections.abc import Mapping
from typing import Any

from memory._errors import BackendError
from memory._native.devices import DeviceCopies
from memory._native.handles import Allocation, Copier, on_first_export, set_shim_loader
from memory._native.pool import Router
from memory.allocators.arenas import Arenas
from memory.allocators.facade import Facade
from memory.backends import pending
from memory.ext.prometheus import Collector
from memory.hooks.installation import Hooks
from memory.interface.options import Options
from memory.interface.place import CPU, SHARED, PlaceLike
from memory.interface.streams import StreamLike
from memory.interface.table import MemoryMethods, require_interpreter_lock
from memory.job.figures import job_stats
from memory.job.membership import TableJob
from memory.recording import traces
from memory.services.block_streams import Ordering
from memory.services.buffer_growth import Growth
from memory.services.contexts import Contexts
from memory.services.copying import Copies
from memory.services.counters import Counters, last_oom
from memory.services.reservation import Reservations
from memory.services.tags import Budgets, tagged
from memory.shared.sharing import SharedPlace, set_table_place


def _load_tensor_shim() -> int:
    from memory._shims import shim

    try:
        table = shim.load(shim.TENSORS).dm_tensors
    except BackendError as error:
        text = f"tensors on this library's blocks will be several times slower to make: {error}"
        warnings.warn(text, RuntimeWarning, 2)
        return 0
    table.restype = ctypes.c_void_p
    return int(table())


def _guard_compiled_aliases() -> None:
    from memory._native import compiled_aliases

    compiled_aliases.enable()


set_shim_loader(_load_tensor_shim)
on_first_export(_guard_compiled_aliases)


def _send_by_reference() -> None:
    from memory.shared import reductions

    reductions.enable()


def standard_methods(given: Mapping[str, Any], unasked: bool = False) -> MemoryMethods:
    require_interpreter_lock()  # before anything is set up
    arenas = Arenas(Options.from_environment(given))
    arenas.when_opened[SHARED] = _send_by_reference
    devices = arenas.devices
    facade, counters, ordering = Facade(arenas), Counters(arenas), Ordering(devices)
    hooks, budgets = Hooks(arenas, facade), Budgets()
    job = TableJob(lambda: counters.usage(CPU).total)
    job.apply(arenas.options, sets_limit=arenas.options.job_limit is not None)
    shared = SharedPlace(arenas, facade)
    set_table_place(shared)
    budgets.take_over_early_limits()

    def alloc(
        place: PlaceLike, nbytes: int, stream: StreamLike | None, tag: str | None
    ) -> Allocation:
        with tagged(tag):
            return facade.alloc(place, nbytes, stream)

    router = Router(facade.routes, alloc, counters.routes, counters.counter, pending.poller())
    fast_alloc, copies = router.alloc, Copies(devices, facade.alloc)

    def configure(**options: Any) -> None:
        arenas.configure(options, even_in_use=unasked)
        job.apply(arenas.options, sets_limit="job_limit" in options)
        facade.routes.clear()
        counters.routes.clear()
        # These are process-wide, and another table may have had them meanwhile.
        arenas.get(CPU).strategy.activate()
        hooks.switch()
        budgets.switch(True)
        set_table_place(shared)

    def close() -> None:
        atexit.unregister(arenas.faults)
        arenas.faults()
        hooks.uninstall()
        job.close()
        budgets.switch(False)
        set_table_place(None)
        pending.poll()
        arenas.close()

    atexit.register(arenas.faults)  # under the debug option, looking for faults prints them
    return MemoryMethods(
        allocator_facade=lambda: facade,
        alloc=fast_alloc,
        add_reclaimer=facade.reclaimers.add,
        release=facade.release,
        set_limit=arenas.set_limit,
        get_limit=arenas.get_limit,
        copy=Copier(DeviceCopies(copies, pending.poller()).route).copy,
        record_stream=ordering.record_stream,
        in_same_stream=ordering.in_same_stream,
        stat_current=router.stat_current,
        stat_peak=router.stat_peak,
        reset_peak=counters.reset_peak,
        counter=counters.counter,
        stats=counters.stats,
        measure=counters.measure,
        usage=counters.usage,
        tag=budgets.tag,
        tag_stats=counters.tag_stats,
        record=functools.partial(traces.Recording, arenas),
        snapshot=functools.partial(traces.snapshot, arenas),
        check=arenas.check,
        install=hooks.install,
        uninstall=hooks.uninstall,
        init_devices=devices.init_devices,
        device_info=devices.info,
        get_backend=devices.get_backend,
        emplace_device_contexts=Contexts(devices, facade).emplace,
        places=devices.places,
        current_place=devices.current_place,
        set_current=devices.set_current,
        use=devices.use,
        configure=configure,
        close=close,
        grow_buffer=Growth(arenas, facade, fast_alloc).grow_buffer,
        reserve_buffer=Reservations(arenas, facade, copies).reserve_buffer,
        headroom=counters.headroom,
        last_oom=last_oom,
        job_stats=job_stats,
        prometheus_collector=functools.partial(Collector, arenas, counters),
    )
