import functools
from importlib.util import find_spec
from pathlib import Path

import pytest
import runs
from helpers import MiB, python, unsanitized

pytestmark = [unsanitized, pytest.mark.skipif(not find_spec("lightning"), reason="no lightning")]
run = functools.partial(runs.run, "lightning")
unbroken = functools.partial(runs.unbroken, "lightning")
ROOM = 200 * MiB


def test_a_leaking_run_is_saved_before_it_would_be_refused(tmp_path):
    refused = run(tmp_path, room=ROOM, guarded=False)
    assert refused.get("refused")
    saved = run(tmp_path, room=ROOM)
    assert saved["stopped"] and refused["step"] - 5 <= saved["step"] < refused["step"]
    assert "the job has grown" in saved["said"] and saved["checkpoint"] in saved["said"]
    resumed = run(tmp_path, resume=saved["checkpoint"])
    assert (resumed["weights"], resumed["stopped"]) == (unbroken()["weights"], False)


def test_it_leaves_room_for_the_buffer_that_the_file_is_built_in(tmp_path):
    saved = run(tmp_path, room=ROOM + 50 * MiB, ballast=100 * MiB)
    file = Path(saved["checkpoint"])
    assert saved["room_left"] > file.stat().st_size > 100 * MiB
    file.unlink()


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (2, {"usual_callbacks": True}),
        (4, {}),
        (4, {"limit_val_batches": 0}),
        (6, {"val_check_interval": 4}),
        (2, {"loader": "workers"}),
        (7, {"loader": "workers"}),
        (7, {"loader": "generator"}),
        (6, {"loader": "stateful"}),
        (8, {"loader": "stateful", "limit_val_batches": 0}),
    ],
    ids=str,
)
def test_it_resumes_exactly_from_a_stop(tmp_path, step, options):
    saved = run(tmp_path, stop_at=step, **options)
    assert saved["step"] == step and "soft limit" in saved["said"]
    assert not any(each.startswith(f"validate {step} ") for each in saved["events"])
    resumed = run(tmp_path, resume=saved["checkpoint"], **options)
    assert resumed["weights"] == unbroken(**options)["weights"]
    assert saved["events"] + resumed["events"] == unbroken(**options)["events"]


def test_it_resumes_twice_in_one_epoch(tmp_path):
    first = run(tmp_path, stop_at=5)
    second = run(tmp_path, stop_at=7, resume=first["checkpoint"])
    assert second["step"] == 7
    assert run(tmp_path, resume=second["checkpoint"])["weights"] == unbroken()["weights"]


def test_the_last_step_is_not_a_stop(tmp_path):
    assert not run(tmp_path, stop_at=12)["stopped"]


def test_a_private_name_that_has_gone_gives_a_warning(tmp_path):
    saved = run(tmp_path, stop_at=2)
    resumed = run(tmp_path, resume=saved["checkpoint"], missing="fit_loop._gone")
    assert resumed["step"] == 12 and "will not resume exactly" in resumed["said"]


@pytest.mark.parametrize("shared_job", [False, True], ids=["a job each", "one job"])
def test_two_ranks_stop_together_when_one_leaks(tmp_path, shared_job):
    saved = run(tmp_path, ranks=2, room=ROOM, shared_job=shared_job)
    assert [(each["stopped"], each["step"]) for each in saved["ranks"]] == [
        (True, saved["step"])
    ] * 2
    assert saved["said"].count("Resume from") == 1
    resumed = run(tmp_path, ranks=2, resume=saved["checkpoint"])
    assert resumed["weights"] == unbroken(ranks=2)["weights"]
    assert "saved by 2 ranks" in run(tmp_path, resume=saved["checkpoint"])["said"]


def test_it_serves_the_trainer_of_pytorch_lightning(tmp_path):
    env = {"TEST_LIGHTNING": "pytorch_lightning"}
    saved = run(tmp_path, env, stop_at=4)
    assert run(tmp_path, env, resume=saved["checkpoint"])["weights"] == unbroken()["weights"]


def test_it_needs_only_one_of_the_two_packages():
    code = """if True:
        import sys
        del sys.modules["memory.ext.lightning"]
        sys.modules["lightning"] = sys.modules["lightning.pytorch"] = None
        from memory.ext.lightning import SaveBeforeLimit
        print(*{each.__module__.partition(".")[0] for each in SaveBeforeLimit.__mro__[2:-1]})
    """
    assert python("-c", code, loaded=runs.LOADED["lightning"]).stdout == "pytorch_lightning\n"
