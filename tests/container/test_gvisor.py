"""The job under gVisor, whose /proc gives every process all the pages that it maps."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, MiB, needs_program

RUNSC = os.environ.get("TEST_RUNSC", "runsc")


@pytest.mark.xdist_group("v1")
def test_forks_count_once_and_the_limit_holds(tmp_path):
    needs_program(None if shutil.which(RUNSC) else "needs gVisor's runsc")
    if os.geteuid():
        pytest.skip("runsc needs root")
    sandbox = [RUNSC, "--network=none", "--ignore-cgroups", "do"]
    if subprocess.run([*sandbox, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow a sandbox")
    program = Path(__file__).with_name("forks.py")
    argv = [*sandbox, COMMAND, "run", "--job-limit", "600MiB", "--record", tmp_path / "t", program]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert 300 * MiB < found["used"] < 420 * MiB, found
    assert (found["processes"], found["fits"]) == (5, [True, False])
    assert "trace saved" in result.stderr
