"""Steady churn of arrays of mixed sizes, under install() and under glibc: time, faults and memory.

A program keeps 3,000 arrays of 16 B to 4 MiB, which come to 1.1 GiB, and replaces one at random
150,000 times. A fifth are zeros, and each page is written. The larger case is ten times all that.
"""

import argparse
import json
import random
import resource
import sys
import time

import numpy as np
from rounds import (
    GLIBC,
    OURS,
    add_arguments,
    figures,
    marked,
    paired,
    results_for,
    run_rounds,
    show_table,
)

SCALES = {"1.1 GiB": 1, "Ten times that": 10}
MiB = 1 << 20


def churn(scale):
    rng, kept = random.Random(0), [None] * (3000 * scale)
    for step in range(150_000 * scale):
        nbytes = int(2 ** rng.uniform(4, 22))
        array = np.empty(nbytes, np.uint8) if step % 5 else np.zeros(nbytes, np.uint8)
        array[::4096] = 1
        kept[rng.randrange(len(kept))] = array


def measure_one(name):
    from workloads import install_if_asked, resident, wait_for_warm_pages

    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    install_if_asked()
    wait_for_warm_pages()
    before, start, first = resident("VmRSS"), time.perf_counter(), faults()
    churn(SCALES[name])
    seconds, rss = time.perf_counter() - start, resident("VmHWM") - before
    print(json.dumps({"seconds": seconds, "rss": rss, "faults": faults() - first}))


def rows(runs):
    for name, by in runs.items():
        cells = [name]
        for field, unit, form in (
            ("seconds", 1, ".1f"),
            ("rss", MiB, ",.0f"),
            ("faults", 1, ",.0f"),
        ):
            ratio = paired(runs, [name], field, OURS, GLIBC)
            cells.append(format(np.median(figures(by[GLIBC], field)) / unit, form))
            cells.append(marked(ratio, field == "faults" or ratio.estimate <= 1))
        yield cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, rounds=5)
    arguments = parser.parse_args()

    def measure(names):
        return run_rounds(
            "churn.py",
            names,
            {OURS: {}, GLIBC: {}},
            arguments.rounds,
            lambda name: SCALES[name] * 1400 * MiB,
        )

    table = list(rows(results_for(parser, arguments, SCALES, measure)))
    print("Targets: no slower than glibc, in no more memory.")
    header = ("glibc's seconds", "Ours over it", "Its MiB", "Ours", "Its faults", "Ours")
    show_table(("Live", *header), table)
    return any("MISSED" in cell for row in table for cell in row)


if __name__ == "__main__":
    sys.exit(measure_one(sys.argv[1]) if sys.argv[1:2] and sys.argv[1] in SCALES else main())
