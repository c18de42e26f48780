"""`make test-upstream`: NumPy's and torch's own checks, with and without install().

Each suite is a program that writes an outcome for each case. Any difference fails.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SUITES = {"numpy": "numpy_suite.py", "torch": "torch_samples.py"}


def write_outcomes(find_outcomes):
    """A suite's `main`. Its arguments are the side, the file to write, and then its own."""
    side, path, *arguments = sys.argv[1:]
    if side == "installed":
        import memory

        memory.init()
        memory.install()
    outcomes = find_outcomes(arguments)
    allocations = memory.stats("cpu").allocations if side == "installed" else 0
    Path(path).write_text(json.dumps([outcomes, allocations]))


def run_both_sides(suite, arguments):
    os.environ["PYTHONHASHSEED"] = "0"  # torch orders meshgrid's samples by a set of strings
    with tempfile.TemporaryDirectory() as root:
        running = {}
        for side in ("plain", "installed"):
            (folder := Path(root, side)).mkdir()
            program = Path(__file__).resolve().with_name(SUITES[suite])
            with (folder / "log").open("w") as log:
                command = [sys.executable, program, side, "outcomes.json", *arguments]
                running[folder] = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        statuses = {folder: process.wait() for folder, process in running.items()}
        for folder, status in statuses.items():
            if status:
                log = (folder / "log").read_text(errors="replace")[-4000:]
                sys.exit(f"{log}\n{suite}, {folder.name}, ended with status {status}")
        return [json.loads((folder / "outcomes.json").read_text()) for folder in running]


def agrees(suite, arguments):
    (plain, _), (installed, allocations) = run_both_sides(suite, arguments)
    different = [case for case in plain | installed if plain.get(case) != installed.get(case)]
    for case in different:
        print(f"{case}\n  without: {plain.get(case)}\n  with:    {installed.get(case)}")
    kinds = collections.Counter(outcome.split()[0] for outcome in plain.values())
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    print(
        f"{suite}: {len(plain):,} cases ({counts}), {allocations:,} allocations on the pool, "
        f"{len(different):,} differences"
    )
    return allocations > 0 and not different


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, help="default: both")
    parser.add_argument("names", nargs="*", help="only these modules or operators")
    arguments = parser.parse_args()
    suites = [arguments.suite] if arguments.suite else SUITES
    verdicts = [agrees(suite, arguments.names) for suite in suites]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
