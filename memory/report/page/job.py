"""The page's chart of the whole job: resident memory, process by process."""

from __future__ import annotations

from collections import Counter

import numpy as np

from memory.report.page.moments import NS_PER_US, thinned
from memory.report.page.packing import Data, pack_within
from memory.report.read.history import JobSample, plausible

_MOST_BANDS, _MOST_SAMPLES, _LEAST_SAMPLES = 6, 20_000, 50
# A process has its own band with this share of the job's highest sample, or of all its samples.
_SHARE_OF_PEAK, _SHARE_OF_RUN = 0.2, 0.02


def packed_job(samples: list[JobSample], end: int, nbytes: int) -> str:
    """`end` is in nanoseconds."""
    times = plausible([sample.time for sample in samples])
    resident = plausible([_sum(sample, "resident") for sample in samples])
    lines = {
        "used": plausible([sample.used for sample in samples]),
        "allocated": plausible(list(map(_allocated, samples))),
    }
    if any(sample.limit for sample in samples):
        lines["limit"] = plausible([sample.limit or 0 for sample in samples])
    names, folded = _named_processes(samples, int(resident.max()))

    def build(most: int) -> Data:
        series = resident, *lines.values()
        kept = np.unique(np.concatenate([thinned(each, times, most) for each in series]))
        positions = times[kept] // NS_PER_US
        sizes = {pid: [0] * len(kept) for pid in names}
        for column, index in enumerate(kept.tolist()):
            for process in samples[index].processes:
                if process["pid"] in sizes:
                    sizes[process["pid"]][column] += process["resident"]
        bands: list[Data] = [{"name": names[pid], "sizes": plausible(sizes[pid])} for pid in names]
        if folded:
            rest = (resident[kept] - sum(band["sizes"] for band in bands)).clip(0)
            name = f"{folded:,} {'other ' * bool(names)}process{'es' * (folded > 1)}"
            bands.append({"name": name, "sizes": rest, "kind": "rest"})
        return {
            "positions": positions,
            "end": end // NS_PER_US,
            "bands": bands,
            **{name: {"positions": positions, "sizes": line[kept]} for name, line in lines.items()},
        }

    return pack_within(nbytes, build, min(len(samples), _MOST_SAMPLES), _LEAST_SAMPLES)


def _named_processes(samples: list[JobSample], peak: int) -> tuple[dict[int, str], int]:
    """The processes that have a band of their own, by pid, and the count of the others."""
    names: dict[int, str] = {}
    peaks: Counter[int] = Counter()
    sums: Counter[int] = Counter()
    for sample in samples:
        for process in sample.processes:
            pid, resident = process["pid"], process["resident"]
            names[pid] = process["name"]
            peaks[pid] = max(peaks[pid], resident)
            sums[pid] += resident
    own = set(names)
    if len(names) > _MOST_BANDS:
        total, peak = max(sums.total(), 1), max(peak, 1)
        scores = Counter(
            {
                pid: max(peaks[pid] / peak / _SHARE_OF_PEAK, sums[pid] / total / _SHARE_OF_RUN)
                for pid in names
            }
        )
        own = {pid for pid, score in scores.most_common(_MOST_BANDS) if score >= 1}
    labels = {pid: f"{name} (pid {pid})" for pid, name in names.items() if pid in own}
    return labels, len(names) - len(own)


def _allocated(sample: JobSample) -> int:
    """What a fork has inherited counts for its parent alone."""
    return _sum(sample, "allocated") - sum(each.inherited for each in sample.details.values())


def _sum(sample: JobSample, part: str) -> int:
    return sum(process[part] for process in sample.processes)
