"""Growth outside our blocks, in journals that are made up."""

import random

import pytest
from helpers import SAMPLES, MiB
from journals import CALL, Journal, run, user

LEAK = "/app/train.py:9 in main"


@pytest.fixture
def journal():
    return Journal(version=2)


@pytest.fixture
def report(journal, tmp_path, capsys):
    return lambda *options: run(capsys, "report", journal.save(tmp_path / "t"), *options)


def live(journal, sizes, kind="python", busy=None, written=True):
    """A sample each second, in which one line holds that many MiB."""
    process, site = journal.process(), kind and journal.site(kind, user(9))
    for second, size in enumerate(sizes):
        journal.time = second * 10**9
        figures = {"heap": (50 + size * written) * MiB, "sites": {site: size * MiB} if kind else {}}
        figures |= {"busy": busy(second) * 10**9} if busy else {}
        journal.sample(figures["heap"], (process, figures))


@pytest.mark.parametrize("kind", ["python", "native"])
@pytest.mark.parametrize("ending", [[], [0]], ids=["kept", "freed"])
def test_a_line_that_keeps_rising_is_named_as_an_estimate(journal, report, kind, ending):
    live(journal, [*range(0, 200, 2), *ending], kind)
    ((row,),) = (each["growth"] for each in report("--json"))
    assert (row["name"], row["kind"], row["bytes"], row["estimated"]) == (
        LEAK,
        kind,
        198 * MiB,
        True,
    )
    assert row["bytes_per_second"] == pytest.approx(2 * MiB)
    assert "about 198.00 MiB" in report()


