"""The savings that the report works out. bench/findings.py holds them to real runs."""

import pytest
from helpers import MiB
from journals import BACKWARD, CALL, Journal, run, user


@pytest.fixture
def advice(tmp_path, capsys):
    def read(journal):
        (first, *_) = run(capsys, "report", journal.save(tmp_path / "t"), "--json")
        return {row["remedy"]: row["saves"] / MiB for row in first["advice"]}

    return read


def training(leak=0):
    """100 MiB of weights. Each of 8 layers keeps 30 MiB and an output of 10 for backward."""
    journal = Journal(version=2)
    process = journal.process()
    process.label(process.alloc(100 * MiB, user(1)), "parameters")
    for _ in range(6):
        kept = [
            process.alloc(size * MiB, CALL, user(2), module=f"h.{layer}.mlp")
            for layer in range(8)
            for size in (30, 10)
        ]
        process.free(*kept, process.label(process.alloc(1, BACKWARD, user(3)), "gradients"))
        process.alloc(leak, user(4))
        process.step()
    journal.sample(500 * MiB, (process, {}))
    return journal


def test_each_remedy_for_the_blocks_has_its_saving(advice):
    expected = {"checkpointing": 320 - 80 - 40, "smaller_batch": 160, "spill": 100}
    assert advice(training()) == pytest.approx(expected, abs=0.01)


def test_a_job_that_leaks_is_to_fix_that(advice):
    assert advice(training(leak=20 * MiB)) == {}


def test_half_of_the_workers_take_their_own_pages_and_their_batches_along(advice):
    journal = Journal(version=2)
    parent, *workers = (journal.process(name) for name in ["main", *["loader worker"] * 4])
    figures = {"own": 40 * MiB, "resident": 90 * MiB, "shared": 10 * MiB}
    journal.sample(600 * MiB, (parent, {"own": 200 * MiB}), *((each, figures) for each in workers))
    assert advice(journal) == {"fewer_workers": 100}
