"""memory.install() against glibc on the patterns of patterns.py: resident memory, and time."""

import argparse
import sys

import numpy as np
from patterns import PATTERNS
from rounds import (
    GLIBC,
    OURS,
    WARM_BYTES,
    add_arguments,
    figures,
    marked,
    paired,
    results_for,
    run_rounds,
    show_table,
)

MiB = 1 << 20


def rows(runs):
    for name, by in runs.items():
        ours, theirs = (np.median(figures(by[each], "rss")) / MiB for each in (OURS, GLIBC))
        time = paired(runs, [name], "seconds", OURS, GLIBC)
        yield (
            name,
            marked(f"{ours:,.0f}", ours <= 1.1 * theirs + 32),
            f"{theirs:,.0f}",
            f"{np.median(figures(by[GLIBC], 'seconds')) * 1000:,.0f} ms",
            marked(time, time.estimate <= 1.1),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, rounds=15)
    arguments = parser.parse_args()

    def measure(names):
        return run_rounds(
            "patterns.py", names, {OURS: {}, GLIBC: {}}, arguments.rounds, lambda _: WARM_BYTES
        )

    table = list(rows(results_for(parser, arguments, PATTERNS, measure)))
    print("Targets: at most 1.1 times glibc's memory plus 32 MiB, and 1.1 times its time.")
    show_table(("Pattern", "Our MiB", "glibc's", "glibc's time", "Our time over it"), table)
    return any("MISSED" in cell for row in table for cell in row)


if __name__ == "__main__":
    sys.exit(main())
