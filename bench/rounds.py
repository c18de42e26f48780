"""Programs in fresh processes under several allocators, and ratios taken within rounds."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from scipy import stats

OURS, GLIBC = "ours", "glibc"
WARM_BYTES = 2 << 30
console = Console(width=220, markup=False, highlight=False)


def run(script, program, allocator, variables, warm=0):
    """The script takes a program's name and --install, and prints one JSON object.

    A virtual machine returns free pages to its host within seconds, and a fault on one of those
    costs several times as much. So `warm` bytes are touched here while the script sets itself up,
    and freed when it says that it is ready.
    """
    flags = ["--install"] * (allocator == OURS) + ["--warm"] * bool(warm)
    command = [sys.executable, Path(__file__).with_name(script), program, *flags]
    tuning = ("LD_PRELOAD", "MALLOC_", "MIMALLOC_", "THP_MEM", "NUMPY_MADVISE")
    clean = {
        name: value
        for name, value in os.environ.items()
        if name == "DEVICE_MEMORY_CACHE_DIR" or not name.startswith((*tuning, "DEVICE_MEMORY_"))
    }
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=clean | variables, text=True, **pipes) as child:
        if warm:
            pages = np.ones(warm, np.uint8)
            child.stdout.readline()
            del pages
        output, errors = child.communicate()
    if child.returncode or "cannot be preloaded" in errors:
        sys.exit(f"{program} failed under {allocator}:\n{errors}")
    return json.loads(output)


def run_rounds(script, programs, allocators, rounds, warm=lambda program: 0):
    """In a round every allocator runs every program, in shuffled order."""
    rng = random.Random(0)
    plan = [
        (program, allocator)
        for _ in range(rounds)
        for program in programs
        for allocator in rng.sample(list(allocators), len(allocators))
    ]
    run(script, programs[0], OURS, {})  # builds the shim, and warms the file cache
    runs = {program: {allocator: [] for allocator in allocators} for program in programs}
    for done, (program, allocator) in enumerate(track(plan, "Running", transient=True)):
        if not console.is_terminal:
            print(f"[{done + 1}/{len(plan)}] {program}: {allocator}", file=sys.stderr)
        result = run(script, program, allocator, allocators[allocator], warm(program))
        runs[program][allocator].append(result)
    return runs


def figures(runs, field):
    return np.array([each[field] for each in runs], dtype=float)


class Ratio(NamedTuple):
    """A geometric mean, and its 95% interval. A target is judged by the estimate."""

    estimate: float
    low: float
    high: float

    def __str__(self):
        return "{:.2f} ({:.2f} to {:.2f})".format(*self)


def paired(runs, programs, field, above, below):
    """The ratio above / below, over some programs."""
    ratios = [figures(runs[p][above], field) / figures(runs[p][below], field) for p in programs]
    logs = np.log(ratios).mean(axis=0)
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return Ratio(*np.exp(logs.mean() + np.array([0, -margin, margin])))


def show_table(header, rows):
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table)


def marked(text, met):
    return f"{text}" if met else f"{text} MISSED"


def add_arguments(parser, rounds):
    parser.add_argument("--rounds", type=int, default=rounds, choices=range(2, 100), metavar="N")
    parser.add_argument("--only", default="", help="the programs whose names hold this text")
    parser.add_argument("--save", type=Path, help="write the raw results here")
    parser.add_argument("--load", type=Path, help="show saved results, and run nothing")


def results_for(parser, arguments, names, measure):
    """`measure(programs)`, or the saved results."""
    programs = [name for name in names if arguments.only.lower() in name.lower()]
    if not programs:
        parser.error(f"no program's name holds {arguments.only!r}")
    results = json.loads(arguments.load.read_text()) if arguments.load else measure(programs)
    if arguments.save:
        arguments.save.write_text(json.dumps(results))
    return results
