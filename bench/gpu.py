"""The host's cost of our device calls, against torch's. It needs no plug-in and no network.

Over the simulated driver, whose calls cost next to nothing, it weighs the two libraries' own work.
"""

import ctypes
import itertools
import subprocess
import sys

import torch
from timing import MANY_SIZES, SHAPES, Row, show, timer

import device_contexts
import memory

MiB = 1 << 20
ROUNDS = 51
SIMULATED = hasattr(ctypes.CDLL(None), "simulated_set_strict")
EMPTY = "torch.empty({}, dtype=torch.uint8, device=device)"
HANDLE = "torch.UntypedStorage({}, device=device)"


def compare(work, ours, peer, names, target=None, peer_name=None):
    ours, theirs = timer(ours, names), timer(peer, names)
    our_times, peer_times = zip(*((ours(), theirs()) for _ in range(ROUNDS)), strict=True)
    return Row(work, our_times, peer_name or peer.partition("(")[0], peer_times, target)


def start(place=None, **options):
    memory.shutdown()
    memory.init(**options)
    ctx = device_contexts.get(place)
    return globals() | {"ctx": ctx, "place": str(ctx.place), "device": ctx.device}


def allocation(kind):
    for strategy, target in (("torch", 0.7), ("pool", 0.4), ("direct", None)):
        if strategy in memory.get_backend(kind).strategies:
            names = start(strategy={kind: strategy}) | {"sizes": itertools.cycle(MANY_SIZES)}
            peer = HANDLE.format("next(sizes)")
            work = f"alloc and drop, 200 sizes, strategy {strategy}"
            yield compare(work, "memory.alloc(place, next(sizes))", peer, names, target)
            if target:
                ours = f"memory.alloc({kind!r}, next(sizes))"
                yield compare(f"the same with no index, {strategy}", ours, peer, names, target)


def tensors(place):
    names = start(place)
    names |= {"shapes": itertools.cycle(SHAPES), "buffer": names["ctx"].buffer(MiB)}
    peer = EMPTY.format("next(shapes)")
    yield compare(f"ctx.empty, {place}", "ctx.empty(next(shapes), torch.uint8)", peer, names, 1.1)
    ours = "buffer.alloc(next(shapes), torch.uint8)"
    yield compare(f"Buffer.alloc, 200 shapes, {place}", ours, peer, names, 1.0)


def lookups():
    names = start()
    for call in ("get()", "info()"):
        yield compare(call, f"device_contexts.{call}", "torch.cuda.current_device()", names, 1.0)
    yield compare("current_stream()", "ctx.current_stream()", "torch.cuda.current_stream()", names)


def copy_ends(nbytes):
    names = start()
    return names | {
        "stream": names["ctx"].stream,
        "side": names["ctx"].new_stream(),
        "pinned": memory.alloc("pinned", nbytes),
        "block": memory.alloc("cuda", nbytes),
        "theirs": torch.empty(nbytes, dtype=torch.uint8, pin_memory=True),
        "card": torch.empty(nbytes, dtype=torch.uint8, device="cuda"),
    }


def copies():
    names, queued = copy_ends(4096), "card.copy_(theirs, non_blocking=True)"
    for work, ours, peer, target in (
        ("queued 4 KiB copy", "block, pinned, stream=stream", queued, 1.0),
        ("the same on another stream", "block, pinned, stream=side", queued, None),
        ("the same between torch's tensors", "card, theirs, stream=stream", queued, None),
        ("4 KiB copy that waits", "block, pinned", "card.copy_(theirs)", None),
    ):
        yield compare(work, f"memory.copy({ours})", peer, names, target, "Tensor.copy_")
        torch.cuda.synchronize()


