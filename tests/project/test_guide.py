"""The steps of docs/out-of-memory.md, on a small model that is saved and loaded like any other."""

import json
import os
import re
import signal
import subprocess
import time

import pytest
from helpers import COMMAND, ROOT, MiB, python, unsanitized
from outside import UNRECLAIMABLE, descendants, summed

pytestmark = unsanitized
SCRIPT = ROOT / "examples/fine_tune.py"
LEAK = 4 * 64 * 30_000 * 4  # a step's probabilities


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its folder, the bytes of its weights, and a size that fits all but the leak."""
    from transformers import GPT2Config, GPT2LMHeadModel  # which takes seconds

    folder = tmp_path_factory.mktemp("model")
    made = GPT2LMHeadModel(GPT2Config(vocab_size=30_000, n_layer=2, n_head=2, n_embd=128))
    made.save_pretrained(folder)
    summary = folder / "job.json"
    result = python(
        "-m", "memory", "run", "--summary", summary, SCRIPT, "--model", folder, "--steps", 3
    )
    assert result.returncode == 0, result.stderr
    needed = json.loads(summary.read_text())["peak"]
    return folder, sum(each.nbytes for each in made.parameters()), needed + 400 * MiB


def taken(job):
    return summed(descendants(job.pid), UNRECLAIMABLE)


def test_from_the_kill_to_the_line(model, tmp_path):
    folder, weights, size = model
    trace = tmp_path / "trace.pickle"
    argv = [COMMAND, "run", "--record", trace, SCRIPT, "--model", folder]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, start_new_session=True) as job:
        # As a container would. Twice, since a new fork's shares count double for a moment.
        while job.poll() is None and not all(taken(job) > size for _ in range(2)):
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGKILL)

    assert "cut short" in python("-m", "memory", "report", trace).stdout
    cpu, *others = json.loads(python("-m", "memory", "report", trace, "--json").stdout)
    roles = {row["name"]: row["bytes"] for row in cpu["peak"]["by_role"]}
    assert (roles["parameters"], roles["optimizer"] // weights) == (weights, 2)
    assert "loader worker" in [each["process"] for each in others]
    (leak,) = cpu["growth"]
    line = int(re.search(r"fine_tune\.py:(\d+)", leak["name"])[1])
    assert "guesses.append" in SCRIPT.read_text().splitlines()[line - 1]
    assert leak["bytes_per_step"] == pytest.approx(LEAK, rel=0.01)


def test_a_job_limit_comes_before_the_kill_and_the_fix_fits(model, tmp_path):
    folder, _, size = model
    run = ["-m", "memory", "run", "--job-limit", size * 9 // 10]
    refused = python(*run, SCRIPT, "--model", folder)
    assert refused.returncode == 1
    assert re.search(
        r"OutOfMemoryError: .*the job's limit.*(\n.*){3,6}loader worker", refused.stderr
    )

    (fixed := tmp_path / "fixed.py").write_text(
        SCRIPT.read_text().replace("-1, 0])", "-1, 0].clone())")
    )
    result = python(*run, fixed, "--model", folder, "--steps", 20)
    assert (result.returncode, "loss" in result.stdout) == (0, True), result.stderr
