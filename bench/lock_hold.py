"""Builds and runs lock_hold.cpp, which says what it measures."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from rounds import marked, show_table

SOURCE = Path(__file__).with_suffix(".cpp")
TARGET_MICROSECONDS = 100
LAYERS = ("os", "pool", "hooks", "record")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        program, core = Path(folder, "lock_hold"), SOURCE.parent.parent / "memory"
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        flags = ["-std=c++17", "-O3", "-pthread", "-DDM_LOCK_PROBE=probe", f"-I{core}"]
        layers = core / "_native/src"
        sources = [path for each in LAYERS for path in (layers / each).glob("*.cpp")]
        command = [*compiler, *flags, f"-I{layers}", SOURCE, *sources, "-o", program]
        subprocess.run(command, check=True)
        lines = subprocess.check_output([program], text=True).splitlines()
    rows = [
        (phase, f"{int(holds):,}", marked(own, float(own) < TARGET_MICROSECONDS), raw)
        for phase, holds, own, raw in (line.split("\t") for line in lines)
    ]
    print(f"Target: under {TARGET_MICROSECONDS} µs.")
    show_table(("Phase", "Holds", "Longest, in µs", "With the machine's pauses"), rows)
    sys.exit(any("MISSED" in row[2] for row in rows))
