"""Small tensors on 1 to 16 threads without the interpreter lock, beside glibc and tcmalloc.

It says little on a machine with fewer cores than threads, so `make gpu` runs it too.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from workloads import install_if_asked, unlocked

THREADS = (1, 2, 4, 8, 16)
SIZES = {"256 B": 256, "4 KiB": 4 << 10, "64 KiB": 64 << 10}
STEPS = 30_000  # on each thread
PROGRAM = "sweep"


def sweep():
    """In this process: the seconds for each size and number of threads."""
    times = {}
    for name, nbytes in SIZES.items():
        for threads in THREADS:
            turns = max(threads // (os.cpu_count() or 1), 1)
            step, (warm_up, count) = unlocked([nbytes], STEPS // turns, threads)
            step(warm_up)
            start = time.perf_counter()
            step(count)
            times[f"{name} on {threads}"] = time.perf_counter() - start
    return times


def main():
    from allocators import CONDA_PREFIX, environments
    from rounds import OURS, add_arguments, console, paired, results_for, run_rounds, show_table

    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, rounds=5)
    parser.add_argument("--conda-prefix", type=Path, default=CONDA_PREFIX)
    arguments = parser.parse_args()
    allocators = environments(["tcmalloc", "gperftools"], arguments.conda_prefix)

    def measure(programs):
        return run_rounds("threads.py", programs, allocators, arguments.rounds)

    runs = results_for(parser, arguments, [PROGRAM], measure)
    peers = [name for name in runs[PROGRAM] if name != OURS]
    rows = [
        (case, *(paired(runs, [PROGRAM], case, OURS, peer) for peer in peers))
        for case in runs[PROGRAM][OURS][0]
    ]
    console.print(f"{os.cpu_count()} cores.")
    show_table(("Size and threads", *(f"Our time over {peer}'s" for peer in peers)), rows)


if __name__ == "__main__":
    if PROGRAM in sys.argv:
        install_if_asked()
        print(json.dumps(sweep()))
    else:
        main()
