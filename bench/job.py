"""How true the job's figures are, and what `run`, its recorder and the report cost."""

import argparse
import collections
import compileall
import json
import os
import random
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from rounds import marked, paired, show_table

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
from browser import browser  # noqa: E402
from outside import UNRECLAIMABLE, descendants, is_keeper, summed  # noqa: E402

MiB = 1 << 20
PROGRAM, PYTHON = HERE / "job_programs.py", sys.executable
MEMORY = [Path(PYTHON).with_name("device-memory")]
WAYS = {
    "install": ([PYTHON], ["--install"]),
    "run": ([*MEMORY, "run"], []),
    "record": ([*MEMORY, "run", "--record", "turns.pickle"], []),
    "plain": ([PYTHON], []),
    "memray": ([PYTHON, "-m", "memray", "run", "-q", "-f", "-o", "turns.bin"], []),
}
# Only so does memray see the objects that we sample.
WITH_OBJECTS = {
    "memray with objects": ([*WAYS["memray"][0][:-1], "o.bin", "--trace-python-allocators"], [])
}


def start(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([*map(str, command)], text=True, start_new_session=True, **pipes)


def to_the_end(*command):
    """Its output, its seconds and its peak RSS."""
    began, process = time.perf_counter(), start(*command)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return output, time.perf_counter() - began, usage.ru_maxrss << 10


def span(values, form):
    return f"{min(values):{form}} to {max(values):{form}}"


def resident(rounds):
    ratios = []
    for way in ("fork", "spawn") * min(rounds, 3):
        job = start(*MEMORY, "run", PROGRAM, "hold", way)
        ratios.append(int(job.stdout.readline()) / summed(descendants(job.pid), ["Pss"]))
        job.communicate("\n")
    met = all(abs(each - 1) <= 0.05 for each in ratios)
    yield (
        "The job's resident, over PSS summed from outside",
        marked(span(ratios, ".3f"), met),
        "0.95 to 1.05",
    )


def limit(rounds, nbytes=2048 * MiB):
    peaks, refusals = [], []
    for way in ("fork", "spawn") * min(rounds, 3):
        job, seen, first = (
            start(*MEMORY, "run", "--job-limit", nbytes, PROGRAM, "grow", way),
            [],
            None,
        )
        while job.poll() is None:
            refused = select.select([job.stdout], [], [], 0.002)[0]
            pids = descendants(job.pid)
            # Twice, since a new fork's shares are counted twice for a moment.
            seen.append(min(summed(pids, UNRECLAIMABLE) for _ in range(2)) / nbytes)
            first = first or (refused and max(seen[-2:]))
        peaks.append(max(seen)), refusals.append(first)
    yield (
        "Peak unreclaimable memory, over the limit",
        marked(span(peaks, ".3f"), max(peaks) <= 1.1),
        "≤ 1.1",
    )
    yield (
        "The same at the first refusal",
        marked(span(refusals, ".3f"), min(refusals) >= 0.9),
        "≥ 0.9",
    )


def roles(rounds):
    known = json.loads(to_the_end(PYTHON, PROGRAM, "memtracker")[0])
    to_the_end(*MEMORY, "run", "--record", "roles.pickle", PROGRAM, "steps")
    (cpu,) = json.loads(to_the_end(*MEMORY, "report", "roles.pickle", "--json")[0])
    peak, end = (
        {row["name"]: row["bytes"] for row in cpu[key]["by_role"]}
        for key in ("peak", "never_freed")
    )
    off = [peak[name] - known[name] for name in ("parameters", "optimizer")]
    off.append(end["gradients"] - known["parameters"])
    yield "Bytes off: parameters, Adam's state, gradients", marked(off, not any(off)), "0"
    ratio = peak["activations"] / known["activations"]
    yield (
        "Activations, over MemTracker's",
        marked(f"{ratio:.3f}", abs(ratio - 1) <= 0.02),
        "0.98 to 1.02",
    )


def take_turns(program, rng, ways, turns=8):
    """A process for each way. All but one are stopped, so no thread of one costs another time."""
    processes, figures = {}, {way: {"seconds": 0} for way in ways}

    def timed(way, action):
        began = time.perf_counter()
        result = action()
        figures[way]["whole"] = figures[way].get("whole", 0) + time.perf_counter() - began
        return result

    for way, (before, after) in ways.items():
        process = processes[way] = start(*before, PROGRAM, program, *after)
        timed(way, process.stdout.readline)
        os.killpg(process.pid, signal.SIGSTOP)
    for way in [way for _ in range(turns) for way in rng.sample(list(ways), len(ways))]:
        os.killpg(processes[way].pid, signal.SIGCONT)
        print(file=processes[way].stdin, flush=True)
        figures[way]["seconds"] += float(timed(way, processes[way].stdout.readline))
        os.killpg(processes[way].pid, signal.SIGSTOP)
    for way, process in processes.items():
        os.killpg(process.pid, signal.SIGCONT)
        timed(way, process.communicate)
    return figures


def overhead(rounds, program, work, most):
    rng = random.Random(0)
    more = WITH_OBJECTS if program == "objects" else {}
    done = [take_turns(program, rng, WAYS | more) for _ in range(rounds)]
    runs = {program: {way: [each[way] for each in done] for way in WAYS | more}}
    for above, below, target in [
        ("run", "install", 1.02),
        ("record", "install", most),
        ("record", "memray", 1),
        *(("record", way, 1) for way in more),
        ("memray", "plain", None),
    ]:
        ratio, whole = (paired(runs, [program], f, above, below) for f in ("seconds", "whole"))
        text = marked(ratio, target is None or ratio.estimate <= target)
        yield (
            f"{work}: {above} over {below}",
            f"{text}; start to exit {whole}",
            f"≤ {target}" if target else "",
        )


def training(rounds):
    return overhead(rounds, "training", "A training step", 1.05)


def tiny(rounds):
    return overhead(rounds, "tiny", "Tiny tensors", 1.5)


def objects(rounds):
    return overhead(rounds, "objects", "Python objects", 1.25)


def judged(name, values, form, most):
    return name, marked(span(values, form), max(values) < most), f"< {most}"


def start_up(rounds):
    commands = {"plain": ["true"], "run": [*MEMORY, "run", "true"]}
    more = [
        to_the_end(*commands["run"])[1] - to_the_end(*commands["plain"])[1]
        for _ in range(5 * rounds)
    ]
    mean, error = statistics.mean(more), 2 * statistics.stdev(more) / len(more) ** 0.5
    text = f"{mean:.3f} ({mean - error:.3f} to {mean + error:.3f})"
    yield "`run true` over `true`, seconds more", marked(text, mean < 0.15), "< 0.15"


def supervisor(rounds, seconds=10):
    """With its keeper, beside a job of three processes that trains."""
    for name, options in (
        ("The supervisor", ["--job-limit", "8GiB", "--summary", "s.json"]),
        ("The same with --record", ["--record", "s.pickle"]),
    ):
        sizes, shares = [], []
        for _ in range(min(rounds, 3)):
            job = start(*MEMORY, "run", *options, PROGRAM, "endless")
            job.stdout.readline()
            run = psutil.Process(job.pid)
            ours = [run, *filter(is_keeper, run.children())]
            before = sum(sum(each.cpu_times()[:2]) for each in ours)
            time.sleep(seconds)
            shares.append(
                100 * (sum(sum(each.cpu_times()[:2]) for each in ours) - before) / seconds
            )
            sizes.append(sum(each.memory_full_info().pss for each in ours) / MiB)
            os.killpg(job.pid, signal.SIGKILL), job.communicate()
        yield judged(f"{name}: PSS, MiB", sizes, ".1f", 30)
        if "--record" in options:
            yield f"{name}: % of a core", span(shares, ".1f"), ""
        else:
            yield judged(f"{name}: % of a core", shares, ".1f", 1)


def kill(rounds):
    """The program allocates 4 MiB every 10 ms, and says when, until all processes are killed."""
    lost, rng = {"trace": [], "summary": []}, random.Random(0)
    for _ in range(2 * rounds):
        job = start(*MEMORY, "run", "--record", "k.pickle", "--summary", "k.json", PROGRAM, "clock")
        times = [float(job.stdout.readline())]
        time.sleep(rng.uniform(0.3, 0.6))
        os.killpg(job.pid, signal.SIGKILL)
        killed = time.monotonic()
        times += map(float, job.stdout.read().split())
        job.communicate()
        (cpu,) = json.loads(to_the_end(*MEMORY, "report", "k.pickle", "--json")[0])
        last = json.loads(Path("k.json").read_text())["last"]["processes"][0]
        for key, nbytes in (("trace", cpu["peak"]["bytes"]), ("summary", last["allocated"])):
            first_missing = times[nbytes // (4 * MiB) :][:1]
            lost[key].append(killed - first_missing[0] if first_missing else 0)
    for key, values in lost.items():
        yield judged(f"Seconds that a kill of all loses of the {key}", values, ".3f", 0.1)


def long_recording(rounds):
    trace, page = Path("long.pickle"), Path("long.html").absolute()
    figures = collections.defaultdict(list)
    for _ in range(max(rounds // 4, 1)):
        job = start(*MEMORY, "run", "--record", trace, PROGRAM, "hundred-million")
        largest = highest = 0
        while not select.select([job.stdout], [], [], 0.1)[0]:
            largest = max(largest, trace.stat().st_size if trace.exists() else 0)
            highest = max(highest, psutil.Process(job.pid).memory_info().rss)
        job.stdout.readline()
        for key, value in zip(("first", "share"), under_top(trace), strict=True):
            figures[key].append(value)
        print(file=job.stdin, flush=True)
        said = json.loads(job.stdout.readline())
        job.communicate()
        figures["exit"].append(time.monotonic() - said["ended"])
        figures["stall"].append(said["stall"] * 1e3)
        figures["file"].append(max(largest, trace.stat().st_size) / 1e6)
        figures["supervisor"].append(highest / MiB)
        text, seconds, peak = to_the_end(*MEMORY, "report", trace, "--html", page, "--json")
        (cpu,) = json.loads(text)
        figures["off"].append(abs(cpu["peak"]["bytes"] - said["peak"]))
        assert cpu["events"] >= 10**8 and not cpu["warnings"] and len(cpu["growth"]) == 1, cpu
        figures["report"].append(seconds)
        figures["memory"].append(peak / (1024 * MiB))
        figures["page"].append(page.stat().st_size / 1e6)
        figures["open"].append(seconds_to_open(page))
    yield judged("100 million events: the file at its largest, MB", figures["file"], ".0f", 500)
    yield judged("Seconds from the program's last line to run's exit", figures["exit"], ".1f", 3)
    yield judged("Bytes by which the peak is off", figures["off"], "d", 1)
    yield "The supervisor's peak RSS meanwhile, MiB", span(figures["supervisor"], ".0f"), ""
    yield judged("The program's longest stall, ms", figures["stall"], ".1f", 10)
    yield judged("Seconds to top's first screen by then", figures["first"], ".2f", 2)
    yield judged("top's % of a core", figures["share"], ".1f", 5)
    yield judged("report --html on them, seconds", figures["report"], ".1f", 30)
    yield judged("Its GiB", figures["memory"], ".2f", 1.5)
    yield judged("The page, MB", figures["page"], ".1f", 10)
    yield judged("Seconds to open it", figures["open"], ".1f", 3)


def under_top(trace, seconds=15):
    """In a terminal: the seconds to its first screen, and its % of a core from then on."""
    ours, its = os.openpty()
    began, shown = time.perf_counter(), b""
    top = psutil.Popen([*MEMORY, "top", trace], stdout=its, env=os.environ | {"TERM": "xterm"})
    while b"Process" not in shown:
        shown += os.read(ours, 1 << 16)
    first, before = time.perf_counter(), sum(top.cpu_times()[:2])
    while time.perf_counter() < first + seconds:
        os.read(ours, 1 << 16)
    share = 100 * (sum(top.cpu_times()[:2]) - before) / (time.perf_counter() - first)
    top.kill(), top.wait()
    return first - began, share


def seconds_to_open(page):
    with browser() as driver:
        began = time.perf_counter()
        driver.get(page.as_uri())
        while not driver.execute_script("return document.body.dataset.ready"):
            time.sleep(0.02)
        return time.perf_counter() - began


def main():
    parts = (
        resident,
        limit,
        roles,
        start_up,
        supervisor,
        kill,
        training,
        tiny,
        objects,
        long_recording,
    )
    parts = {each.__name__: each for each in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, choices=range(2, 100), metavar="N")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        to_the_end(*MEMORY, "build-shim")
        compileall.compile_dir(HERE.parent / "memory", quiet=2)  # as pip does at an install
        compileall.compile_dir(HERE.parent / "_device_memory", quiet=2)
        rows = [row for name in arguments.only for row in parts[name](arguments.rounds)]
    show_table(["Measure", "Result", "Target"], rows)
    sys.exit(any("MISSED" in str(row[1]) for row in rows))


if __name__ == "__main__":
    main()
