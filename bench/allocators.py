"""memory.install() against glibc and the allocators that people preload, on whole workloads."""

import argparse
import ctypes.util
import sys
from pathlib import Path

import numpy as np
from rounds import (
    GLIBC,
    OURS,
    WARM_BYTES,
    add_arguments,
    console,
    figures,
    marked,
    paired,
    results_for,
    run,
    run_rounds,
    show_table,
)
from workloads import MODELS, WORKLOADS

NO_DECAY = {"MALLOC_CONF": "dirty_decay_ms:-1,muzzy_decay_ms:-1"}
# name: (the system's library to preload, its Debian package, environment)
SYSTEM_PEERS = {
    "tcmalloc": ("tcmalloc_minimal", "libtcmalloc-minimal4", {}),
    "jemalloc": ("jemalloc", "libjemalloc2", {}),
    "jemalloc, no decay": ("jemalloc", "libjemalloc2", NO_DECAY),
    "mimalloc": ("mimalloc", "libmimalloc2.0", {}),
}
CONDA_PEERS = {"gperftools": "libtcmalloc_minimal.so", "mimalloc 3": "libmimalloc.so.3"}
CONDA_PREFIX = Path(__file__).parent.parent / "build" / "mallocs"
PEERS = [GLIBC, "THP", *SYSTEM_PEERS, *CONDA_PEERS]


def environments(wanted, conda_prefix):
    found = {OURS: {}, GLIBC: {}, "THP": {"THP_MEM_ALLOC_ENABLE": "1"}}
    for name, (library, package, variables) in SYSTEM_PEERS.items():
        if path := ctypes.util.find_library(library):
            found[name] = variables | {"LD_PRELOAD": path}
        else:
            console.print(f"{name} is missing, and left out: apt-get install {package}")
    for name, file in CONDA_PEERS.items():
        if (path := conda_prefix / "lib" / file).exists():
            found[name] = {"LD_PRELOAD": str(path.absolute())}
        else:
            console.print(
                f"{name} is missing from {conda_prefix}, and left out: make bench-mallocs"
            )
    return {name: found[name] for name in found if not wanted or name in (OURS, GLIBC, *wanted)}


def verdicts(results):
    """(measure, figure, target, met)."""
    runs = results["runs"]
    models = [workload for workload in runs if workload in MODELS]

    def at_most(measure, workloads, field, most):
        ratio = paired(runs, workloads, field, OURS, GLIBC)
        return measure, ratio, f"≤ {most}", ratio.estimate <= most

    for peer in list(next(iter(runs.values())))[1:] if models else ():
        speed = paired(runs, models, "seconds", peer, OURS)
        least = 1.6 if peer == GLIBC else 1.0
        yield f"Speed over {peer}, geometric mean", speed, f"≥ {least}", speed.estimate >= least
    if len(models) > 1:
        gains = {w: paired(runs, [w], "seconds", GLIBC, OURS).estimate for w in models}
        best = max(gains, key=gains.get)
        rest = paired(runs, [w for w in models if w != best], "seconds", GLIBC, OURS)
        yield f"Speed over glibc, without: {best}", rest, "-", True
        yield at_most("First step over glibc's, geometric mean", models, "first", 1.0)
        yield at_most("Peak RSS over glibc's, geometric mean", models, "rss", 1.0)
    for workload in runs:
        most = 1.0 if workload.startswith("Unlocked") else 1.03
        yield at_most(f"Time over glibc's: {workload}", [workload], "seconds", most)
    for workload in models:
        yield at_most(f"First step over glibc's: {workload}", [workload], "first", 1.0)
    for workload in runs:
        yield at_most(f"Peak RSS over glibc's: {workload}", [workload], "rss", 1.05)
    returned = results["returned"]
    yield "Back with the system after 15 s", f"{returned:.1%}", "≥ 90%", returned >= 0.9
    same = sum(len({r["digest"] for r in by[OURS] + by[GLIBC]}) == 1 for by in runs.values())
    yield "Workloads with bit-identical results", f"{same} of {len(runs)}", "all", same == len(runs)


def cell(runs):
    seconds, rss = figures(runs, "seconds"), figures(runs, "rss")
    spread = np.ptp(seconds) / 2 / np.median(seconds)
    return f"{np.median(seconds):.2f} ±{spread:.0%}, {np.median(rss) / 2**20:.0f}"


def show(results):
    runs, rows = results["runs"], list(verdicts(results))
    console.print("Median seconds ± half the range, and median peak RSS in MiB:")
    show_table(
        ("Workload", *next(iter(runs.values()))),
        ((workload, *map(cell, by.values())) for workload, by in runs.items()),
    )
    show_table(
        ("Measure", "Result (95% interval)", "Target"),
        ((measure, figure, marked(target, met)) for measure, figure, target, met in rows),
    )
    return all(row[3] for row in rows)


def draw(runs, path):
    from matplotlib.figure import Figure

    models = [workload for workload in runs if workload in MODELS]
    allocators = [name for name in runs[models[0]] if name != GLIBC]
    colors = (
        "#cc3311",
        "#4477aa",
        "#66ccee",
        "#228833",
        "#99cc88",
        "#bbbbbb",
        "#aa3377",
        "#555555",
    )
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    speed, rss = figure.subplots(1, 2, sharey=True)
    for axes, field, title in (
        (speed, "seconds", "Speed over glibc (more is better)"),
        (rss, "rss", "Peak RSS over glibc's (less is better)"),
    ):
        for i, name in enumerate(allocators):
            pair = (GLIBC, name) if field == "seconds" else (name, GLIBC)
            values = [paired(runs, [workload], field, *pair)[0] for workload in models]
            axes.barh(np.arange(len(models)) + i * 0.11, values, 0.1, color=colors[i], label=name)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
    speed.set_yticks(np.arange(len(models)) + 0.055 * (len(allocators) - 1), models)
    speed.invert_yaxis()
    figure.legend(*speed.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, rounds=5)
    parser.add_argument("--models", action="store_true", help="just the six model workloads")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: all")
    parser.add_argument("--conda-prefix", type=Path, default=CONDA_PREFIX, help="has conda-forge's")
    parser.add_argument("--chart", type=Path, help="draw a chart here")
    arguments = parser.parse_args()

    def measure(workloads):
        allocators = environments(arguments.peers, arguments.conda_prefix)
        return {
            "runs": run_rounds(
                "workloads.py",
                workloads,
                allocators,
                arguments.rounds,
                lambda name: WARM_BYTES * (name in MODELS),
            ),
            "returned": run("workloads.py", "return", OURS, {})["returned"],
        }

    results = results_for(parser, arguments, MODELS if arguments.models else WORKLOADS, measure)
    if arguments.chart:
        draw(results["runs"], arguments.chart)
    return 0 if show(results) else 1


if __name__ == "__main__":
    sys.exit(main())
