"""Reading journals, and what the report says of a job."""

import errno
import gzip
import random
import re
import struct

import journals as j
import numpy as np
import pytest
from helpers import MiB
from journals import Journal, run, user

from memory.interface import buffer
from memory.report.read import reading


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def report(capsys, path):
    def of(journal, *options, **header):
        return run(capsys, "report", journal.save(path, **header), *options)

    return of


def test_blocks_match_a_plain_model_on_every_place_of_every_process(path):
    rng, journal, expected = random.Random(0), Journal(chunk=j.PAGE), {}
    processes, live, counts = [journal.process(), journal.process()], {}, {}
    for size in range(1, 3000):
        key = number, place = rng.randrange(2), rng.choice(["cpu", "cuda:0"])
        address, action = 64 * rng.randrange(20), rng.choice([1, 1, 2, 3, 4])
        processes[number].event(action, address, size, place=place)
        event = counts[key] = counts.get(key, -1) + 1
        if action != j.FREE_REQUESTED and (key, address) in live:
            live.pop((key, address))[2] = event
        if action == j.ALLOC:
            live[key, address] = [size, event, None]
            expected.setdefault(key, []).append(live[key, address])
    for (key, _), block in live.items():
        block[2] = counts[key] + 1
    histories = reading.read(journal.save(path)).histories
    assert [(each.process, each.place) for each in histories] == sorted(expected)
    for each in histories:
        found = list(map(list, zip(each.sizes, each.born, each.died, strict=True)))
        assert found == expected[each.process, each.place]


def test_a_childs_inherited_blocks_and_segments_count_for_its_parent_alone(report):
    journal = Journal()
    parent, child = journal.process(), journal.process("worker")
    parent.event(j.SEGMENT_ALLOC, parent.top, MiB)
    child.free(block := parent.alloc(1000))
    child.event(j.SEGMENT_FREE, block[0], MiB)
    child.event(j.SEGMENT_UNMAP, 0, MiB)
    child.event(j.SEGMENT_ALLOC, child.top, 4096)
    child.alloc(10)
    figures = [
        (each["pid"], each["process"], each["peak"]["bytes"], each["fragmentation"]["reserved"])
        for each in report(journal, "--json")
    ]
    assert figures == [(100, "main", 1000, MiB), (101, "worker", 10, 4096)]


@pytest.mark.parametrize("by_the_page", [False, True])
def test_fragmentation_comes_from_the_segment_events(report, by_the_page):
    process = (journal := Journal()).process()
    process.event(j.SEGMENT_FREE, 1 << 30, MiB)
    process.event(j.SEGMENT_ALLOC, 0, 4096 if by_the_page else 8192)
    process.event(j.SEGMENT_ALLOC, MiB, 12288 if by_the_page else 8192)
    if by_the_page:
        process.event(j.SEGMENT_MAP, 4096, 4096)
        process.event(j.SEGMENT_UNMAP, MiB + 4096, 4096)
    process.alloc(100, address=256), process.alloc(64, address=384), process.alloc(1, address=1024)
    (cpu,) = report(journal, "--json")
    assert cpu["peak_reserved"] == (20480 if by_the_page else 16384)
    assert cpu["fragmentation"] == {
        "allocated": 165,
        "reserved": 16384,
        "idle": 8192,
        "stranded": 8192 - 256,
        "gaps": 3,
        "largest_gap": 8192 - 1088,
    }


def test_a_kill_may_leave_zeros_half_a_note_and_a_short_chunk(capsys, path):
    process = (journal := Journal()).process()
    process.alloc(100, user(1)), process.alloc(20, user(2)), process.alloc(3, user(3))
    process.lines.append(b'{"note": "process", "pid": 5, "name": "cut off"}')
    data = journal.save(path, ended=False).read_bytes()
    header = data[:32] + struct.pack("<Q", 1 << 40) + data[40 : j.PAGE]
    path.write_bytes(header + bytes(j.PAGE) + data[j.PAGE : 2 * j.PAGE + 40 + 2 * 40 + 30])
    (cpu,) = run(capsys, "report", path, "--json")
    assert (cpu["peak"]["bytes"], cpu["pid"], cpu["cut_short"]) == (120, 100, True)
    assert cpu["warnings"] == []
    assert re.match(
        r"The run was cut short.*last event was 0\.00 s in, at 2023-11-1",
        run(capsys, "report", path),
    )
    assert "cut short" in run(capsys, "replay", path)


def test_unknown_ids_notes_and_actions_and_a_clock_that_steps_back_are_tolerated(path):
    process = (journal := Journal()).process()
    process.note("of a later release")
    process.event(j.ALLOC, 0, 10, stack=77, place=88)
    journal.time -= journal.tick + 5
    process.event(99)
    process.event(j.ALLOC, 64, 10, place=88)
    journal.time -= 2 * journal.tick
    process.event(j.FREE, 64, 10, place=88)
    trace = reading.read(journal.save(path))
    (history,) = trace.histories
    assert (history.place, trace.warnings) == ("(unknown place)", [])
    assert history.times.tolist() == [1_000_000, 1_999_995, 1_999_995]


def test_damaged_notes_and_chunks_give_a_warning(capsys, path):
    process = (journal := Journal()).process()
    process.alloc(1)
    process.lines.append(b"{not json\n")
    journal.process().alloc(1)
    path.write_bytes(b"dmchonk".join(journal.save(path).read_bytes().rsplit(b"dmchunk", 1)))
    (cpu,) = run(capsys, "report", path, "--json")
    assert cpu["warnings"] == [
        f"Skipped 1 damaged {what} of the journal." for what in ("part", "note")
    ]


