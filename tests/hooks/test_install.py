"""install(): ordinary tensors and arrays on the pool."""

import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from helpers import MiB, allocated, child, python, reserved, together, unsanitized

import memory

MAKERS = {
    "torch": lambda n: torch.empty(n, dtype=torch.uint8),
    "numpy": lambda n: np.empty(n, np.uint8),
}


@pytest.fixture
def installed(cpu):
    gc.collect()
    memory.install()


def counted():
    """Whether a new tensor and a new array are counted."""
    sizes = []
    for make in MAKERS.values():
        with memory.measure("cpu") as scope:
            make(100)
        sizes.append(scope.peak == 100)
    return tuple(sizes)


@pytest.mark.parametrize("library", MAKERS)
@pytest.mark.parametrize("nbytes", [1, 63, 4097, 3 * MiB + 1])
def test_counters_are_exact_from_any_thread(installed, library, nbytes):
    held = together(*[lambda: [MAKERS[library](nbytes) for _ in range(5)]] * 4)
    assert allocated() == 20 * nbytes
    del held
    memory.release()
    assert allocated() == reserved() == 0


def test_scopes_nest_and_uninstall_ends_them_all(cpu):
    with memory.install(numpy=False):
        assert counted() == (True, False)
        with memory.install():
            assert counted() == (True, True)
        assert counted() == (True, False)
    assert counted() == (False, False)
    with memory.install(torch=False), memory.install(torch=False):
        assert counted() == (False, True)
        memory.uninstall()
        assert counted() == (False, False)


@pytest.mark.parametrize("end", [memory.uninstall, memory.shutdown])
def test_objects_from_before_during_and_after_stay_valid(cpu, end):
    def make():
        return [torch.arange(5000), np.arange(5000)]

    objects, counter = make(), memory.counter("allocated", cpu)
    memory.install()
    objects += make()
    objects[0].resize_(6000), objects[1].resize(6000, refcheck=False)
    end()
    objects += make()
    objects[2].resize_(6000), objects[3].resize(6000, refcheck=False)
    torch.full((5000,), -1), np.full(5000, -1)
    assert all(each[:5000].tolist() == list(range(5000)) for each in objects)
    objects.clear()
    assert counter.current == 0


def test_it_needs_the_native_pool(cpu):
    memory.init(strategy="direct")
    with pytest.raises(memory.StateError, match="strategy 'pool' on cpu, which has 'direct'"):
        memory.install()


@pytest.mark.parametrize(
    ("library", "error"), [("torch", torch.OutOfMemoryError), ("numpy", MemoryError)]
)
def test_the_limit_raises_each_librarys_error_with_our_figures(installed, library, error):
    memory.set_limit("cpu", "8MiB")
    with memory.tag("weights"):
        held = MAKERS[library](5 * MiB)
    figures = r"allocate 4.00 MiB.*5.00 MiB allocated.*limit of 8.00 MiB.*weights 5.00 MiB"
    with pytest.raises(error, match=f"cpu out of memory.*{figures}"):
        MAKERS[library](4 * MiB)
    assert MAKERS[library](3 * MiB).nbytes + held.nbytes == memory.stat_peak("allocated", "cpu")


@pytest.mark.parametrize(
    "route",
    [
        copy.deepcopy,
        lambda x: torch.UntypedStorage(x.nbytes),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.empty(0).resize_(x.shape),
        lambda x: x.untyped_storage().clone(),
    ],
)
def test_the_less_usual_routes_are_counted(installed, route):
    source = torch.ones(1000)
    result = route(source)
    assert allocated() == 8000
    del result
    assert allocated() == 4000


def test_numpy_resizes_unpickles_and_zeroes(installed):
    arrays = [np.empty(0), np.zeros((0, 3)), np.fromstring("", sep=" "), np.arange(9)]
    arrays += pickle.loads(pickle.dumps(arrays))
    arrays[3].resize(100_000, refcheck=False)
    assert arrays[3][:10].tolist() == [*range(9), 0]
    arrays[3].resize(0, refcheck=False)
    del arrays
    assert allocated() == 0
    for nbytes in (100, MiB, 40 * MiB + 5):
        np.ones(nbytes, np.uint8)
        assert not np.zeros(nbytes, np.uint8).any()


def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU(), torch.nn.Conv2d(8, 2, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.randn(4, 3, 32, 32)).square().mean().backward()
        optimizer.step()
    return b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())


def test_training_gives_the_same_bits(cpu):
    expected = train()
    with memory.install():
        assert train() == expected
    assert memory.stats(cpu).allocations > 50


def test_onednn_memory_may_be_freed_on_the_other_side_of_a_switch(cpu):
    before = torch.ones(1000).to_mkldnn()
    with memory.install():
        during = torch.ones(1000).to_mkldnn()
        assert (before + during).to_dense().sum() == 2000
        del before
    del during
    assert allocated() == 0


def test_save_load_and_share_memory(installed):
    file = io.BytesIO()
    torch.save(torch.arange(1000), file)
    file.seek(0)
    loaded = torch.load(file)
    assert allocated() == 8000
    assert loaded.share_memory_().is_shared()
    assert (allocated(), loaded.tolist()) == (0, list(range(1000)))


def test_the_profiler_sees_memory(installed):
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.empty(MiB, dtype=torch.uint8)
    usage = {event.key: event.self_cpu_memory_usage for event in profile.key_averages()}
    assert (usage["aten::empty"], usage["[memory]"]) == (MiB, -MiB)


