"""The decision to save and stop, on made-up figures."""

import random

import pytest
import torch
from helpers import GiB, MiB, child

import memory
from memory.ext import stopping
from memory.ext.stopping import Forecast, Reading

LIMIT = 1000


def stops_at(levels, transient=0, checkpoint=0, copies=1):
    """The level at which it stops, or None. All figures are MiB."""
    transients = transient if isinstance(transient, list) else [transient] * len(levels)
    first, *rest = (
        Reading(level=level * MiB, transient=peak * MiB, limit=LIMIT * MiB, copies=copies)
        for level, peak in zip(levels, transients, strict=True)
    )
    forecast = Forecast(first)
    for reading in rest:
        if forecast.reason_to_stop(reading, lambda: checkpoint * MiB):
            return reading.level // MiB
    return None


@pytest.mark.parametrize("leak", [1, 10, 100])
@pytest.mark.parametrize(("transient", "checkpoint"), [(0, 0), (200, 50), (50, 200)])
def test_a_leak_stops_with_room_left_and_not_much_more(leak, transient, checkpoint):
    room = LIMIT - stops_at(range(300, LIMIT, leak), transient, checkpoint)
    assert leak <= room - max(transient, checkpoint) <= 2 * leak + 30


def test_a_level_job_is_never_stopped_however_near_its_limit():
    noise = random.Random(0)
    assert stops_at([990, *(990 + noise.randrange(7) for _ in range(1000))], 50, 500) is None


def test_a_job_that_has_stopped_growing_goes_on_after_a_high_peak():
    assert stops_at([500, 550, 600, 600, 600], [0, 0, 0, 390, 0]) is None


def test_one_bump_stops_it_only_if_a_step_no_longer_fits():
    levels = [600, 600, 900, 901, 902]
    assert stops_at(levels, transient=50, checkpoint=500) is None
    assert stops_at(levels, transient=150) == 900


def test_one_bump_is_not_taken_for_the_rate_of_a_slow_leak():
    assert stops_at([*range(100, 150), *range(600, LIMIT)]) > 950


def test_a_leak_at_each_evaluation_is_foreseen():
    assert stops_at([level for level in range(150, LIMIT, 200) for _ in range(50)], 0, 100) == 750


def test_the_peak_of_an_early_evaluation_is_remembered():
    levels = range(300, LIMIT)
    assert stops_at(levels, [300 * (level == 310) for level in levels]) < 700


def test_the_peak_of_the_first_step_is_forgotten():
    levels = range(300, LIMIT)
    assert stops_at(levels, [600 * (level == 300) for level in levels]) > 950


def test_ranks_in_jobs_of_their_own_share_the_room():
    assert LIMIT - stops_at(range(300, LIMIT, 20), transient=50, copies=4) >= 4 * (20 + 50)


def read(monkeypatch, figures, in_pool=0, ranks=1):
    lookout = stopping.Lookout(torch.device("cpu"), ranks, None)
    monkeypatch.setattr(stopping.job, "look_at_jobs", lambda: [figures])
    memory.alloc("cpu", in_pool).free()
    (reading,) = lookout._read()
    lookout.close()
    return reading


def test_caches_count_neither_as_use_nor_as_a_steps_need(monkeypatch):
    reading = read(monkeypatch, (900 * MiB, 400 * MiB, 905 * MiB, GiB), in_pool=8 * MiB, ranks=2)
    assert reading == Reading(level=500 * MiB, transient=21 * MiB, limit=GiB)


def test_with_no_limit_the_room_is_what_others_leave_of_the_container(monkeypatch):
    monkeypatch.setattr(stopping, "container_size", lambda: 100 * GiB)
    monkeypatch.setattr(memory, "usage", lambda _: memory.Usage(20 * GiB, 100 * GiB))
    assert read(monkeypatch, (50 * GiB, 0, 0, None)).limit == 67 * GiB


def test_a_folder_on_a_tmpfs_is_known():
    assert stopping.is_in_memory("/dev/shm/not/made/yet")
    assert not stopping.is_in_memory("/proc/self")


def test_a_bad_reserve_is_refused():
    with pytest.raises(memory.InvalidValueError, match=r"reserve .* 'lots'"):
        stopping.parse_reserve("lots")


def test_the_package_loads_no_callback():
    assert child("import memory, sys; print('memory.ext' in sys.modules)") == "False"
