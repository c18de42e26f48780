"""The screen of `top`."""

from __future__ import annotations

from collections.abc import Iterable

from memory.interface.sizes import format_size
from memory.recording.owners import counted
from memory.report import holders, words
from memory.report.read.history import JobSample
from memory.report.table import Table

_PARTS = {"pool": "Pool", "shared": "Shared", "mapped_files": "Mapped files", "other": "Other"}
_GROWING = {"pool": "tensors and arrays", "shared": "shared memory", "other": "other memory"}
_SHORTEST_WINDOW, _LONGEST_WINDOW = 3e9, 1800e9
_LEAST_GAIN = 1 << 20  # in each third of the window
_MOST_GROWING = 4


def screen(
    samples: list[JobSample], container: int | None, rows: int, is_wide: bool
) -> Iterable[str | Table]:
    """`container` is its size, for a job with no limit. At most `rows` processes are listed."""
    now = samples[-1]
    span = min(max((now.time - samples[0].time) / 2, _SHORTEST_WINDOW), _LONGEST_WINDOW)
    recent = [sample for sample in samples if sample.time >= now.time - span]
    limit, what = (
        (now.limit, "its limit") if now.limit else (container, "this machine or container")
    )
    count = counted(len(now.processes), "process")
    yield f"{words.duration(now.time)} in: {format_size(now.used)} used by {count}."
    rate = _rate([(sample.used, sample.time) for sample in recent])
    if limit:
        room = max(limit - now.used, 0)
        yield f"Room: {format_size(room)} of the {format_size(limit)} of {what}."
    if rate:
        text = f"It grows by {format_size(round(rate))} a second"
        if limit:  # its peaks get there first
            room = max(limit - max(sample.used for sample in recent), 0)
            text += f", and at this rate has no room in {words.duration(room / rate * 1e9)}"
        yield f"{text}."
    elif len(recent) >= 3:
        yield "It is not growing steadily."
    yield from words.container(now.container)
    if now.spill and now.spill["current"]:
        yield f"Spilled to files: {format_size(now.spill['current'])}."
    growing = sorted(_growing(recent), reverse=True)[:_MOST_GROWING]
    if growing:
        yield Table(("Per second", "What grows"), [(format_size(round(r)), w) for r, w in growing])
    columns = {"resident": "Resident"} | (_PARTS if is_wide else {})
    largest = sorted(now.processes, key=lambda each: -each["resident"])
    named = [each | {"name": _label(each)} for each in largest]
    shown = holders.shortened(named, columns, max(rows - (len(growing) + 4) * bool(growing), 1))
    yield Table(
        (*columns.values(), "Process"),
        [(*(format_size(each[key]) for key in columns), each["name"]) for each in shown],
    )


def _label(process: dict[str, object]) -> str:
    return f"{process['name']} (pid {process['pid']})"


def _rate(known: list[tuple[int, int]]) -> float:
    """Bytes a second, if the lowest of these levels, with their times, has risen in each third."""
    if (third := len(known) // 3) == 0:
        return 0
    lows = [min(part) for part in (known[:third], known[third:-third], known[-third:])]
    (first, start), (middle, _), (last, end) = lows
    is_steady = min(middle - first, last - middle) >= max(_LEAST_GAIN, (last - first) / 5)
    return (last - first) / (end - start) * 1e9 if is_steady and end > start else 0


def _growing(samples: list[JobSample]) -> Iterable[tuple[float, str]]:
    rows = [({row["pid"]: row for row in each.processes}, each.time) for each in samples]
    for process in samples[-1].processes:
        pid, label = process["pid"], _label(process)
        explained = dict.fromkeys(_GROWING, 0.0)
        details = [(each.details[pid], each.time) for each in samples if pid in each.details]
        for site in details[-1][0].sites if details else ():
            rate = _rate([(detail.sites.get(site, 0), time) for detail, time in details])
            if rate and site.kind in words.KINDS and site.origin.frames:
                for part in ("pool", "shared") if site.kind == "blocks" else ("other",):
                    explained[part] += rate
                yield rate, f"{words.KINDS[site.kind]} from {site.origin.line}, in {label}"
        for part, name in _GROWING.items():
            rate = _rate([(each[pid][part], time) for each, time in rows if pid in each])
            if rate > 2 * explained[part]:
                yield rate, f"{name} in {label}"