def test_two_ids_with_one_name_are_one_place_and_our_frames_are_dropped(report):
    process = (journal := Journal()).process()
    process.note("place", id=50, name="cpu")
    ours = (buffer.__file__, 5, "grow")
    block = process.alloc(10, ours, user(7))
    process.alloc(5, ("<frozen runpy>", 88, "_run_code"), place=50)
    process.event(j.FREE, block[0], 10, place=50)
    (cpu,) = report(journal, "--json")
    assert [row["name"] for row in cpu["peak"]["by_line"]] == [
        "/app/train.py:7 in main",
        "(no stack)",
    ]
    assert cpu["never_freed"]["bytes"] == 5


def test_workers_may_give_one_stack_different_ids(report):
    journal = Journal()
    first, second = journal.process(), journal.process()
    first.alloc(1, user(1)), first.alloc(2, user(2))
    second.alloc(2, user(2)), second.alloc(1, user(1))
    one, other = report(journal, "--json")
    assert one["peak"]["by_line"] == other["peak"]["by_line"]


def test_a_newer_journal_is_refused_with_both_numbers(capsys, path):
    data = Journal().save(path).read_bytes()
    path.write_bytes(data[:16] + b"\3" + data[17:])
    assert re.search("format 3.*format 2", run(capsys, "report", path, status=2))


def test_a_recording_that_stopped_says_why(report):
    text = report(j.every_kind(), error=errno.ENOSPC)
    assert "\nThe recording stopped early: No space left on device." in text


def test_a_finished_file_is_read_from_its_journal(capsys, path, report):
    expected = report(j.every_kind(), "--json")
    finished = b"no pickle" + path.read_bytes() + struct.pack("<Q", 9) + j.MAGIC
    for data in (finished, gzip.compress(finished), gzip.compress(path.read_bytes())):
        path.write_bytes(data)
        assert run(capsys, "report", path, "--json") == expected


def test_the_job_is_shown_at_its_peak_before_the_places(report):
    journal = Journal()
    main, worker = journal.process(), journal.process("worker")
    main.alloc(1)
    for used in (5, 9, 7):
        parts = {"resident": used * MiB, "mapped_files": 2 * MiB}
        main.job(used * MiB, 10 * MiB, (main, {"resident": 1}), (worker, parts))
        journal.time += 10**9
    job = report(journal, "--json")[0]["job"]
    assert (job["peak"]["resident"], job["last"]["used"]) == (9 * MiB + 1, 7 * MiB)
    order = (
        r"The job at its peak, 1\.00 s in: 9\.00 MiB used of a limit of 10\.00 MiB \(90%\).*"
        r"9\.00 MiB +0 B +0 B +2\.00 MiB +0 B +0 B +worker \(pid 101\).*main \(pid 100\).*"
        r"When last seen, 2\.00 s in: 7\.00 MiB.*cpu in main \(pid 100\)"
    )
    assert re.match(order, report(journal), re.DOTALL)


def test_only_the_largest_workers_are_shown_in_full(report):
    journal = Journal()
    journal.process().alloc(1)
    for size in (30, 70, 10, 90, 80, 20):
        journal.process(f"worker {size}").alloc(size, place="shared")
    text = report(journal)
    assert re.findall(r"(?m)^\w+ in (.*) \(", text) == [
        "worker 90",
        "worker 80",
        "worker 70",
        "worker 30",
    ]
    assert "3 more places in 3 processes, with peaks of up to 20 B." in text
    assert len(report(journal, "--json", "--place", "shared")) == 6


@pytest.mark.parametrize(
    ("options", "titles"),
    [
        ([], ["Role", "Module", "Tag", "Source line"]),
        (["--by", "module"], ["Module"]),
        (["--by", "line"], ["Source line"]),
    ],
)
def test_by_chooses_the_table(report, options, titles):
    process = (journal := Journal()).process()
    process.free(process.alloc(10, j.CALL, user(1), module="fc", tags=("a",)))
    assert re.findall(r"Blocks +(\w.*\w)", report(journal, *options)) == titles


def test_a_journal_is_replayed_process_by_process(capsys, path):
    j.every_kind().save(path)
    cpu, _, shared = run(capsys, "replay", path, "--json", "--capacity", "1GiB", status=1)
    assert (cpu["failure"]["line"], cpu["peak_allocated"]) == (
        "/app/train.py:5 in main",
        1800 + 2**35,
    )
    assert (shared["process"], shared["fits"], shared["peak_allocated"]) == ("worker", True, 300)


def test_both_versions_tell_the_same_and_a_damaged_chunk_costs_only_itself(report, capsys, path):
    old, new = (report(j.every_kind(version), "--json") for version in (1, 2))
    assert old == new
    data = j.every_kind(2).save(path).read_bytes()
    path.write_bytes(data[:-3])  # as by a kill
    assert run(capsys, "report", path, "--json") == new[:2]
    last = data.rindex(b"dmc2", 0, data.rindex(b"dmc2"))
    for at in (last, last + 30):  # the header of the worker's notes, and their text
        path.write_bytes(data[:at] + b"?" + data[at + 1 :])
        first, _, worker = run(capsys, "report", path, "--json")
        assert (first["peak"], worker["peak"]["bytes"]) == (new[0]["peak"], 300)
        assert first["warnings"] == ["Skipped 1 damaged part of the journal."]


def test_a_journal_that_unpacks_past_the_limit_is_refused(capsys, path):
    process = (journal := Journal(version=2)).process()
    process.events(np.full(10_000, j.STEP), 0, 0)
    text = run(capsys, "report", journal.save(path), "--max-size", "100KiB", status=2)
    assert path.stat().st_size < 2000 and "raise --max-size" in text
