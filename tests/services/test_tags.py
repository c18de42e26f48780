import asyncio
import contextvars
import os
import signal
import time

import numpy as np
import pytest
import torch
from helpers import FREE_THREADED, MiB, python_frames, status, together

import memory


def current(place="cpu"):
    return {name: stats.current for name, stats in memory.tag_stats(place).items()}


def test_tags_nest_and_frees_go_back_to_them(place):
    with memory.tag("model"):
        outer = memory.alloc(place, 100)
        with memory.tag("kv"), memory.tag("model"):
            inner = memory.alloc(place, 20)
    memory.alloc(place, 5000)
    assert list(current(place).items()) == [("model", 120), ("kv", 20)]
    together(inner.free)
    assert memory.tag_stats(place) == {"model": (100, 120, None), "kv": (0, 20, None)}
    memory.reset_peak(place)
    assert memory.tag_stats(place)["model"].peak == outer.nbytes


@pytest.mark.skipif(FREE_THREADED, reason="a new thread inherits the context there")
def test_a_tag_is_for_this_thread_and_figures_are_per_place(sim):
    with memory.tag("main"):
        held = together(lambda: memory.alloc("cpu", 7)), memory.alloc(sim, 9)
    assert (current("cpu"), current(sim)) == ({}, {"main": held[1].nbytes})


def test_scopes_of_one_name_share_a_budget(place):
    with memory.tag("kv", limit="1MiB"):
        first = memory.alloc(place, MiB - 10)
    refusal = pytest.raises(memory.OutOfMemoryError, match=r"limit of tag 'kv', 1\.00 MiB")
    with memory.tag("kv"), memory.tag("layer"), refusal as caught:
        memory.alloc(place, 11)
    assert caught.value.cause == "limit"
    assert memory.alloc(place, 10, tag="kv").nbytes + first.nbytes == MiB
    with memory.tag("kv", limit=None):
        assert memory.alloc(place, MiB).nbytes == MiB


def test_tasks_that_interleave_keep_their_tags(cpu):
    async def task(name, nbytes):
        buffer = memory.Buffer(cpu, tag=name)
        await asyncio.sleep(0)
        buffer.resize(nbytes)
        return buffer, memory.alloc(cpu, 1, tag=name)

    async def both():
        return await asyncio.gather(task("a", 100), task("b", 200))

    held = asyncio.run(both())
    assert current() == {"a": 101, "b": 201}
    del held


