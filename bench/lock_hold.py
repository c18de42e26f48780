"""Builds and runs lock_hold.cpp, which says what it measures."""

import itertools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from rounds import marked, show_table

SOURCE = Path(__file__).with_suffix(".cpp")
TARGET_MICROSECONDS = 100

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        program, core = Path(folder, "lock_hold"), SOURCE.parent.parent / "memory"
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        flags = ["-std=c++17", "-O3", "-pthread", "-DDM_LOCK_PROBE=probe", f"-I{core}", f"-I{core}/_native/src"]
        layers = [core.glob(f"_native/src/{each}/*.cpp") for each in ("os", "pool", "hooks", "record")]
        subprocess.run([*compiler, *flags, SOURCE, *itertools.chain(*layers), "-o", program], check=True)
        lines = subprocess.check_output([program], text=True).splitlines()
    rows = [
        (phase, f"{int(holds):,}", marked(own, float(own) < TARGET_MICROSECONDS), raw)
        for phase, holds, own, raw in (line.split("\t") for line in lines)
    ]
    print(f"Target: under {TARGET_MICROSECONDS} µs.")
    show_table(("Phase", "Holds", "Longest, in µs", "With the machine's pauses"), rows)
    sys.exit(any("MISSED" in row[2] for row in rows))
