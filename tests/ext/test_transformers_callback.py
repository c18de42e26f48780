import functools
from importlib.util import find_spec

import pytest
import runs
from helpers import MiB, unsanitized

pytestmark = [unsanitized, pytest.mark.skipif(not find_spec("accelerate"), reason="no accelerate")]
run = functools.partial(runs.run, "transformers")
unbroken = functools.partial(runs.unbroken, "transformers")
ROOM = 200 * MiB


def test_a_leaking_run_is_saved_before_it_would_be_refused(tmp_path):
    refused = run(tmp_path, room=ROOM, guarded=False)
    assert refused.get("refused")
    saved = run(tmp_path, room=ROOM)
    assert saved["stopped"] and refused["step"] - 5 <= saved["step"] < refused["step"]
    assert "the job has grown" in saved["said"] and saved["checkpoint"] in saved["said"]
    resumed = run(tmp_path, resume=saved["checkpoint"])
    assert (resumed["weights"], resumed["stopped"]) == (unbroken()["weights"], False)


def test_a_reserve_takes_the_place_of_the_estimate(tmp_path):
    assert run(tmp_path, room=ROOM, reserve="190MiB")["step"] == 3


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (2, {"eval_strategy": "epoch", "save_strategy": "epoch"}),
        (4, {"eval_strategy": "epoch", "save_strategy": "epoch"}),
        (6, {"eval_strategy": "steps", "eval_steps": 3}),
    ],
    ids=["inside the first epoch", "at an epoch's end", "at an evaluation in a later epoch"],
)
def test_it_resumes_exactly_from_a_stop(tmp_path, step, options):
    saved = run(tmp_path, stop_at=step, **options)
    assert saved["step"] == step and "soft limit" in saved["said"]
    assert [each for each in saved["events"] if each.endswith(f" {step}")] == [f"save {step}"]
    resumed = run(tmp_path, resume=saved["checkpoint"], **options)
    assert resumed["weights"] == unbroken(**options)["weights"]


def test_the_checkpoint_outlives_a_better_one(tmp_path):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    saved = run(tmp_path, stop_at=6, save_total_limit=1, **options)
    assert (tmp_path / saved["checkpoint"] / "optimizer.pt").exists()
    assert saved["best"].endswith("checkpoint-4")


def test_the_last_step_is_not_a_stop(tmp_path):
    assert not run(tmp_path, stop_at=12)["stopped"]


def test_two_ranks_stop_together_when_one_leaks(tmp_path):
    saved = run(tmp_path, ranks=2, room=ROOM)
    assert [(each["stopped"], each["step"]) for each in saved["ranks"]] == [
        (True, saved["step"])
    ] * 2
    assert saved["said"].count("Resume from") == 1
    resumed = run(tmp_path, ranks=2, resume=saved["checkpoint"])
    assert resumed["weights"] == unbroken(ranks=2)["weights"]
