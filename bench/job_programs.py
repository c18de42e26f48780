"""The programs that bench/job.py runs. The first argument names one."""

import json
import multiprocessing
import os
import sys
import time

if "--install" in sys.argv:
    import memory

    memory.init()
    memory.install()

import torch
from torch import nn

MiB = 1 << 20


def transformer():
    """A training step of some 40 ms, whose many small operators make recording cost the most."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(2000, 128), nn.TransformerEncoder(layer, 4), nn.Linear(128, 2000)
    )
    optimizer, tokens = torch.optim.Adam(model.parameters()), torch.randint(2000, (8, 64))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    return model, optimizer, step


def tiny_tensors():
    x = torch.ones(8)
    for _ in range(20_000):
        x = x * x


def python_objects():
    rows = [{"id": n, "name": f"row {n}", "pair": (n, n / 3), "list": [n]} for n in range(60_000)]
    return sorted(rows, key=lambda row: row["name"])


def take_turns(work):
    """For each line on standard input, the seconds that it takes."""
    work(), work()
    print(flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(5):
            work()
        print(time.perf_counter() - start, flush=True)


def hundred_million_events():
    """Tiny tensors, with one short peak early on and a slow leak."""
    import memory

    x, kept, longest, clock = torch.ones(8), [], 0, time.perf_counter
    for turn in range(500):
        if turn == 20:
            torch.empty(123_456_789, dtype=torch.uint8)
        kept.append(torch.empty(1000))
        last = clock()
        for _ in range(100_000):
            x = x * x
            longest, last = max(longest, (now := clock()) - last), now
    print(flush=True), input()  # while `top` is measured
    peak = memory.stat_peak("allocated", "cpu")
    print(json.dumps({"stall": longest, "peak": peak, "ended": time.monotonic()}), flush=True)


def endless_training():
    step = transformer()[2]
    loader = torch.utils.data.DataLoader(range(10**9), 8, num_workers=2)
    for turn, _ in enumerate(loader):
        step()
        if turn == 10:
            print(flush=True)


def clock():
    held = []
    while True:
        held.append(torch.ones(4 * MiB, dtype=torch.uint8))
        print(time.monotonic(), flush=True)
        time.sleep(0.01)


def three_steps():
    step = transformer()[2]
    for _ in range(3):
        step()
    return step


def under_memtracker():
    from torch.distributed._tools.mem_tracker import MemTracker

    (model, optimizer, step), tracker = transformer(), MemTracker()
    step()
    tracker.track_external(model, optimizer)
    with tracker:
        step()
    weights = [each.nbytes for each in model.parameters()]
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]
    state = 2 * sum(weights) + 4 * len(weights)
    print(
        json.dumps(
            {"parameters": sum(weights), "optimizer": state, "activations": peak["Activation"]}
        )
    )


def hold(barrier):
    held = torch.ones(100 * MiB, dtype=torch.uint8), bytes(30 * MiB).replace(b"\0", b"1")
    barrier.wait(), barrier.wait()
    return held


def grow(barrier):
    """Tensors of 1 to 32 MiB and their temporaries, until one is refused."""
    torch.set_num_threads(1)
    held, sizes = [], torch.Generator().manual_seed(os.getpid())
    barrier.wait()
    try:
        while True:
            held.append(torch.ones(int(torch.randint(MiB // 4, 8 * MiB, (), generator=sizes))) * 2)
    except torch.OutOfMemoryError:
        print("refused", flush=True)
    barrier.wait()


def in_four_processes(work, way):
    """It says when all are ready, and ends at a line on standard input."""
    import memory

    torch.set_num_threads(1)  # OpenMP hangs in a forked child whose parent has used its threads
    context = multiprocessing.get_context(way)
    inherited = torch.ones(200 * MiB, dtype=torch.uint8)
    barrier = context.Barrier(4, timeout=120)
    children = [context.Process(target=work, args=[barrier]) for _ in range(3)]
    for child in children:
        child.start()
    if work is grow:
        grow(barrier)
    else:
        barrier.wait()
        print(memory.job_stats().resident, flush=True)
        input(), barrier.wait()
    for child in children:
        child.join()
    return inherited


PROGRAMS = {
    "training": lambda: take_turns(transformer()[2]),
    "tiny": lambda: take_turns(tiny_tensors),
    "objects": lambda: take_turns(python_objects),
    "hundred-million": hundred_million_events,
    "endless": endless_training,
    "clock": clock,
    "steps": three_steps,
    "memtracker": under_memtracker,
    "hold": lambda: in_four_processes(hold, sys.argv[2]),
    "grow": lambda: in_four_processes(grow, sys.argv[2]),
}

if __name__ == "__main__":
    held = PROGRAMS[sys.argv[1]]()