def pages():
    """The peer makes the driver's calls alone, and does not ask whether a stream is at work."""
    names, driver = start(), ctypes.CDLL("libcuda.so.1")
    arena, bare = (memory.Buffer("cuda", 64 * MiB, sparse=True) for _ in "ab")
    for name in ("Create", "Map", "Release", "SetAccess", "Unmap"):
        names[name] = call = driver[f"cuMem{name}"]
        call.argtypes = [ctypes.c_uint64] * 5
    handle, index = ctypes.c_uint64(), arena.place.index
    properties, access = (ctypes.c_int * 8)(1, 0, 1, index), (ctypes.c_int * 3)(1, index, 3)
    at, size, where = bare.ptr, arena.page_size, map(ctypes.addressof, (handle, properties, access))
    peer = (
        "assert not (Create({0}, {size}, {1}, 0, 0) or Map({at}, {size}, 0, handle.value, 0) or "
        "Release(handle.value, 0, 0, 0, 0) or SetAccess({at}, {size}, {2}, 1, 0) or "
        "Unmap({at}, {size}, 0, 0, 0))"
    ).format(*where, at=at, size=size)
    names |= {"arena": arena, "handle": handle}
    ours = f"arena.commit(0, {size}); arena.decommit(0, {size})"
    yield compare("commit and decommit a page", ours, peer, names, 1.5, "The driver's five calls")


def bandwidth():
    names = copy_ends(256 * MiB)
    yield compare("upload 256 MiB", "memory.copy(card, pinned)", "card.copy_(theirs)", names)
    yield compare("download 256 MiB", "memory.copy(pinned, card)", "theirs.copy_(card)", names)


def beside_cupy():
    try:
        import cupy
    except ImportError:
        return
    names = start(strategy={"cuda": "pool"}) | {"pool": cupy.get_default_memory_pool()}
    work, ours = "alloc and drop, strategy pool", "memory.alloc(place, 256)"
    yield compare(work, ours, "pool.malloc(256)", names, peer_name="CuPy's pool")


def serve_times(installed):
    """torch's tracker cannot be detached, so each side of that ratio needs a process of its own."""
    names = start()
    if installed:
        memory.install(torch=False, numpy=False, devices=True)
    empty, control = timer(EMPTY.format(256), names), timer("torch.empty(256)", names)
    for _ in sys.stdin:
        print(empty(), control(), flush=True)


def tracking():
    """Processes differ by chance, so it takes several pairs, and scales each time by that of a CPU
    tensor in the same process."""
    times = {"plain": [], "installed": []}
    for _ in range(5):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = {s: subprocess.Popen([sys.executable, __file__, s], **pipes) for s in times}
        for _ in range(ROUNDS):
            found = []
            for process in sides.values():
                print(file=process.stdin, flush=True)
                found.append([float(word) for word in process.stdout.readline().split()])
            (plain, plain_control), (installed, control) = found
            times["plain"].append(plain)
            times["installed"].append(installed * plain_control / control)
        for process in sides.values():
            process.communicate()
    yield Row("torch.empty while installed", times["installed"], "without", times["plain"], 1.1)
    names = start()
    memory.install(torch=False, numpy=False, devices=True)
    names["held"] = torch.empty(100, device="cuda")
    ours, peer = "memory.stat_current('allocated', 'cuda')", "torch.cuda.memory_allocated()"
    yield compare("stat_current, once installed", ours, peer, names, 0.01)


def main():
    if SIMULATED:
        ctypes.CDLL(None).simulated_set_strict(0)
    if sys.argv[1:]:
        return serve_times(sys.argv[1] == "installed")
    ctx = start()["ctx"]
    if ctx.place.is_host:
        return print("Skipped: there is no accelerator.")
    print(ctx.summary(), f"torch {torch.__version__}.", flush=True)
    groups = [allocation(ctx.place.kind), tensors(str(ctx.place))]
    if ctx.place.kind == "cuda":
        groups += [
            lookups(),
            copies(),
            pages(),
            *([] if SIMULATED else [bandwidth(), beside_cupy()]),
        ]
        groups.append(tracking())
    missed = False
    for group in groups:  # each is shown at once, so that a later crash cannot take it along
        try:
            rows = list(group)
        except Exception as error:
            print(f"{group.__name__} failed: {error!r}")
            missed, rows = True, []
        if rows:
            show(rows)
        missed |= any(row.missed for row in rows)
    return missed


if __name__ == "__main__":
    sys.exit(main())
