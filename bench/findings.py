"""How true the report's estimates and its advice are, and how quick it is on many ranks."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rounds import marked, show_table

HERE = Path(__file__).resolve().parent
MEMORY, PROGRAM = Path(sys.executable).with_name("device-memory"), HERE / "finding_programs.py"
MiB = 1 << 20


def call(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout


def recorded(*arguments):
    """What the program printed, and the report."""
    output = call(MEMORY, "run", "--record", "t", *arguments)
    return output, json.loads(call(MEMORY, "report", "t", "--json"))


def judged(name, ratios):
    text = f"{sum(ratios) / len(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return name, marked(text, abs(sum(ratios) / len(ratios) - 1) <= 0.2), "0.8 to 1.2"


def estimates(rounds):
    call("cc", "-O1", "-shared", "-fPIC", HERE / "corpus/native.c", "-o", "native.so")
    for kind in ("dicts", "strings", "bytes", "malloc", "Arrow"):
        ratios = []
        for _ in range(rounds):
            output, rows = recorded(PROGRAM, "leak", kind)
            found = [each["bytes"] for row in rows for each in row["growth"] if each["estimated"]]
            ratios.append(max(found, default=0) / int(output))
        yield judged(f"{kind}: the estimate, over the {int(output) / MiB:.0f} MiB of RSS", ratios)


def advice(rounds):
    remedies = {
        "train": ["smaller_batch", "checkpointing"],
        "load": ["shared_list", "fewer_workers"],
        "search": ["spill"],
    }
    for program, names in remedies.items():
        ratios, saved = {name: [] for name in names}, {}
        for _ in range(rounds):
            first = recorded(PROGRAM, program, "none")[1][0]
            said = {row["remedy"]: row["saves"] for row in first["advice"]}
            peak = first["job"]["peak"]["used"]
            for name in names:
                if name == "spill":
                    saved[name] = peak - least_limit(program, peak)
                else:
                    saved[name] = (
                        peak - recorded(PROGRAM, program, name)[1][0]["job"]["peak"]["used"]
                    )
                ratios[name].append(said.get(name, 0) / saved[name])
        for name in names:
            yield judged(
                f"{name}: the advice, over the {saved[name] / MiB:.0f} MiB saved", ratios[name]
            )


def least_limit(program, high):
    """The job limit under which it still finishes with --spill, to a 32nd of its peak."""
    low = 0
    for _ in range(5):
        limit = (low + high) // 2
        try:
            call(MEMORY, "run", "--spill", ".", "--job-limit", limit, PROGRAM, program, "none")
            high = limit
        except subprocess.CalledProcessError:
            low = limit
    return high


def ranks(rounds):
    """255 copies of a healthy training run's trace, and one that leaks."""
    for file, name in (("leaks.py", "outputs_each_step"), ("healthy.py", "plain_training")):
        call(MEMORY, "run", "--record", name, HERE / "corpus" / file, name)
    paths = [
        shutil.copy("outputs_each_step" if n == 77 else "plain_training", f"rank{n}")
        for n in range(256)
    ]
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        assert call(MEMORY, "report", *paths).startswith("Of 256 files, rank77 differs")
        seconds.append(time.perf_counter() - began)
    yield "Seconds for `report` on 256 ranks", f"{min(seconds):.1f} to {max(seconds):.1f}", ""


def main():
    parts = {each.__name__: each for each in (estimates, advice, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # on a disk, for spilling
        os.chdir(folder)
        rows = [row for name in arguments.only for row in parts[name](arguments.rounds)]
    show_table(["Measure", "Result", "Target"], rows)
    sys.exit(any("MISSED" in row[1] for row in rows))


if __name__ == "__main__":
    main()
