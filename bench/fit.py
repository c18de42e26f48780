"""Jobs that do not fit: the place `disk`, `--spill`, and one copy of a dataset."""

import argparse
import concurrent.futures
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rounds import marked, show_table
from timing import Row, show, timer

import memory

HERE = Path(__file__).parent
TESTS = HERE.parent / "tests/container"
sys.path.append(str(TESTS))
MiB = 1 << 20
PROGRAMS = HERE / "fit_programs.py"
SHIMS = HERE.parent / "build/guest-shims"
RUN = [Path(sys.executable).with_name("device-memory"), "run"]
CONTAINERS = {"embeddings": 300, "weights": 512, "adam": 512}  # MiB


def in_turns(rounds, *timers):
    times = [[] for _ in timers]
    for number in range(rounds + 2):
        for position in random.sample(range(len(timers)), len(timers)):
            seconds = timers[position]()
            times[position] += [seconds] * (number >= 2)
    return times


def items(folder):
    from fit_programs import records

    shared = memory.SharedList(records(1_000_000))
    order = random.Random(0).sample(range(len(shared)), 20_000)
    names = {"shared": shared, "order": order, "loads": pickle.loads}
    names["pickles"] = [pickle.dumps(each, 5) for each in records(1_000_000)]
    ours = timer("for index in order: shared[index]", names)
    peer = timer("for index in order: loads(pickles[index])", names)
    ours, peer = ([each / len(order) for each in times] for times in in_turns(61, ours, peer))
    yield Row("Reading an item", ours, "pickle.loads", peer, 1.2)


def filling(folder):
    def ours(nbytes):
        np.frombuffer(memory.alloc("disk", nbytes).view(), np.uint8)[:] = 1

    def peer(nbytes):
        with tempfile.TemporaryFile(dir=folder) as file:
            np.memmap(file, np.uint8, "w+", shape=nbytes)[:] = 1

    def afresh(nbytes):
        ours(nbytes)
        memory.release("disk")

    for size in (1, 64):
        names = {"nbytes": size * MiB}
        timers = [timer("work(nbytes)", names | {"work": each}) for each in (ours, peer)]
        times = in_turns(21, *timers)
        yield Row(f"Allocate, fill and drop {size} MiB", times[0], "numpy.memmap", times[1], 1)
        times = in_turns(21, timer("work(nbytes)", names | {"work": afresh}), timers[1])
        yield Row(f"{size} MiB, with release() each time", times[0], "numpy.memmap", times[1], None)


