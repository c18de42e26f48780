"""A whole engine sleeps: `move`, sleep by tag, parking and streams."""

import copy
import io
import threading

import pytest
import torch
from helpers import GiB, MiB, allocated, child, pattern, read, reserved, together

import device_contexts
import memory
from memory.testing import inject_failure


@pytest.fixture
def sim():
    memory.init(sim_devices=[{"capacity": "16MiB"}] * 2)
    return memory.Place("sim", 0)


def cache_of(place, data, tag="engine"):
    buffer = memory.Buffer(place, len(data), max_nbytes=GiB, tag=tag)
    memory.copy(buffer, data)
    return buffer


def tied_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


def step(model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    model(torch.arange(32.0).view(4, 8).sin()).square().sum().backward()
    optimizer.step()


def test_wake_takes_only_what_is_in_use(sim):
    cache = cache_of(sim, data := pattern(12 * MiB))
    first = cache.alloc(MiB)
    cache.alloc(12 * MiB)
    cache.resize(10)
    cache.sleep()
    assert (allocated("cpu"), cache.capacity) == (MiB, MiB)
    _trainer = memory.alloc(sim, 14 * MiB)
    cache.wake()
    assert (read(first), cache.nbytes) == (data[:MiB], 10)


@pytest.mark.parametrize("to", ["cpu", "pinned", "shared"])
def test_contents_park_where_they_are_told(sim, to):
    cache = cache_of(sim, data := pattern(MiB))
    cache.sleep(to=to)
    assert (allocated(to), memory.tag_stats(to)["engine"].current) == (MiB, MiB)
    cache.wake()
    assert (read(cache), allocated(to)) == (data, 0)


def test_bad_arguments_are_named_and_change_nothing(sim):
    cache, other = cache_of(sim, b"abc"), device_contexts.get("sim:1").new_stream()
    for call, error, text in [
        (lambda: cache.sleep(to="sim:1"), memory.InvalidValueError, "host place.*'sim:1'"),
        (lambda: cache.sleep(False, to="cpu"), memory.InvalidValueError, "keep=False.*'cpu'"),
        (lambda: cache.sleep(stream=other), memory.PlaceError, "sim:1"),
        (lambda: cache.wake(reclaim=0), memory.InvalidTypeError, "reclaim.*0"),
        (lambda: memory.sleep("enjine"), memory.InvalidValueError, "'enjine'"),
        (lambda: memory.wake("enjine"), memory.InvalidValueError, "'enjine'"),
        (lambda: memory.sleep(cache), memory.InvalidTypeError, "Buffer"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert read(cache) == b"abc"


def test_parked_contents_count_only_against_a_budget_that_names_their_place(sim):
    memory.tag("engine", limit=4 * MiB)
    caches = []
    for _ in range(3):
        caches.append(cache_of(sim, pattern(3 * MiB)))
        caches[-1].sleep()
    with memory.tag("engine"):
        assert memory.headroom("cpu") == memory.alloc("cpu", 4 * MiB).nbytes
    memory.tag("engine", limit={"sim": 4 * MiB, "cpu": 10 * MiB})
    last = cache_of(sim, pattern(3 * MiB))
    with pytest.raises(memory.OutOfMemoryError, match=r"tag 'engine', 10\.00 MiB"):
        last.sleep()
    last.sleep(to="pinned")


def test_a_tag_sleeps_whole_even_where_only_tensors_are_left(sim):
    with memory.tag("engine"):
        memory.move(model := tied_model(), sim)
        caches = [cache_of(place, b"abc", "kv") for place in (sim, "sim:1")]
        host, plain = cache_of("cpu", b"host"), memory.Buffer(sim, 100)
    other, expected = cache_of(sim, b"other", "other"), copy.deepcopy(model.state_dict())
    for _ in range(2):
        memory.sleep("engine")
    assert (allocated(sim), allocated("sim:1")) == (plain.nbytes + other.nbytes, 0)
    assert (read(host), read(other)) == (b"host", b"other")
    with pytest.raises(RuntimeError, match="asleep"):
        model(torch.ones(2, 8))
    for _ in range(2):
        memory.wake("engine")
    torch.testing.assert_close(model.state_dict(), expected)
    assert [read(each) for each in caches] == [b"abc"] * 2


def test_a_tag_on_the_host_has_to_be_told_where_to_park(sim):
    cache = cache_of("cpu", b"abc")
    with pytest.raises(memory.UnsupportedError, match=r"tag 'engine' are on cpu.*keep=False"):
        memory.sleep("engine")
    memory.sleep("engine", to="pinned")
    assert (allocated("cpu"), allocated("pinned")) == (0, 3)
    memory.wake("engine")
    assert read(cache) == b"abc"


@pytest.mark.parametrize("obstacle", ["room", "copy"])
def test_all_sleep_or_none_and_all_wake_or_none(sim, obstacle):
    datas = [pattern(4 * MiB, seed) for seed in range(3)]
    caches = [cache_of(sim, data) for data in datas]

    def fails(call, place):
        memory.set_limit(place, 10 * MiB if obstacle == "room" else None)
        failure = inject_failure("copy", after=2, times=(obstacle == "copy" and 1) or 0)
        with failure, pytest.raises((memory.OutOfMemoryError, memory.BackendError)):
            call("engine")
        assert allocated(place) == 0
        memory.set_limit(place, None)

    fails(memory.sleep, "cpu")
    assert [read(each) for each in caches] == datas
    memory.sleep("engine")
    fails(memory.wake, sim)
    assert [each.asleep for each in caches] == [True] * 3
    memory.wake("engine")
    assert [read(each) for each in caches] == datas


def test_a_reclaimer_may_change_a_buffer_while_room_is_made_to_park(sim):
    caches = [cache_of(sim, pattern(4 * MiB, seed)) for seed in range(2)]
    held = [memory.alloc("cpu", 4 * MiB)]
    memory.set_limit("cpu", 9 * MiB)

    def evict(place, nbytes):
        held.clear()
        for each in caches:
            each.resize(MiB)
            each.shrink_to_fit()

    memory.add_reclaimer(evict)
    memory.sleep("engine")
    memory.wake("engine")
    assert [read(each) for each in caches] == [pattern(4 * MiB, seed)[:MiB] for seed in range(2)]


def test_threads_may_sleep_and_wake_a_tag_while_another_makes_and_drops_its_buffers(sim):
    kept = [cache_of(sim, pattern(5000, seed)).tensor(None) for seed in range(3)]
    done = threading.Event()

    def take_turns():
        try:
            for _ in range(100):
                memory.sleep("engine")
                memory.wake("engine")
        finally:
            done.set()

    def make():
        while not done.is_set():
            memory.Buffer(sim, MiB, max_nbytes=MiB, tag="engine")

    together(take_turns, take_turns, make)
    assert [each.numpy().tobytes() for each in kept] == [pattern(5000, seed) for seed in range(3)]


def test_a_fork_does_not_cut_a_sleep_or_a_wake_in_two():
    code = """
        import torch, os, threading, memory
        memory.init(sim_devices=1)
        cache = memory.Buffer("sim", max_nbytes=1 << 20, tag="engine")
        keys, stop = cache.alloc(100).fill_(7), threading.Event()

        def take_turns():
            while not stop.wait(0.001):
                memory.sleep("engine"), memory.wake("engine")

        (thread := threading.Thread(target=take_turns)).start()
        for _ in range(40):
            if not os.fork():
                memory.wake("engine")
                os._exit(keys.min().item() - 7)
            print(os.wait()[1], end="", flush=True)
        stop.set(), thread.join()
    """
    assert child(code, env={"PYTHONWARNINGS": "ignore"}) == "0" * 40


@pytest.mark.parametrize("by_tag", [False, True])
def test_on_a_stream_neither_waits_and_both_follow_earlier_work(sim, by_tag):
    ctx, cache = device_contexts.get(sim), cache_of(sim, b"old")
    sleep, wake = cache.sleep, cache.wake
    if by_tag:
        sleep, wake = (
            (lambda **o: memory.sleep("engine", **o)),
            lambda **o: memory.wake("engine", **o),
        )
    writer, side, back = (ctx.new_stream() for _ in range(3))
    writer.pause()
    memory.copy(cache, b"new", stream=writer)
    parked = sleep(to="pinned", stream=side)
    assert (cache.asleep, parked.query(), allocated(sim), reserved(sim) > 0) == (
        True,
        False,
        0,
        True,
    )
    writer.resume()
    parked.synchronize()
    assert reserved(sim) == 0
    back.pause()
    woken = wake(stream=back)
    assert (cache.asleep, woken.query()) == (False, False)
    _overwriting = [memory.Buffer("pinned", 3).alloc(3).zero_() for _ in range(3)]
    back.resume()
    assert read(cache) == b"new"


def test_waking_before_a_queued_sleep_has_ended_loses_nothing(sim):
    cache, side = cache_of(sim, data := pattern(MiB)), device_contexts.get(sim).new_stream()
    side.pause()
    cache.sleep(stream=side)
    event = cache.wake(stream=device_contexts.get(sim).new_stream())
    side.resume()
    event.synchronize()
    assert (read(cache), reserved(sim)) == (data, MiB)


@pytest.mark.parametrize("place", ["cpu", "sim:0", "pinned"])
@pytest.mark.parametrize("fused", [False, True])
def test_training_goes_on_after_a_move_as_if_there_had_been_none(sim, place, fused):
    models = tied_model(), tied_model()
    optimizers = [torch.optim.Adam(each.parameters(), fused=fused) for each in models]
    for pair in zip(models, optimizers, strict=True):
        step(*pair)
    model, optimizer = models[0], optimizers[0]
    before = [id(each) for each in (*model.parameters(), *model.buffers())]
    buffers = memory.move(model, place, tag="weights"), memory.move(optimizer, place)
    assert before == [id(each) for each in (*model.parameters(), *model.buffers())]
    state = optimizer.state[model[0].weight]
    for tensor in (model[0].weight, model[0].weight.grad, model[1].running_var, state["exp_avg"]):
        assert memory.place_of(tensor) is memory.Place.of(place)
    assert memory.tag_stats(place)["weights"].current == buffers[0].nbytes
    if place == "sim:0":
        for each in buffers:
            each.sleep(), each.wake()
    for pair in zip(models, optimizers, strict=True):
        step(*pair)
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(loaded, models[1].state_dict(), rtol=0, atol=0)


def test_views_and_layouts_stay_what_they_were(sim):
    base = torch.arange(64.0)
    module = torch.nn.Module()
    module.first = torch.nn.Parameter(base[8:24].view(4, 4).T)
    module.register_buffer("bits", base[16:32].view(torch.int16))
    module.register_buffer("image", torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last))
    module.register_buffer("conjugate", torch.rand(3, dtype=torch.complex64).conj())
    module.register_buffer("repeated", torch.ones(1).expand(1000))
    module.register_buffer("nothing", torch.empty(0, 3))
    with torch.inference_mode():
        module.register_buffer("frozen", torch.ones(3))
    outside = base[20:22]
    before = {name: (x.clone(), x.stride()) for name, x in module.state_dict().items()}
    buffer = memory.move(module, sim)
    for name, tensor in module.state_dict().items():
        assert (torch.equal(tensor, before[name][0]), tensor.stride()) == (True, before[name][1])
    outside.fill_(-1)
    assert module.first[0, 3] == module.bits.view(torch.float32)[4] == base[20] == -1
    assert memory.place_of(outside) is sim and buffer.nbytes < 2000


def test_a_second_move_lets_the_first_buffer_go(sim):
    tensor = torch.arange(1000)
    memory.move(tensor, sim)
    memory.move(tensor, "sim:1")
    assert (allocated(sim), allocated("sim:1"), tensor.sum()) == (0, 8000, 499500)


def test_a_move_that_fails_changes_nothing(sim):
    model = tied_model()
    model.register_buffer("odd", torch.eye(2).to_sparse())
    with pytest.raises(memory.UnsupportedError, match="sparse_coo"):
        memory.move(model, sim)
    with pytest.raises(memory.UnsupportedError, match="meta"):
        memory.move(torch.ones(1, device="meta"), sim)
    with pytest.raises(memory.InvalidTypeError, match="got list"):
        memory.move([], sim)
    arena = memory.Buffer(sim, MiB, sparse=True)
    with pytest.raises(memory.UnsupportedError, match=r"sparse Buffer.*clone"):
        memory.move(arena.tensor(None)[:4], "cpu")
    del model.odd
    with inject_failure("copy", after=2), pytest.raises(memory.BackendError):
        memory.move(model, sim)
    assert {memory.place_of(each) for each in model.parameters()} == {memory.Place("cpu")}
    assert allocated(sim) == 0