@unsanitized
def test_compiled_code_is_counted():
    code = """
        import torch, memory
        memory.init(), memory.install()
        x, compiled = torch.rand(1000), torch.compile(lambda x: x.sin() * 2, fullgraph=True)
        torch.testing.assert_close(compiled(x), x.sin() * 2)
        with memory.measure("cpu") as scope:
            compiled(x)
        print(scope.peak)
    """
    result = python("-c", code.replace("\n        ", "\n"), loaded="torch._dynamo", timeout=600)
    assert result.stdout.strip() == "4000", result.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers(installed, method):
    data = torch.arange(64_000).view(64, -1)
    loader = torch.utils.data.DataLoader(data, 8, num_workers=1, multiprocessing_context=method)
    assert torch.equal(torch.cat(list(loader)), data)


@unsanitized
def test_dropped_tensors_go_back_with_no_call_made():
    code = """
        import psutil, torch, memory
        from helpers import MiB, eventually
        memory.init(idle_seconds=0.2), memory.install()
        rss = lambda: psutil.Process().memory_info().rss
        torch.ones(MiB)
        before = rss()
        tensors = [torch.ones(n * 1000) for n in range(400)]
        grown = rss() - before
        del tensors
        print(grown > 250 * MiB, eventually(lambda: rss() - before < grown / 10))
    """
    assert child(code) == "True True"


def test_exit_with_tensors_and_arrays_everywhere():
    code = """
        import atexit, threading, numpy, torch, memory
        memory.init(), memory.install()
        cycle = [torch.ones(100_000), numpy.ones(100_000)]
        cycle.append(cycle)
        atexit.register(lambda: print(int(torch.ones(7).sum())))
        def busy():
            while True:
                numpy.ones(1000)
        threading.Thread(target=busy, daemon=True).start()
    """
    assert child(code) == "7"


def test_tiny_blocks_set_aside_for_their_threads_are_free_and_hold_nothing_back(installed):
    together(*[lambda: len([np.empty(n, np.uint8) for n in range(1, 600)])] * 8)
    states = {b["state"] for segment in memory.snapshot()["segments"] for b in segment["blocks"]}
    assert (states, memory.stats("cpu").cached) == ({"inactive"}, reserved())
    assert memory.release() > 0 == reserved()


@unsanitized
@pytest.mark.parametrize("nbytes", [MiB + 64, 16 * MiB])
def test_zeros_cost_nothing_until_they_are_written(installed, nbytes):
    before = memory.stats("cpu").rss
    arrays = [np.zeros(nbytes, np.uint8) for _ in range(256 * MiB // nbytes)]
    assert memory.stats("cpu").rss - before < 32 * MiB
    arrays[0][::5000] = 1  # partly resident
    del arrays[0]
    assert not np.zeros(nbytes, np.uint8).any()


def test_arrays_shrink_under_a_limit_and_grow_with_few_moves(installed):
    memory.set_limit("cpu", 10 * MiB)
    array, addresses = np.ones(8 * MiB, np.uint8), set()
    array.resize(4 * MiB, refcheck=False)
    with pytest.raises(MemoryError):
        array.resize(11 * MiB, refcheck=False)
    assert (allocated(), memory.stat_peak("allocated", "cpu") < 8 * MiB + 100) == (4 * MiB, True)
    memory.set_limit("cpu", None)
    for nbytes in range(4 * MiB, 64 * MiB, 100_000):
        array.resize(nbytes, refcheck=False)
        addresses.add(array.ctypes.data)
    assert len(addresses) < 15
    assert (array[: 4 * MiB].all(), allocated()) == (True, array.nbytes)


@pytest.mark.parametrize("nbytes", [2000, 600_000, 6 * MiB])
def test_an_array_grows_within_a_limit_that_has_no_room_for_two(installed, nbytes):
    array, _neighbour = np.full(nbytes, 7, np.uint8), np.empty(nbytes, np.uint8)
    memory.set_limit("cpu", 2 * nbytes + 1000)
    array.resize(nbytes + 1000, refcheck=False)
    assert allocated() == 2 * nbytes + 1000
    assert bytes(array) == b"\7" * nbytes + bytes(1000)


def test_tiny_blocks_are_aligned_tagged_and_in_the_snapshot(installed):
    with memory.tag("tiny"):
        tagged = [np.empty(n, np.uint8) for n in range(1, 1100, 7)]
    tensors = [torch.empty(n, dtype=torch.uint8) for n in range(1, 1100, 7)]
    assert not any(
        t.data_ptr() % 64 or a.ctypes.data % 16 for t, a in zip(tensors, tagged, strict=True)
    )
    blocks = [b for segment in memory.snapshot()["segments"] for b in segment["blocks"]]
    live = {(b["address"], b["requested_size"], "tags" in b) for b in blocks if b["requested_size"]}
    assert live == {(a.ctypes.data, a.nbytes, True) for a in tagged} | {
        (t.data_ptr(), t.nbytes, False) for t in tensors
    }
    assert sum(b["size"] for b in blocks) == reserved()
    del tagged
    assert memory.tag_stats("cpu")["tiny"].current == 0


def test_numpys_own_failure_does_not_get_the_figures_of_an_earlier_one(cpu):
    with memory.install(), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 58)
    with pytest.raises(MemoryError, match=r"^Unable to allocate 1\.00 EiB"):
        np.empty(1 << 60, np.uint8)


def test_devices_must_be_a_bool_and_alone_ask_nothing_of_the_cpu():
    memory.init(strategy={"cpu": "direct"}, sim_devices=1)
    with pytest.raises(memory.InvalidTypeError, match="devices must be True or False, got 0"):
        memory.install(devices=0)
    with memory.install(torch=False, numpy=False, devices=True):
        held = torch.empty(10), memory.alloc("sim", 7)
        assert (allocated("cpu"), allocated("sim")) == (0, held[1].nbytes)
