"""Starts the training programs, as forks of a process that has imported their framework."""

import functools
import json
import tempfile
from pathlib import Path

from helpers import python

LOADED = {"transformers": "transformers.trainer", "lightning": "memory.ext.lightning"}


def run(framework, folder, env=None, **options):
    """The last rank's result, with every rank's as `ranks`, and standard error as `said`."""
    program = Path(__file__).with_name(f"train_{framework}.py")
    result = python(program, json.dumps(options), loaded=LOADED[framework], cwd=folder, env=env)
    assert result.returncode == 0, result.stderr
    ranks = json.loads(result.stdout.splitlines()[-1])
    return ranks[-1] | {"ranks": ranks, "said": result.stderr}


@functools.cache
def unbroken(framework, **options):
    """A run that has no callback, and is never stopped."""
    with tempfile.TemporaryDirectory() as folder:
        return run(framework, folder, guarded=False, **options)
