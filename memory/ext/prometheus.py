"""A collector for prometheus_client. It reads the figures when it is scraped."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from memory._errors import StateError, UnsupportedError
from memory._forks import no_fork
from memory._native.signals import Ignoring
from memory.allocators.facade import standard_facade
from memory.interface.functions import job_stats, stats, tag_stats
from memory.interface.records import JobStats, SpillStats

if TYPE_CHECKING:
    from prometheus_client import Metric

# A metric's name, between "device_memory_" and its unit, and its help, by the record's field.
_PLACE_GAUGES = {
    "allocated": "In live blocks",
    "allocated_peak": "The most that was in live blocks",
    "reserved": "Taken from the device, cache included",
    "reserved_peak": "The most that was taken from the device",
    "cached": "Reserved, and not in use",
    "limit": "The cap on allocated bytes",
    "torch_allocated": "In live tensors, by torch's count",
    "torch_reserved": "Taken from the device, by torch's count",
}
_PLACE_COUNTERS = {"allocations": "Blocks made", "frees": "Blocks freed", "failures": "Refusals"}
_TAG_GAUGES = {"current": "In a tag's blocks", "peak": "A tag's peak", "limit": "A tag's budget"}
_JOB_GAUGES = {
    "resident": "The summed PSS of the job's processes",
    "used": "The job's memory that the kernel cannot reclaim",
    "peak": "The most that the job has used",
    "limit": "The cap on what the job uses",
}
_SPILL_TRAFFIC = {
    "read": "Read from disks since the job first spilled",
    "written": "Written to disks since the job first spilled",
}
_PARTS = ("pool", "shared", "mapped_files", "other")

_Rows = list[tuple[list[str], int | None]]


class Collector:
    def __init__(self) -> None:
        try:
            with no_fork():
                from prometheus_client import core
        except ImportError:
            raise UnsupportedError(
                "prometheus_collector() needs prometheus-client; install it, or this project's "
                "extra 'prometheus'"
            ) from None
        self._core = core

    def __repr__(self) -> str:
        return "<Collector of the device_memory_* metrics>"

    def collect(self) -> Iterator[Metric]:
        """Only places in use are read, so a scrape starts no driver."""
        facade = standard_facade()
        places = [arena.place for arena in facade.arenas.opened()] if facade else []
        figures = [stats(place) for place in places]
        for field, text in _PLACE_GAUGES.items():
            rows: _Rows = [([str(each.place)], getattr(each, field)) for each in figures]
            yield self._gauge(field, text, ["place"], rows)
        for field, text in _PLACE_COUNTERS.items():
            name = f"device_memory_{field}"
            counter = self._core.CounterMetricFamily(name, text, labels=["place"])
            for each in figures:
                counter.add_metric([str(each.place)], getattr(each, field))
            yield counter
        tags = [
            ([str(place), name], tag) for place in places for name, tag in tag_stats(place).items()
        ]
        for field, text in _TAG_GAUGES.items():
            rows = [(labels, getattr(tag, field)) for labels, tag in tags]
            yield self._gauge(f"tag_{field}", text, ["place", "tag"], rows)
        with Ignoring(StateError):  # it is in none
            yield from self._job_metrics(job_stats())

    def _job_metrics(self, job: JobStats) -> Iterator[Metric]:
        """Parts are summed, since a series for each short-lived worker would pile up."""
        for field, text in _JOB_GAUGES.items():
            yield self._gauge(f"job_{field}", text, [], [([], getattr(job, field))])
        rows: _Rows = [([part], sum(getattr(p, part) for p in job.processes)) for part in _PARTS]
        yield self._gauge("job_part", "The job's PSS, by kind of memory", ["part"], rows)
        if job.spill is not None:
            yield from self._spill_metrics(job.spill)

    def _spill_metrics(self, spill: SpillStats) -> Iterator[Metric]:
        """`written` falls when pages are dropped before they were due, so it is no counter."""
        yield self._gauge("job_spilled", "On files now", [], [([], spill.current)])
        yield self._gauge("job_spilled_peak", "The most that was on files", [], [([], spill.peak)])
        rows: _Rows = [([line], nbytes) for line, nbytes in spill.lines.items()]
        yield self._gauge("job_spilled_by_line", "Ever put on files", ["line"], rows)
        for field, text in _SPILL_TRAFFIC.items():
            yield self._gauge(f"job_spill_{field}", text, [], [([], getattr(spill, field))])

    def _gauge(self, name: str, text: str, labels: list[str], rows: _Rows) -> Metric:
        gauge = self._core.GaugeMetricFamily(f"device_memory_{name}_bytes", text, labels=labels)
        for values, nbytes in rows:
            if nbytes is not None:
                gauge.add_metric(values, nbytes)
        return gauge
