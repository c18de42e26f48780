"""A journal that has been folded tells the same peak, the same end and the same growth."""

import random

import journals as j
import numpy as np
import pytest
from journals import Journal, run, user

from memory.recording import journal_file
from memory.recording.folding import Rewrite


def folded(path, weight, now, ended=()):
    target = path.with_name(path.name + ".folded")
    with path.open("rb") as source, target.open("wb") as file:
        file.write(journal_file.header(j.START, ended=True))
        reader = journal_file.JournalFile(source.fileno(), 0, path.stat().st_size)
        Rewrite(reader, file, weight, 1 << 40, lambda: False).run(ended, now)
    return target


def random_job(seed):
    """Blocks with lives of all lengths on two places, labels, late frees and changing pages."""
    choose, journal = random.Random(seed), Journal(chunk=j.PAGE, version=2)
    process, live, requested = journal.process(), [], []
    for _ in range(6000):
        place, kind = choose.choice(["cpu", "cuda:0"]), choose.random()
        if kind < 0.38 or not live:
            taken = {block[0] for block in live + requested}
            address = min({(1 << 40) + (n << 20) for n in range(len(taken) + 1)} - taken)
            size = int(choose.paretovariate(1.2) * 100) % (1 << 20) + 1
            line = user(choose.randrange(5))
            live.append(process.alloc(size, line, place=place, address=address))
        elif kind < 0.74:
            process.free(live.pop(-1 if choose.random() < 0.9 else choose.randrange(len(live))))
        elif kind < 0.76:
            requested.append(live.pop())
            process.event(j.FREE_REQUESTED, *requested[-1])
        elif kind < 0.79 and requested:
            process.event(j.FREE_COMPLETED, *requested.pop())
        elif kind < 0.85:
            process.label(choose.choice(live), choose.choice(["gradients", "optimizer"]))
        else:
            action = choose.choice([j.SEGMENT_MAP, j.SEGMENT_UNMAP])
            start, pages = (1 << 40) + 4096 * choose.randrange(200), choose.randint(1, 30)
            process.event(action, start, 4096 * pages, place=place)
    return journal


@pytest.mark.parametrize("seed", range(6))
def test_the_peak_and_the_end_stay_exact_however_often_it_is_folded(tmp_path, capsys, seed):
    journal = random_job(seed)
    path = journal.save(tmp_path / "t")
    whole, kept = run(capsys, "report", path, "--json"), []
    for weight in (160_000, 80_000, 20_000):
        path = folded(path, weight, journal.time)
        for before, after in zip(whole, run(capsys, "report", path, "--json"), strict=True):
            for key in ("events", "peak_reserved", "never_freed", "fragmentation", "warnings"):
                assert after[key] == before[key], key
            assert after["peak"] | {"event": 0} == before["peak"] | {"event": 0}
        kept.append(1 - after["folded_events"] / after["events"])
    assert kept == sorted(kept, reverse=True) and kept[-1] < 0.25


@pytest.mark.parametrize("has_steps", [True, False])
def test_growth_stays_visible_at_its_rate(tmp_path, capsys, has_steps):
    process = (journal := Journal(chunk=j.PAGE, version=2)).process()
    for step in range(2000):
        process.free(*[process.alloc(5000, user(1)) for _ in range(5)])
        if step % 10 == 0:
            process.alloc(1000, user(2))
        if has_steps:
            process.step()
    path = folded(journal.save(tmp_path / "t"), 100_000, journal.time)
    (cpu,) = run(capsys, "report", path, "--json")
    (pile,) = cpu["growth"]
    assert cpu["folded_events"] > 0.85 * cpu["events"]
    assert (pile["name"], pile["blocks"]) == ("/app/train.py:2 in main", 200)
    assert pile["bytes_per_second"] == pytest.approx(200_000 / journal.time * 1e9, rel=0.05)
    assert pile["bytes_per_step"] == (pytest.approx(100, rel=0.05) if has_steps else None)


def test_more_live_blocks_than_one_pass_follows(tmp_path, capsys):
    process = (journal := Journal(version=2)).process()
    count = 160_000
    for size in (8, 9):
        actions = np.repeat([j.ALLOC, j.FREE], count)
        process.events(actions, np.tile(64 * np.arange(1, count + 1), 2), size)
    (cpu,) = run(capsys, "report", folded(journal.save(tmp_path / "t"), 1, journal.time), "--json")
    assert (cpu["peak"]["bytes"], cpu["folded_events"]) == (9 * count, 2 * count)


def test_of_many_ended_processes_the_largest_stay(tmp_path, capsys):
    journal = Journal(version=2)
    for size in (1, *range(1000, 0, -1)):
        journal.process(f"worker {size}").alloc(size, user(size))
    path = folded(journal.save(tmp_path / "t"), 4000, journal.time, range(1001))
    peaks = [each["peak"]["bytes"] for each in run(capsys, "report", path, "--json")]
    assert peaks[:5] == [1, 1000, 999, 998, 997] and len(peaks) < 100
    assert f"{1001 - len(peaks)} small processes" in run(capsys, "report", path)