@pytest.mark.parametrize(
    ("passes", "keeps", "kinds"), [(1, True, []), (1, False, ["native"]), (10, True, ["native"])]
)
def test_the_graph_of_one_forward_pass_is_no_leak(journal, report, passes, keeps, kinds):
    process, site = journal.process(), journal.site("native", user(9))
    for second in range(100):
        journal.time = second * 10**9
        if second % (100 // passes) == 0:
            process.free(process.alloc(64, user(8), CALL, user(2)))
        block = process.alloc(64, user(9), CALL, user(2))
        if not keeps:
            process.free(block)
        figures = {"heap": (50 + second) * MiB, "sites": {site: second * MiB}}
        journal.sample(figures["heap"], (process, figures))
    assert [row["kind"] for row in report("--json")[0]["growth"] if row["estimated"]] == kinds


def test_what_no_line_explains_is_put_down_to_the_process(journal, report):
    live(journal, range(100), kind=None)
    (summary,) = report("--json")
    assert [(row["name"], row["bytes"]) for row in summary["growth"]] == [("(no line)", 99 * MiB)]
    assert (summary["pid"], summary["process"]) == (100, "main")


@pytest.mark.parametrize(
    "sizes",
    [
        [min(n, 70) for n in range(100)],
        [min(n, 82) for n in range(100)],
        [n % 34 * 4 for n in range(100)],
        [100 * (n > 80) for n in range(100)],
        [round(100 - 100 * 0.95**n) for n in range(100)],
        [n // 25 for n in range(100)],
    ],
    ids=["fills", "fills late", "is emptied", "one jump", "levels off", "tiny"],
)
def test_other_shapes_are_no_growth(journal, report, sizes):
    live(journal, sizes)
    assert report("--json")[0]["growth"] == []


def test_memory_that_is_never_written_is_no_growth(journal, report):
    live(journal, range(0, 1000, 10), "native", written=False)
    assert report("--json")[0]["growth"] == []


def test_the_clock_stands_still_while_a_process_sleeps(journal, report):
    live(journal, [min(n, 50) for n in range(100)], busy=lambda second: min(second, 50))
    assert [row["name"] for row in report("--json")[0]["growth"]] == [LEAK]


def test_copied_pages_are_named_with_the_line_that_built_the_data(journal, report):
    parent, worker = journal.process(), journal.process("loader worker")
    sites = {journal.site("python", user(9)): 100 * MiB, journal.site("imports"): 300 * MiB}
    journal.sample(500 * MiB, (parent, {"sites": sites}), (worker, {"copied": 90 * MiB}))
    summary = report("--json")[-1]
    (row,) = summary["growth"]
    assert (summary["pid"], row["kind"], row["name"]) == (101, "copy_on_write", LEAK)
    assert summary["advice"][0]["remedy"] == "shared_list"
    assert "a fork copies each page" in report()


def test_a_line_that_built_little_is_not_blamed_for_what_a_forks_collector_copies(journal, report):
    parent, worker = journal.process(), journal.process("loader worker")
    sites = {journal.site("python", user(9)): 15 * MiB, journal.site("imports"): 100 * MiB}
    journal.sample(500 * MiB, (parent, {"sites": sites}), (worker, {"copied": 46 * MiB}))
    assert [(each["growth"], each["advice"]) for each in report("--json")] == [([], [])]


def test_a_small_dataset_is_named_though_a_forks_collector_has_copied_more(journal, report):
    parent, worker = journal.process(), journal.process("loader worker")
    sites = {journal.site("python", user(9)): 30 * MiB, journal.site("imports"): 100 * MiB}
    journal.sample(500 * MiB, (parent, {"sites": sites}), (worker, {"copied": 76 * MiB}))
    (row,) = report("--json")[-1]["growth"]
    assert (row["kind"], row["name"]) == ("copy_on_write", LEAK)


def test_a_job_with_no_blocks_is_still_reported(journal, report):
    live(journal, [1])
    (summary,) = report("--json")
    assert summary["job"]["peak"]["used"] == 51 * MiB
    assert "Nothing was allocated" in report()
    assert "No other memory was seen to pile up" in report()


def test_compare_has_the_lines_of_a_program_that_frees_them_as_the_job_peaks(tmp_path, capsys):
    paths = []
    for most in (10, 90):
        journal = Journal(version=2)
        process, site = journal.process(), journal.site("python", user(9))
        for second, (used, held) in enumerate([(5, 0), (most + 5, most), (most + 9, 0)]):
            journal.time = second * 10**9
            journal.sample(used * MiB, (process, {"sites": {site: held * MiB}}))
        paths.append(journal.save(tmp_path / str(most)))
    (row,) = (line for line in run(capsys, "compare", *paths).splitlines() if LEAK in line)
    assert row.split()[:4] == ["10.00", "MiB", "90.00", "MiB"]


def test_the_line_that_keeps_the_objects_is_named_and_a_first_load_is_not(journal, report):
    process = journal.process()
    made, kept = journal.site("python", user(9)), journal.site("storage", user(12))
    for second in range(100):
        journal.time = second * 10**9
        sites = {made: second * MiB, kept: second * MiB // 20}
        journal.sample(0, (process, {"heap": (second + 900 * (second > 2)) * MiB, "sites": sites}))
    (row,) = report("--json")[0]["growth"]
    assert (row["name"], row["kept_at"]) == (LEAK, "/app/train.py:12 in main")
    assert "probably kept by /app/train.py:12" in report()


@pytest.mark.parametrize(("name", "findings"), [("PoolWorker", 0), ("loader worker", 3)])
def test_what_one_task_after_another_builds_is_no_growth(journal, report, name, findings):
    site = journal.site("python", user(9))
    for worker in [journal.process(name) for _ in range(3)]:
        for size in range(50):
            journal.time += 10**9
            journal.sample(0, (worker, {"heap": size * MiB, "sites": {site: size * MiB}}))
    assert sum(len(each["growth"]) for each in report("--json")) == findings


def test_a_stored_journal_keeps_its_sites_and_its_deaths(capsys):
    summary, *_ = run(capsys, "report", SAMPLES / "journal-2-sampled.gz", "--json")
    (row,) = summary["growth"]
    assert (row["kind"], row["name"].rpartition("/")[2]) == ("python", "serve.py:4 in <module>")
    assert row["bytes"] == pytest.approx(300 * 150_000, rel=0.05)
    assert ([each["signal"] for each in summary["killed"]], summary["status"]) == (["SIGKILL"], 0)


@pytest.mark.parametrize("seed", range(20))
def test_any_figures_in_the_samples_give_a_report(journal, tmp_path, capsys, seed):
    rng, processes = random.Random(seed), [journal.process(), journal.process("loader worker")]
    sites = [
        journal.site(kind, user(9)) for kind in ("python", "storage", "native", "imports", "?")
    ]

    def figure(usual):
        return (
            usual if rng.random() < 0.97 else rng.choice([0, -1, 2**63 - 1, 1 - 2**63, None, 0.5])
        )

    def figures(size):
        keys = "heap", "own", "inherited", "copied", "resident", "shared"
        held = {site: figure(size) for site in sites}
        return {key: figure(size) for key in keys} | {"busy": figure(journal.time), "sites": held}

    for second in range(40):
        journal.time = figure(second * 10**9) or 0
        journal.sample(figure(second * MiB), *((each, figures(second << 22)) for each in processes))
    path = journal.save(tmp_path / "t", ended=False)
    assert "The job at its peak" in run(capsys, "report", path, "--html", tmp_path / "p.html")
    assert "used by 2 processes" in run(capsys, "top", path)
    assert "the job" in run(capsys, "compare", path, path)
