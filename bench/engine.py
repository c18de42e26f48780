"""What an inference engine asks of pages: a sparse arena under load, its calls, and refusals."""

import argparse
import ctypes
import mmap
import random
import sys
from collections import deque

from rounds import marked, show_table
from timing import Row, show, timer

import memory

KiB, MiB = 1 << 10, 1 << 20
TOKEN_BYTES, CONTEXT = 36 * KiB, 4096  # those of a token in distilgpt2
REQUESTS, TURNS = 10_000, 41


def arrivals(rng):
    """Lists of (prompt, answer) lengths, one for each step. One step in 500 brings a burst."""
    made = 0
    while made < REQUESTS:
        count = min(300 if rng.random() < 0.002 else rng.random() < 0.2, REQUESTS - made)
        made += count
        lengths = [(rng.lognormvariate(5.5, 1), rng.lognormvariate(4.5, 0.8)) for _ in range(count)]
        yield [
            (min(int(p) + 1, CONTEXT * 3 // 4), min(int(a) + 1, CONTEXT // 4)) for p, a in lengths
        ]


def serve(place, budget):
    """The worst excess of committed bytes, what is left, and how many ran while others waited.

    A request is admitted if all that it will need fits beside what the others will need, so none is
    ever preempted. The pages are committed as the tokens come, and are not written.
    """
    memory.tag("arena", limit=budget)
    slot_bytes, slots = CONTEXT * TOKEN_BYTES, list(range(1024))
    arena = memory.Buffer(place, len(slots) * slot_bytes, sparse=True, tag="arena")
    page, coming = arena.page_size, arrivals(random.Random(0))
    waiting, running, promised, worst, at_once = deque(), {}, 0, 0.0, []

    def pages(tokens):
        return -(-tokens * TOKEN_BYTES // page) * page

    while (new := next(coming, None)) is not None or waiting or running:
        waiting += new or ()
        while waiting and slots and promised + pages(sum(waiting[0])) <= budget:
            prompt, answer = waiting.popleft()
            running[slots.pop()] = [prompt, prompt + answer]
            promised += pages(prompt + answer)
        for slot, request in running.items():
            request[0] += 1
            arena.commit(slot * slot_bytes, pages(request[0]), reclaim=False)
        if live := sum(tokens for tokens, _ in running.values()) * TOKEN_BYTES:
            held = memory.stat_current("reserved", place)
            worst = max(worst, (held - len(running) * page) / live)
        at_once += [len(running)] * bool(waiting)
        for slot in [slot for slot, (tokens, end) in running.items() if tokens == end]:
            arena.decommit(slot * slot_bytes, slot_bytes)
            promised -= pages(running.pop(slot)[1])
            slots.append(slot)
    return worst, memory.stat_current("reserved", place), sum(at_once) / len(at_once)


def arena_rows(place):
    memory.release(place)
    budget = 8 * CONTEXT * TOKEN_BYTES
    worst, left, at_once = serve(place, budget)
    yield (
        f"Bytes held over the live tokens', less a page for each request, on {place}",
        marked(f"{worst:.3f}", worst <= 1.1),
        "≤ 1.1",
    )
    yield "Bytes held when idle", marked(left, not left), "0"
    yield (
        "Requests at once, over the 8 that full slots allow",
        marked(f"{at_once / 8:.1f}", at_once >= 24),
        "≥ 3",
    )


def compare(work, ours, peer, theirs, names, target):
    timers, times = (
        [timer(each, names, setup="import gc; gc.enable()") for each in (ours, theirs)],
        ([], []),
    )
    for turn in range(2 * TURNS):
        side = (turn + turn // 2) % 2
        times[side].append(timers[side]())
    return Row(work, times[0], peer, times[1], target)


def commit_rows():
    """The peer opens its pages, and then closes and drops them, as we do."""
    libc = ctypes.CDLL(None)
    libc.mprotect.argtypes = libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    arena, bare = (memory.Buffer("cpu", 64 * MiB, sparse=True) for _ in "ab")
    bare.commit(0, MiB)
    names = {"arena": arena, "size": 2 * MiB, "offset": 8 * MiB, "at": bare.ptr + 8 * MiB}
    names |= {"mprotect": libc.mprotect, "madvise": libc.madvise, "memset": ctypes.memset}
    names |= {"own": arena.ptr + 8 * MiB, "RW": mmap.PROT_READ | mmap.PROT_WRITE}
    names |= {"DROP": mmap.MADV_DONTNEED, "READ": mmap.PROT_READ}
    ours = "arena.commit(offset, size); {}arena.decommit(offset, size)"
    theirs = "mprotect(at, size, RW); {}madvise(at, size, DROP); mprotect(at, size, READ)"
    peer = "mprotect and madvise"
    yield compare("commit and decommit 2 MiB", ours.format(""), peer, theirs.format(""), names, 1.5)
    ours, theirs = ours.format("memset(own, 1, size); "), theirs.format("memset(at, 1, size); ")
    yield compare("The same, written in between", ours, peer, theirs, names, None)


def refusal_rows():
    _objects = [[] for _ in range(1_000_000)]
    memory.tag("tenant", limit=MiB)
    full = memory.Buffer("cpu", 4 * MiB, sparse=True, tag="tenant")
    full.commit(0, MiB)
    memory.alloc("cpu", 256)
    names = {"memory": memory, "full": full, "MiB": MiB}
    refused = "try: {}\nexcept MemoryError: pass"
    for work, call, target in (
        ("alloc", "memory.alloc('cpu', 256, tag='tenant', reclaim=False)", 20),
        ("commit", "full.commit(MiB, MiB, reclaim=False)", 20),
    ):
        peer = "memory.alloc('cpu', 256)"
        yield compare(
            f"A refused {work}", refused.format(call), "A successful alloc", peer, names, target
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--place", default="cpu", help="the arena's")
    memory.init()
    table = list(arena_rows(parser.parse_args().place))
    show_table((f"{REQUESTS:,} requests", "Result", "Target"), table)
    rows = [*commit_rows(), *refusal_rows()]
    show(rows)
    return any(row.missed for row in rows) or any("MISSED" in row[1] for row in table)


if __name__ == "__main__":
    sys.exit(main())