def decoding(folder):
    import accelerate
    import torch
    from transformers import AutoModelForCausalLM

    models = [AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2") for _ in range(3)]
    held = memory.move(models[0], "disk")
    for each in models[1].parameters():
        each.data = each.data.clone()  # off the checkpoint's file
    accelerate.disk_offload(models[2], Path(folder, "offload"), torch.device("cpu"))
    prompt, tokens = torch.arange(100, 116)[None], set()

    def decode(model):
        began = time.perf_counter()
        made = model.generate(prompt, min_new_tokens=8, max_new_tokens=8, pad_token_id=0)
        tokens.add(tuple(made[0].tolist()))
        return (time.perf_counter() - began) / 8

    on_disk, in_ram, offloaded = in_turns(21, *(lambda each=each: decode(each) for each in models))
    assert len(tokens) == 1 and held.nbytes
    yield Row("A token of distilgpt2 on disk", on_disk, "RAM", in_ram, 1.1)
    yield Row("A token of distilgpt2 on disk", on_disk, "disk_offload", offloaded, 0.25)


def fitting(folder):
    """Two jobs take turns. Past half the limit, each large block's site is followed."""

    def start(*options):
        argv = [*RUN, *options, PROGRAMS, "train"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(argv, text=True, **pipes)

    def turn(job):
        print(file=job.stdin, flush=True)
        return float(job.stdout.readline())

    summary, limit = Path(folder, "summary.json"), "90%"
    for _ in range(2):
        options = f"--job-limit={limit}", "--summary"
        spilling = *options, summary, "--spill", folder
        with start(*spilling) as ours, start(*options, Path(folder, "peer.json")) as peer:
            times = in_turns(151, lambda: turn(ours), lambda: turn(peer))
        job = json.loads(summary.read_text())
        total = job["spill"]["total"]
        work = f"A training step at {job['peak'] / job['limit']:.0%} of the limit, {total} B out"
        yield Row(marked(work, total == 0), times[0], "No --spill", times[1], 1.02)
        limit = job["peak"] * 10 // 7


def dataset(rounds=3):
    def job_pss(kind):
        launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        argv = [sys.executable, *launch, PROGRAMS, "read", kind]
        return json.loads(subprocess.check_output(argv, stderr=subprocess.DEVNULL))

    shares = {kind: [] for kind in ("SharedList", "list", "pyarrow", "pyarrow, mapped")}
    for _ in range(rounds):
        without = job_pss("none")["pss"]
        found = {kind: job_pss(kind) for kind in shares}
        for kind, each in shares.items():
            each.append((found[kind]["pss"] - without) / MiB)
    packed = found["SharedList"]["packed"] / MiB
    for kind, each in shares.items():
        share = np.median(each)
        is_met = kind != "SharedList" or share / packed <= 1.1
        spread = f"{share:.0f} ({min(each):.0f} to {max(each):.0f})"
        yield kind, spread, marked(f"{share / packed:.2f}", is_met)


def in_guest(version, names):
    """What does not fit is the live bytes, less the whole container."""
    from guest import Guest

    rows = []
    with Guest(version) as guest:
        for name in names:
            size = CONTAINERS[name] * MiB
            argv = [TESTS / "outgrow.py", name, str(3 * size // MiB)]
            ample = json.loads(subprocess.check_output([sys.executable, *argv]))["result"]
            env = {"COUNT_DISK": 1, "DEVICE_MEMORY_CACHE_DIR": SHIMS}
            done = guest.run([*RUN, "--spill=/scratch", *argv], size, env=env, timeout=1800)
            found = json.loads(done.stdout) if done.returncode == 0 else {"result": "failed"}
            print(done.stderr, file=sys.stderr)
            is_same = found["result"] == ample and not done.oom_kills
            cells = [version, name, marked("the same" if is_same else found["result"], is_same)]
            excess = found.get("live", 0) - size
            for phase, way, over, most in (
                ("fill", "written", excess, 1.25),
                ("pass", "read", excess, 1.25),
                ("pass", "written", found.get("temporaries"), 0.05),
            ):
                ratio = found[phase][way] / over if phase in found else None
                cells.append("" if ratio is None else marked(f"{ratio:.3f}", ratio <= most))
            rows.append(cells)
    return rows


def guests(names):
    code = "import memory; memory.init(); memory.install(loaders=True); memory.empty('shared', 1)"
    env = os.environ | {"DEVICE_MEMORY_CACHE_DIR": str(SHIMS)}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)  # the guest would take long
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return [row for rows in threads.map(in_guest, (1, 2), [names] * 2) for row in rows]


def main():
    timed = {each.__name__: each for each in (items, filling, decoding, fitting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*timed, "dataset", *CONTAINERS])
    wanted = parser.parse_args().only or [*timed, "dataset", *CONTAINERS]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        memory.init(disk_dir=folder)
        rows = [row for name in wanted if name in timed for row in timed[name](folder)]
    show(rows)
    cells = [[row.work] for row in rows]
    if "dataset" in wanted:
        cells += (table := list(dataset()))
        show_table(("Dataset", "Its share of the job's PSS, MiB", "Over one packed copy"), table)
    if names := [name for name in wanted if name in CONTAINERS]:
        cells += (table := guests(names))
        traffic = ("Written to fill", "Read in a pass", "Written, of the temporaries")
        show_table(("cgroup", "Program", "Result", *traffic), table)
    return any(row.missed for row in rows) or "MISSED" in str(cells)


if __name__ == "__main__":
    sys.exit(main())