@pytest.mark.parametrize("make", [lambda n: memory.alloc("cpu", n), lambda n: torch.empty(n // 4)])
def test_tags_follow_tasks_and_to_thread(cpu, make):
    async def task(name, nbytes):
        with memory.tag(name):
            await asyncio.sleep(0.01)
            return make(nbytes), await asyncio.to_thread(make, 10 * nbytes)

    async def all_three():
        with memory.tag("outer"):
            tasks = [asyncio.create_task(task(*each)) for each in [("a", 100), ("b", 200)]]
        await asyncio.sleep(0)
        return make(4000), await asyncio.gather(*tasks)

    with memory.install():
        held = asyncio.run(all_three())
    assert current() == {"a": 1100, "b": 2200, "outer": 3300}
    del held


@pytest.mark.parametrize("others", [0, 1, 15, 40, 3000])
def test_tags_are_found_among_other_context_variables(cpu, others):
    def work():
        for number in range(others):
            contextvars.ContextVar(f"v{number}").set(number)
        plain = memory.alloc(cpu, 1)
        with memory.tag("mine"):
            return plain, memory.alloc(cpu, 10)

    held = [contextvars.Context().run(work) for _ in range(20)]
    assert current() == {"mine": 10 * len(held)}


@pytest.mark.parametrize("kind", [staticmethod, classmethod])
def test_a_tag_decorates_static_and_class_methods(cpu, kind):
    class Model:
        load = memory.tag("model")(kind(lambda *args: (args, memory.alloc(cpu, 5))))

    args, block = Model().load()
    assert (args, current()) == ((Model,) * (kind is classmethod), {"model": block.nbytes})


def test_a_tag_decorates_every_kind_of_function(cpu):
    held = []

    def take(nbytes):
        held.append(memory.alloc(cpu, nbytes))

    @memory.tag("plain")
    def plain(depth):
        """Its own words."""
        take(1)
        return plain(depth - 1) if depth else "done"

    @memory.tag("coroutine")
    async def coroutine():
        await asyncio.sleep(0)
        take(10)

    @memory.tag("generator")
    def generator():
        try:
            take((yield))
            yield
        finally:
            take(200)

    @memory.tag("stream")
    async def stream():
        for _ in range(2):
            take(1000)
            yield

    async def consume():
        await coroutine()
        async for _ in stream():
            take(5)

    assert (plain(2), plain.__doc__) == ("done", "Its own words.")
    running = generator()
    next(running), take(5), running.send(100), running.close()
    asyncio.run(consume())
    assert current() == {"plain": 3, "coroutine": 10, "generator": 300, "stream": 2000}
    with pytest.raises(memory.InvalidTypeError, match="got 5"):
        memory.tag("x")(5)


@pytest.mark.parametrize("max_nbytes", [None, 64 * MiB])
def test_a_buffer_keeps_the_tags_that_it_was_made_under(cpu, max_nbytes):
    with memory.tag("model"), memory.tag("kv", limit="9MiB"):
        cache = memory.Buffer(cpu, MiB, max_nbytes=max_nbytes, tag="own")
    plain = memory.Buffer(cpu, max_nbytes=max_nbytes)
    with memory.tag("request"):
        cache.resize(4 * MiB), cache.alloc((8 * MiB,)), plain.resize(100)
        after = memory.alloc(cpu, 7)
    assert current() == dict.fromkeys(["model", "kv", "own"], 8 * MiB) | {"request": after.nbytes}
    with pytest.raises(memory.OutOfMemoryError, match="tag 'kv'"):
        cache.resize(10 * MiB)


def test_the_argument_adds_to_the_open_tags_and_runs_no_python(cpu):
    with memory.tag("outer"):
        held = [memory.alloc(cpu, 10, tag="inner") for _ in range(3)], memory.alloc(cpu, 1)
    assert current() == {"outer": 31, "inner": 30}
    assert python_frames(lambda: memory.alloc("cpu", 10, tag="inner")) == []
    del held


def test_no_interrupt_leaves_a_scope_open(cpu):
    def ring(*_):
        raise TimeoutError

    def steps():  # apart, since on Python 3.13 a loop's jump lies outside the `with` around it
        signal.setitimer(signal.ITIMER_REAL, 0.0003)
        end = time.monotonic() + 10
        while time.monotonic() < end:
            with memory.tag("step"):
                pass

    before = signal.signal(signal.SIGALRM, ring)
    try:
        for _ in range(300):
            with pytest.raises(TimeoutError):
                steps()
    finally:
        signal.signal(signal.SIGALRM, before)
    held = memory.alloc(cpu, 1)
    assert (current(), held.nbytes) == ({}, 1)


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("form", ["with", "decorator"])
def test_tags_survive_compile(cpu, form, fullgraph):
    def inside(x):
        with memory.tag("inner"):
            return x.sin() + 1

    function = inside if form == "with" else memory.tag("inner")(lambda x: x.sin() + 1)
    torch.compiler.reset()
    compiled, x = torch.compile(function, backend="aot_eager", fullgraph=fullgraph), torch.ones(999)
    compiled(x)
    with memory.install(), memory.tag("outer"):
        result = compiled(x)
    assert torch.equal(result, x.sin() + 1)
    assert current() == {"outer": 3996} | ({} if fullgraph else {"inner": 3996})


def test_tags_cover_and_cap_tensors_and_arrays(cpu):
    with memory.install(), memory.tag("data", limit=1000):
        held = torch.empty(100), np.empty(50)
        with pytest.raises(torch.OutOfMemoryError, match="tag 'data'"):
            torch.empty(100)
        with pytest.raises(MemoryError, match="tag 'data'"):
            np.empty(50)
    assert current() == {"data": sum(each.nbytes for each in held)}


def test_the_error_lists_the_largest_tags(sim):
    held = [memory.alloc(sim, n * MiB, tag=f"t{n}") for n in (2, 7, 1, 3, 5, 4)]
    with pytest.raises(memory.OutOfMemoryError, match="Cause: the device") as caught:
        memory.alloc(sim, 2000 * MiB)
    assert str(caught.value).endswith(
        "Largest tags: t7 7.00 MiB, t5 5.00 MiB, t4 4.00 MiB, t3 3.00 MiB, t2 2.00 MiB."
    )
    del held


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 201, 5, "\ud800"], ids=ascii)
def test_bad_names_are_shown(cpu, name):
    with pytest.raises(memory.Error) as caught:
        memory.alloc(cpu, 1, tag=name)
    assert repr(name) in str(caught.value)


def test_a_function_may_be_decorated_before_init_and_fails_at_its_call():
    @memory.tag("early", limit=100)
    def load(nbytes):
        return memory.alloc("cpu", nbytes)

    @memory.tag("steps")
    def steps():
        yield memory.alloc("cpu", 7)

    scope = memory.tag("later")
    for use in (lambda: load(1), lambda: next(steps()), scope.__enter__):
        with pytest.raises(memory.NotInitializedError, match=r"tag\(\).*memory\.init\(\)"):
            use()
    for bad in (lambda: memory.tag(""), lambda: memory.tag("kv", limit="8G")):
        with pytest.raises(memory.InvalidValueError):
            bad()
    memory.init()
    with pytest.raises(memory.OutOfMemoryError, match="tag 'early'"):
        memory.alloc("cpu", 101, tag="early")
    with scope:
        _held = load(60), next(steps())
    assert current() == {"later": 67, "early": 60, "steps": 7}


def test_idle_names_are_forgotten_and_those_that_matter_are_kept(sim):
    memory.tag("budget", limit=5)
    live = memory.alloc(sim, 7, tag="live")
    with memory.record() as trace:
        memory.alloc(sim, 9, tag="recorded")
    with memory.tag("open"):
        before = status("VmRSS")
        for i in range(100_000):
            memory.alloc(sim, 1 + (i == 0), tag="busy")
            with memory.tag(f"request {i}", limit=100):
                memory.alloc(sim if i % 2 else "cpu", 64, tag="layer")
            memory.tag(f"request {i}", limit=None)
        grown = status("VmRSS") - before
    stats = memory.tag_stats(sim)
    assert len(stats) < 6000
    if "ASAN_OPTIONS" not in os.environ:  # which keeps freed memory out of use
        assert grown < 20 * MiB
    assert (stats["live"].current, stats["busy"].peak) == (live.nbytes, 2)
    assert (stats["request 99999"], "request 1" in stats) == ((0, 64, None), False)
    assert not [name for name in stats if name[:7] == "request" and int(name[8:]) % 2 == 0]
    events = [event for each in trace.snapshot()["device_traces"] for event in each]
    assert {tuple(each["tags"]) for each in events if each["action"] == "alloc"} == {("recorded",)}
    with pytest.raises(memory.OutOfMemoryError, match="tag 'budget'"):
        memory.alloc(sim, 6, tag="budget")
