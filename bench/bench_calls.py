"""The cost of each call, through the public functions."""

import compileall
import itertools
import mmap
import random
import subprocess
import sys
import time

import numpy
import pyarrow
import pytest
import torch
from timing import MANY_SIZES, SHAPES, timer

import device_contexts
import memory

MiB, GiB = 1 << 20, 1 << 30
SIZES = {"256 B": 256, "1 MiB": MiB}
NAMES = {
    "memory": memory,
    "device_contexts": device_contexts,
    "torch": torch,
    "pyarrow": pyarrow,
    "pool": pyarrow.default_memory_pool(),
}


@pytest.mark.parametrize("size", [*SIZES, "200 sizes"])
@pytest.mark.parametrize("peer", ["torch.UntypedStorage", "pyarrow.allocate_buffer"])
def test_alloc(compare, size, peer):
    """A handle against the peers' handles. `test_tensor` has the tensors."""
    nbytes, names = SIZES.get(size, "next(sizes)"), NAMES | {"sizes": itertools.cycle(MANY_SIZES)}
    ours = f"memory.alloc('cpu', {nbytes})"
    compare(f"alloc and drop, {size}", ours, peer, f"{peer}({nbytes})", 1, names)


@pytest.mark.parametrize("size", SIZES)
def test_alloc_fragmented(compare, size):
    """Two libraries side by side, so that the two pools can be timed turn by turn."""
    utils, rng = memory.MemoryUtils.instance(), random.Random(0)
    blocks = [
        memory.alloc(
            "cpu", rng.randrange(MiB // 4, 2 * MiB) if i % 100 < 2 else rng.randrange(1, 8192)
        )
        for i in range(200_000)
    ]
    del blocks[::2]
    fragmented = utils.methods
    utils._fill(None)
    memory.init()
    empty = utils.methods

    def under(table):
        utils.init(table)
        run = timer(f"memory.alloc('cpu', {SIZES[size]})", NAMES)
        return lambda: (utils.init(table), run())[1]

    work = f"alloc and drop, {size}, 100,000 live"
    compare(work, under(fragmented), "the empty pool", under(empty), 1.5)
    assert fragmented.stats("cpu").allocations - fragmented.stats("cpu").frees == 100_000
    fragmented.close()


@pytest.mark.parametrize(
    ("work", "ours", "target"),
    [
        ("stat_current", "memory.stat_current('allocated', 'cpu')", 1.5),
        ("counter(...).current", "counter.current", 1),
    ],
)
def test_stat(compare, work, ours, target):
    names = NAMES | {"counter": memory.counter("allocated", "cpu")}
    with memory.alloc("cpu", MiB):
        names["theirs"] = pyarrow.allocate_buffer(MiB)  # both sides then box a large integer
        compare(work, ours, "pool.bytes_allocated()", "pool.bytes_allocated()", target, names)


def test_past_soft_limit(compare):
    memory.init(job_soft_limit="100%")
    try:
        peer = "memory.stat_current('allocated', 'cpu')"
        compare("past_soft_limit", "memory.past_soft_limit()", "stat_current", peer, 2, NAMES)
    finally:
        memory.init(job_soft_limit=None)


def test_table_overhead(compare):
    names = NAMES | {"slot": memory.MemoryUtils.instance().methods.stat_current}
    ours, direct = "memory.stat_current('allocated', 'cpu')", "slot('allocated', 'cpu')"
    compare("stat_current through the table", ours, "its slot, directly", direct, None, names)


@pytest.mark.parametrize(
    "call", ["get('cpu')", "get(place)", "info('cpu')", "info(place)", "info()"]
)
def test_cached_lookup(compare, call):
    names = NAMES | {"place": memory.Place("cpu")}
    peer = "torch.get_device_module('cpu')"
    ours = f"device_contexts.{call}"
    compare(ours, ours, "torch.get_device_module", peer, 2, names)


@pytest.mark.parametrize("call", ["info('sim:1')", "info()"])
def test_cached_lookup_with_devices(compare, call):
    memory.init(sim_devices=2)
    ours, peer = f"device_contexts.{call}", "torch.get_device_module('cpu')"
    compare(f"{ours}, two devices", ours, "torch.get_device_module", peer, 2, NAMES)


@pytest.mark.parametrize("by", ["place", "tensor"])
def test_dispatch(compare, by):
    def plain(x):
        return x

    stub = device_contexts.DispatchStub("plain")
    stub.register("cpu")(plain)
    names = {"stub": stub, "plain": plain, "place": memory.Place("cpu"), "tensor": torch.ones(1)}
    through, direct = timer(f"stub({by})", names), timer(f"plain({by})", names)
    work = f"DispatchStub's overhead, by {by}"
    compare(work, lambda: through() - direct(), "a Python call", direct, 3)


@pytest.mark.parametrize(("call", "target"), [("ctx.empty", 1.1), ("buffer.alloc", 0.7)])
def test_tensor(compare, call, target):
    names = NAMES | {"buffer": memory.Buffer("cpu", MiB), "ctx": device_contexts.get("cpu")}
    names["shapes"] = itertools.cycle(SHAPES)
    ours = f"{call}(next(shapes), torch.float32)"
    peer = "torch.empty(next(shapes), dtype=torch.float32)"
    compare(f"{call}, 200 shapes", ours, "torch.empty", peer, target, names)


def test_allocate_and_fill(compare):
    names = NAMES | {"resident": torch.ones(16 * MiB)}
    ours = f"memory.alloc('cpu', {64 * MiB}).tensor(torch.float32).fill_(1)"
    compare("allocate and fill 64 MiB", ours, "a resident fill", "resident.fill_(1)", 1.15, names)


@pytest.mark.parametrize(
    ("what", "nbytes", "target"),
    [
        ("handles", 4096, 0.4),
        ("tensors", 4096, 1.3),
        ("handles", 64 * MiB, 1.05),
        ("tensors", 64 * MiB, 1.05),
    ],
)
def test_copy(compare, what, nbytes, target):
    a, b = (torch.ones(nbytes, dtype=torch.uint8) for _ in range(2))
    dst, src = (a, b) if what == "tensors" else (memory.alloc("cpu", nbytes) for _ in range(2))
    memory.copy(src, a)  # untouched pages would all be the one page of zeros
    names = NAMES | {"a": a, "b": b, "dst": dst, "src": src}
    work = f"copy of {'4 KiB' if nbytes < MiB else '64 MiB'} between {what}"
    compare(work, "memory.copy(dst, src)", "Tensor.copy_", "a.copy_(b)", target, names)


def test_growing_in_place(compare):
    """The peer writes the same steps into one fresh mapping."""
    step, peaks = numpy.ones(MiB, numpy.uint8), []

    def timed(write_all):
        def run():
            memory.release()
            before, start = memory.stats("cpu").rss, time.perf_counter()
            _held = write_all()
            seconds = time.perf_counter() - start
            peaks.append(memory.stats("cpu").rss - before)
            return seconds

        return run

    def grow():
        buffer = memory.Buffer("cpu", max_nbytes=GiB)
        for offset in range(0, GiB, MiB):
            buffer.resize(offset + MiB)
            memory.copy(buffer, step, dst_offset=offset)
        return buffer

    def fill():
        pages = mmap.mmap(-1, GiB, flags=mmap.MAP_PRIVATE)
        for offset in range(0, GiB, MiB):
            memory.copy(pages, step, dst_offset=offset)
        return pages

    work = "Growing a Buffer to 1 GiB, writing each MiB"
    compare(work, timed(grow), "fresh pages", timed(fill), 1.2, rounds=15)
    assert memory.stat_peak("allocated", "cpu") == memory.stat_peak("reserved", "cpu") == GiB
    assert max(peaks) < 1.01 * GiB


def test_import(compare):
    for package in (memory, device_contexts):  # as pip does when it installs them, and torch
        compileall.compile_dir(package.__path__[0], quiet=1)

    def in_new_process(code):
        script = f"import time; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
        return lambda: float(subprocess.check_output([sys.executable, "-c", script]))

    ours = in_new_process("import memory, device_contexts; memory.init()")
    compare(
        "import both, and init()",
        ours,
        "import torch",
        in_new_process("import torch"),
        0.1,
        rounds=7,
    )
