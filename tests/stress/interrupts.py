"""Interrupts each kind of call at random moments, with an exception from a signal handler.

Every exception must reach the program, every scope must close, and no memory may be lost.
"""

import argparse
import faulthandler
import gc
import random
import signal
import sys
import time

import numpy as np
import torch
from helpers import MiB

import device_contexts
import memory
from memory.testing import inject_failure

# The last is what a free's own error handling could take for a driver's.
ERRORS = (KeyboardInterrupt, SystemExit, TimeoutError, ValueError)


def free_behind_a_stream():
    memory.record_stream(memory.alloc("sim", 4096), SIDE)


def free_with_a_callback():
    memory.alloc("cpu", 100).on_free(lambda: sum(range(20)))


def free_a_segment():
    memory.alloc("sim", 4 * MiB)
    memory.release("sim")


def free_an_exported_pinned_block():
    memory.alloc("pinned", 4096).tensor(torch.uint8)


def free_a_range():
    memory.Buffer("sim", 100, max_nbytes=MiB)


def change_pages():
    arena = memory.Buffer("sim", MiB, sparse=True, stream=SIDE)
    arena.commit(0, 8 * arena.page_size)
    SIDE.launch(int)
    arena.decommit(arena.page_size, arena.page_size)


def sleep_and_wake():
    """However it is cut short, the contents are there after a wake."""
    cache = memory.Buffer("sim", 3, max_nbytes=MiB)
    memory.copy(cache, b"abc")
    try:
        cache.sleep()
        cache.wake()
    finally:
        cache.wake()
        assert bytes(cache.view()) == b"abc"


def drop_a_stream():
    memory.alloc("sim", 100, stream=device_contexts.get("sim").new_stream())


def copy_and_wait():
    memory.copy(memory.alloc("sim", 64), bytes(64), stream=SIDE).synchronize()


def be_refused():
    try:
        with memory.tag("budget", limit=10):
            memory.alloc("sim", 100)
    except memory.OutOfMemoryError:
        pass


def entering(make):
    def work():
        with make():
            pass

    return work


def install():
    with memory.install():
        torch.empty(3), np.empty(3)


def install_for_loaders():
    with memory.install(loaders=True):
        pass


WORK = {
    **{
        each.__name__: each
        for each in (
            *(free_behind_a_stream, free_with_a_callback, free_a_segment, free_a_range),
            *(free_an_exported_pinned_block, drop_a_stream, copy_and_wait, be_refused),
            *(change_pages, sleep_and_wake, install, install_for_loaders),
        )
    },
    "tag": entering(lambda: memory.tag("step")),
    "measure": entering(lambda: memory.measure("cpu")),
    "record": entering(lambda: memory.record(max_events=10)),
    "stream": entering(lambda: SIDE),
    "context": entering(lambda: device_contexts.get("sim:1")),
    "use": entering(lambda: device_contexts.use("sim:1")),
    "activate": entering(lambda: device_contexts.DeviceDescriptor.of("sim:0").activate()),
    "override": entering(lambda: memory.MemoryUtils.instance().override(get_limit=lambda _: 1)),
    "inject_failure": entering(lambda: inject_failure("info")),
}
if sys.version_info >= (3, 14):  # handlers run between install() and `with`, as docs/safety.md says
    del WORK["install"], WORK["install_for_loaders"]


def assert_no_scope_is_open():
    before = memory.stat_current("allocated", "cpu")
    held = torch.empty(100), np.empty(100), memory.alloc("cpu", 7)
    assert memory.stat_current("allocated", "cpu") - before == held[2].nbytes, "install"
    assert not any(tag.current for tag in memory.tag_stats("cpu").values()), "tag"
    ctx = device_contexts.get()
    assert (str(ctx.place), ctx.current_stream()) == ("sim:0", ctx.stream), "device or stream"
    assert memory.get_limit("cpu") is None, "override"
    memory.get_backend("sim").info(0)


def interrupt(work, times, rng):
    def ring(*_):
        raise error

    def work_until_it_rings():  # apart, since on Python 3.13 a loop's jump lies outside its `try`
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, longest))
        end = time.monotonic() + 5
        while time.monotonic() < end:
            work()

    work()
    start = time.perf_counter()
    work()
    longest = 3 * (time.perf_counter() - start) + 1e-4
    signal.signal(signal.SIGALRM, ring)
    for _ in range(times):
        error = rng.choice(ERRORS)("ring")
        try:
            work_until_it_rings()
        except BaseException as caught:
            assert caught is error, f"{error!r} became {caught!r}"
            assert_no_scope_is_open()  # while the traceback still holds all that it passed
        else:
            raise AssertionError(f"{error!r} was swallowed")
    error = None
    device_contexts.get("sim").synchronize()
    gc.collect()
    memory.release()
    for place in ("cpu", "pinned", "sim:0"):
        assert memory.stats(place).allocated == memory.stats(place).reserved == 0, memory.stats(
            place
        )


def exit_if_hung(seconds):
    """faulthandler's thread blocks signals only once it runs. If it took one before that, Python
    3.11 would leave the handler waiting until the main thread next gave up the interpreter lock.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    faulthandler.dump_traceback_later(seconds, exit=True)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def main():
    global SIDE
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=5000, help="for each kind of call")
    parser.add_argument("--only", nargs="+", choices=WORK, default=WORK)
    arguments = parser.parse_args()
    memory.init(sim_devices=2)
    SIDE = device_contexts.get("sim").new_stream()
    gc.freeze()  # every refusal collects
    for name in arguments.only:
        exit_if_hung(60 + arguments.signals / 10)
        print(name, end=" ", flush=True)
        interrupt(WORK[name], arguments.signals, random.Random(name))
    print(f"\n{arguments.signals * len(arguments.only):,} signals, and each reached the program")


if __name__ == "__main__":
    sys.exit(main())
