"""Mixed operations on 8 threads under each strategy, beside purges, limit changes and forks.

Each thread's choices are seeded. Their interleaving is the system's.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import mmap
import os
import random
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import torch
from helpers import GiB, KiB, MiB, allocated, reserved, verify_pools

import device_contexts
import memory

THREADS, PLACES = 8, ("cpu", "pinned", "sim:0")
PAGE = mmap.PAGESIZE
EDGE = 64  # the bytes at each end of a block that carry its pattern; small ones are filled whole


class Marked:
    """Memory from any source, with a pattern of its own."""

    def __init__(self, holder, rng):
        self.holder = holder
        self.edge = holder.nbytes if holder.nbytes <= 4 * KiB else EDGE
        self.pattern = rng.randbytes(self.edge)
        with self.bytes() as view:
            view[: self.edge] = view[holder.nbytes - self.edge :] = self.pattern

    def bytes(self):
        if isinstance(self.holder, torch.Tensor):
            return memoryview(self.holder.numpy())
        return memoryview(self.holder.view() if self.is_ours() else self.holder)

    def is_ours(self):
        return isinstance(self.holder, memory.Allocation)

    def check(self):
        with self.bytes() as view:
            assert view[: self.edge] == view[len(view) - self.edge :] == self.pattern, self.holder


class Worker:
    def __init__(self, seed, passed_on):
        self.rng, self.passed_on, self.live = random.Random(seed), passed_on, []
        self.stream = device_contexts.get("sim:0").new_stream()
        self.done = self.refused = 0
        self.tag, self.marks = f"worker {seed}", {}  # of the arenas' pages, by place and offset
        self.arenas = [
            memory.Buffer(place, 64 * PAGE, sparse=True, tag=self.tag) for place in ("cpu", "sim:0")
        ]

    def run(self, count):
        operations = (
            self.allocate,
            self.free,
            self.pass_on,
            self.copy,
            self.grow,
            self.sleep,
            self.queue,
            self.shrink,
            self.page,
        )
        weights = (430, 430, 80, 25, 30, 4, 1, 10, 15)
        while self.done < count:
            for operation in self.rng.choices(operations, weights, k=min(1000, count - self.done)):
                self.done += 1
                try:
                    (operation if 0 < len(self.live) < 200 else self.rebalance)()
                except (MemoryError, torch.OutOfMemoryError):
                    self.refused += 1
        while self.live:
            self.free()
        self.arenas.clear()
        self.marks.clear()

    def rebalance(self):
        (self.free if self.live else self.allocate)()

    def size(self):
        return int(2 ** self.rng.uniform(0, 22 if self.rng.random() < 0.02 else 15)) - 1

    def allocate(self):
        place, nbytes, way = self.rng.choice(PLACES), self.size(), self.rng.randrange(16)
        if way == 0:
            holder = torch.empty(nbytes, dtype=torch.uint8)
        elif way == 1:
            holder = np.empty(nbytes, np.uint8)
        elif way == 2:
            holder = memory.Buffer(place, nbytes, tag="stress")
        elif way == 4 and place != "pinned":
            holder = memory.Buffer(place, nbytes, tag="stress", max_nbytes=GiB)
        elif way == 5:
            holder = np.zeros(nbytes, np.uint8)
            assert not holder.any()
        elif way == 3:
            holder = memory.alloc(place, nbytes).tensor(torch.uint8)
        else:
            holder = memory.alloc(place, nbytes)
        self.live.append(Marked(holder, self.rng))

    def pick(self):
        (marked := self.live.pop(self.rng.randrange(len(self.live)))).check()
        return marked

    def free(self):
        self.pick()

    def pass_on(self):
        self.passed_on.append(self.pick())
        with contextlib.suppress(IndexError):
            if len(self.passed_on) > THREADS:
                self.live.append(self.passed_on.popleft())

    def copy(self, place="cpu", stream=None):
        marked = self.pick()
        if stream is None and not memory.place_of(marked.holder).is_host:
            return  # `queue` covers those, and waiting for a thread takes a thousand operations
        target = memory.alloc(place, marked.holder.nbytes)
        event = memory.copy(target, marked.holder, stream=stream)
        marked.holder = target  # which drops the source, perhaps before it was read
        if event is not None:
            self.allocate()
            event.synchronize()
        self.live.append(marked)

    def queue(self):
        self.copy("sim:0", self.stream)

    def grow(self):
        """One step in ten is large enough for pages to be moved. A refusal must lose nothing."""
        self.live.append(marked := self.pick())
        more = self.size() if self.rng.random() < 0.9 else self.rng.randrange(8 * MiB)
        if isinstance(marked.holder, memory.Buffer):
            marked.holder.reserve(marked.holder.capacity + more)
        elif isinstance(marked.holder, np.ndarray):
            nbytes = marked.holder.nbytes
            marked.holder.resize(nbytes + more, refcheck=False)
            marked.holder.resize(nbytes, refcheck=False)

    def shrink(self):
        self.live.append(marked := self.pick())
        if isinstance(marked.holder, memory.Buffer):
            marked.holder.shrink_to_fit()

    def page(self):
        """A page of an arena comes or goes, or all of them sleep. A refused wake is tried again."""
        memory.wake(self.tag)
        arena, offset = self.rng.choice(self.arenas), self.rng.randrange(64) * PAGE
        if (marked := self.marks.pop((arena.place, offset), None)) is not None:
            marked.check()
            arena.decommit(offset, PAGE)
        elif self.rng.random() < 0.02:
            memory.sleep(self.tag, to="pinned")
        else:
            arena.commit(offset, PAGE, reclaim=self.rng.random() < 0.5)
            self.marks[arena.place, offset] = Marked(arena.tensor(None, PAGE, offset), self.rng)

    def sleep(self):
        able = [at for at, each in enumerate(self.live) if getattr(each.holder, "max_nbytes", None)]
        if able:
            marked = self.live.pop(self.rng.choice(able))
            marked.check()
            keep = not marked.holder.place.is_host
            marked.holder.sleep(keep)
            marked.holder.wake()  # if this is refused, it is dropped asleep
            self.live.append(marked if keep else Marked(marked.holder, self.rng))


def interfere(rng, stop):
    while not stop.wait(0.02):
        place = rng.choice(PLACES)
        if rng.random() < 0.5:  # or else the purger and the limit have to do it
            memory.release(place)
        memory.set_limit(place, rng.choice((None, None, allocated(place) + 2 * MiB)))
        stats = memory.stats(place)
        assert stats.allocated <= stats.reserved, stats
        verify_pools()


def fork(kept):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0, "a forked child failed"
        return kept.check()
    try:
        kept.check()
        for place in PLACES:
            memory.set_limit(place, None)
        worker = Worker(os.getpid(), collections.deque())
        worker.run(300)
        Marked(kept.holder, worker.rng)  # the parent must not see this
        memory.release()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def stress(strategy, operations, forks, seed):
    memory.init(strategy=strategy, sim_devices=1, idle_seconds=0.05)
    if strategy == "pool":
        memory.install()
    rng, passed_on, stop = random.Random(seed), collections.deque(), threading.Event()
    kept = Marked(memory.alloc("pinned", 1000), rng)
    workers = [Worker(rng.random(), passed_on) for _ in range(THREADS)]
    each = -(-operations // THREADS)
    threads = [threading.Thread(target=worker.run, args=(each,)) for worker in workers]
    other = threading.Thread(target=interfere, args=(rng, stop))
    for thread in (*threads, other):
        thread.start()
    for number in range(forks):  # spread over the run
        while sum(worker.done for worker in workers) < operations * number // forks:
            time.sleep(0.01)
        fork(kept)
    for thread in threads:
        thread.join()
    stop.set()
    other.join()

    del kept
    passed_on.clear()
    device_contexts.get("sim:0").synchronize()
    gc.collect()
    memory.release()
    for place in PLACES:
        stats = memory.stats(place)
        assert (allocated(place), reserved(place), stats.allocations) == (0, 0, stats.frees), stats
        assert not any(tag.current for tag in memory.tag_stats(place).values())
    assert memory.get_backend("sim").pinned == {}
    memory.shutdown()
    return sum(worker.done for worker in workers), sum(worker.refused for worker in workers)


def fail(report):
    traceback.print_exception(report.exc_value)
    os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=10_000_000)
    parser.add_argument("--forks", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    threading.excepthook = sys.unraisablehook = fail
    warnings.filterwarnings("ignore", ".*multi-threaded")
    sys.setswitchinterval(1e-4)
    torch.set_num_threads(1)
    gc.freeze()  # every refusal collects
    for number, strategy in enumerate(("pool", "direct", "torch")):
        operations, forks = ((n + number) // 3 for n in (arguments.operations, arguments.forks))
        faulthandler.dump_traceback_later(120 + operations / 2000, exit=True)  # a hang
        start = time.monotonic()
        done, refused = stress(strategy, operations, forks, arguments.seed)
        print(
            f"{strategy}: {done:,} operations, {refused:,} refusals and {forks} forks in "
            f"{time.monotonic() - start:.0f} s; all counters are back at 0",
            flush=True,
        )


if __name__ == "__main__":
    main()
