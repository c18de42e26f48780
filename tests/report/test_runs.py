"""`compare`, `check`, and `report` over many ranks."""

import json

import pytest
from helpers import SAMPLES, MiB
from journals import CALL, REFUSAL, Journal, run, user

SUMMARY = SAMPLES / "summary-1.json"


@pytest.fixture
def trace(tmp_path):
    def write(name, hidden=50, leak=0, moved=0, status=0, refused=False):
        journal = Journal(version=2)
        process = journal.process()
        process.label(process.alloc(100 * MiB, user(1 + moved)), "parameters")
        for _ in range(8):
            if leak:
                process.alloc(leak * MiB, user(9))
            process.free(process.alloc(hidden * MiB, CALL, user(2 + moved)))
            process.step()
        if refused:
            process.event(REFUSAL, 0, MiB, process.stack(user(5)))
        used = (200 + hidden + 8 * leak) * MiB
        journal.sample(used, (process, {"resident": used}))
        process.note("ending", lines=[], status=status)
        return journal.save(tmp_path / name)

    return write


@pytest.mark.parametrize("moved", [0, 1, 20])
def test_compare_names_the_role_and_the_line_also_after_an_edit(trace, capsys, moved):
    found = run(capsys, "compare", trace("a"), trace("b", hidden=80, moved=moved), "--json")
    assert [(c["kind"], c["name"], (c["after"] - c["before"]) / MiB) for c in found["changes"]] == [
        ("peak", "cpu", 30),
        ("peak", "the job", 30),
        ("role", "activations", 30),
        ("line", f"/app/train.py:{2 + moved} in main", 30),
        ("process", "main", 30),
    ]


def test_compare_says_what_grows_and_what_has_gone(trace, capsys):
    text = " ".join(run(capsys, "compare", trace("a", leak=4), trace("b")).split())
    assert "/app/train.py:9 in main has piled up 32.00 MiB" in text
    assert "32.00 MiB 0 B -32.00 MiB (-100%) /app/train.py:9 in main (cpu)" in text


@pytest.mark.parametrize(
    ("options", "flags", "failure"),
    [
        ({}, ["--max-peak", "250MiB"], None),
        ({}, ["--max-peak", "249MiB"], "the job is 250.00 MiB, over 249.00 MiB; the largest line"),
        ({}, ["--max-peak", "150MiB", "--place", "cpu"], None),
        ({}, ["--max-peak", "149MiB", "--place", "cpu"], "the peak of cpu is 150.00 MiB"),
        ({}, ["--no-growth"], None),
        ({"leak": 1}, ["--no-growth"], "train.py:9 in main has piled up 8.00 MiB"),
        ({"hidden": 57}, ["--baseline"], None),
        ({"hidden": 10}, ["--baseline"], None),
        ({"hidden": 58}, ["--baseline"], "activations (cpu)"),
        ({"hidden": 58}, ["--tolerance", "10%", "--baseline"], None),
        ({"status": 3}, ["--max-peak", "1GiB"], "its exit status was 3"),
    ],
)
def test_check(trace, capsys, options, flags, failure):
    flags = [*flags, trace("base")] if "--baseline" in flags else flags
    text = run(capsys, "check", trace("new", **options), *flags, status=int(bool(failure)))
    assert (failure or "Passed.") in text


def test_sharing_data_passes_a_baseline_unless_that_place_is_named(tmp_path, capsys):
    paths = []
    for used, shared in ((300, 12), (500, 1)):
        journal = Journal(version=2)
        process = journal.process()
        process.alloc(shared * MiB, user(1), place="shared")
        journal.sample(used * MiB, (process, {}))
        process.note("ending", lines=[], status=0)
        paths.append(journal.save(tmp_path / str(used)))
    check = capsys, "check", paths[0], "--baseline", paths[1]
    assert "Passed." in run(*check)
    assert "the peak of shared is 12.00 MiB" in run(*check, "--place", "shared", status=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_summary_serves_however_it_was_saved(trace, tmp_path, capsys, encoding):
    text = json.dumps(summary := json.loads(SUMMARY.read_text()), indent=4, sort_keys=True)
    (path := tmp_path / "s.json").write_text(text.replace("\n", "\r\n"), encoding)
    found = run(capsys, "check", path, "--max-peak", "1GiB", "--json")
    assert found["peaks"] == {"the job": summary["used"]}
    assert "the peak of the job" in run(capsys, "check", trace("t"), "--baseline", path, status=1)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ([], "nothing to check"),
        (["--no-growth"], "is a summary"),
        (["--max-peak", "lots"], "'lots'"),
        (["--no-growth", "--tolerance", "5"], "like 5%, got '5'"),
        (["--baseline", SAMPLES / "trace-1.pickle"], "no peak in common"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(capsys, flags, error):
    assert error in run(capsys, "check", SUMMARY, *flags, status=2)


@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize(
    ("odd", "others", "why"),
    [
        ({"hidden": 90}, {}, "+40.00 MiB (+80%) activations"),
        ({"leak": 1}, {}, "In it, /app/train.py:9 in main has piled up"),
        ({"status": 1, "refused": True}, {"status": 1}, "It ended differently: it ran out of"),
    ],
)
def test_the_rank_that_differs_leads(trace, capsys, count, odd, others, why):
    paths = [trace(f"rank{n}", **odd if n == 1 else others) for n in range(count)]
    text = " ".join(run(capsys, "report", *paths).split())
    assert text.startswith(f"Of {count} files, {paths[1]} differs most.")
    assert why in text
    files = [row["file"] for row in run(capsys, "report", *paths, "--json")]
    assert (files[0], len(files)) == (str(paths[1]), count)


@pytest.mark.parametrize("value", ["12", 1.5, "\x1b[2J"])
def test_a_summarys_bad_value_is_named(tmp_path, capsys, value):
    (path := tmp_path / "s").write_text(
        json.dumps(json.loads(SUMMARY.read_text()) | {"used": value})
    )
    assert f"it has {value!r} in place of a whole" in run(capsys, "compare", path, path, status=2)


def test_among_summaries_the_rank_that_ran_out_of_memory_leads(tmp_path, capsys):
    plain = json.loads(SUMMARY.read_text())
    kill = {"time": 5, "pid": 7, "name": "worker"}
    endings = [
        {"status": 0},
        {"signal": "SIGTERM", "used": 3 * plain["used"]},
        {"status": 1, "oom_kills": [kill]},
        *[{"status": 0}] * 3,
    ]
    paths = [tmp_path / f"rank{n}" for n in range(len(endings))]
    for path, ending in zip(paths, endings, strict=True):
        path.write_text(json.dumps(plain | ending))
    text = " ".join(run(capsys, "report", *paths).split())
    assert (
        f"{paths[2]} differs most. It ended differently: the OOM killer ended worker (pid 7)"
        in text
    )


def test_ranks_that_are_alike_are_said_to_be_and_a_bad_file_is_named(trace, tmp_path, capsys):
    paths = [trace(f"rank{n}", hidden=50 + n % 2) for n in range(20)]
    assert run(capsys, "report", *paths).startswith("The 20 files are alike")
    paths[7].write_bytes(b"")
    assert "rank7: it is empty" in run(capsys, "report", *paths, status=2)
