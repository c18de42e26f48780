"""install(loaders=True): a DataLoader gives torch's batches, through the shared place."""

import gc
import multiprocessing
import os
import threading
from multiprocessing.reduction import ForkingPickler

import loader_cases as cases
import numpy as np
import pytest
import torch
from helpers import MiB, allocated, child, eventually, in_own_mounts, python, shared_files
from loader_cases import Items
from torch.utils.data import DataLoader

import memory
from memory.loader.workers import _DoneEvent

pytestmark = pytest.mark.filterwarnings("ignore:.*sparse invariant:UserWarning")


@pytest.fixture(autouse=True)
def _installed():
    memory.init()
    gc.collect()
    memory.release("shared")
    memory.install(loaders=True)


def loader(dataset, batch_size=4, **options):
    return DataLoader(dataset, batch_size, **{"num_workers": 2, "timeout": 120} | options)


def described(value, seen):
    """All that a user could tell two batches apart by."""
    if isinstance(value, torch.Tensor) and value.is_meta:
        return value.shape, value.dtype
    if isinstance(value, torch.Tensor) and value.is_nested:
        return [part.numpy().tobytes() for part in value.unbind()]
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return value.layout, value.to_dense().tolist()
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        whole = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
        shape = value.shape, value.stride(), value.storage_offset()
        alias = (
            seen.setdefault(storage.data_ptr(), len(seen)),
            seen.setdefault(id(value), len(seen)),
        )
        return type(value), value.dtype, value.requires_grad, shape, alias, whole
    if isinstance(value, np.ndarray):
        alias = seen.setdefault(value.ctypes.data, len(seen))
        flags = value.strides, value.flags.writeable, value.flags.aligned
        return type(value), value.dtype, flags, alias, value.tolist()
    if isinstance(value, cases.Box):
        return described(value.inside, seen)
    if isinstance(value, dict):
        return {key: described(item, seen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [described(item, seen) for item in value]
    return value


def same_as_torch(make, epochs=1):
    """Gives our batches, which have outlived their loader."""

    def run():
        torch.manual_seed(0)
        made = make()
        return [batch for _ in range(epochs) for batch in made]

    ours = run()
    memory.uninstall()
    theirs = run()
    assert ours and [described(each, {}) for each in ours] == [
        described(each, {}) for each in theirs
    ]
    return ours


def is_on_shared(value):
    return str(memory.place_of(value)) == "shared"


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_default_collation_under_each_start_method(method, persistent):
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    batches = same_as_torch(
        lambda: loader(Items(18, cases.sample), shuffle=True, **options), epochs=1 + persistent
    )
    for batch in batches:
        assert all(map(is_on_shared, (batch["image"], batch["marked"], *batch["nested"][0])))


def test_a_custom_collate_function_keeps_strides_aliases_and_arrays():
    batch = same_as_torch(lambda: loader(range(12), collate_fn=cases.oddities))[0].inside
    assert all(map(is_on_shared, (*batch["aliases"], batch["parameter"])))


@pytest.mark.parametrize("batch_size", [None, 3])
def test_an_iterable_dataset(batch_size):
    assert all(map(is_on_shared, same_as_torch(lambda: loader(cases.Stream(), batch_size))))


def test_the_file_system_strategy_makes_no_difference(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_system")
    assert all(map(is_on_shared, loader(Items(8, cases.image))))


def test_loaders_need_neither_hook():
    memory.shutdown()
    memory.init(strategy="direct")
    with memory.install(torch=False, numpy=False, loaders=True):
        assert all(map(is_on_shared, loader(Items(8, cases.image))))
    assert not any(map(is_on_shared, loader(Items(8, cases.image))))


def test_several_loaders_at_once():
    loaders = [loader(Items(24, lambda i, k=k: cases.megabyte(100 * k + i))) for k in range(3)]
    for step, batches in enumerate(zip(*loaders, strict=True)):
        for k, batch in enumerate(batches):
            assert batch.unique().tolist() == [100 * k + 4 * step + i for i in range(4)]


def test_views_of_one_large_tensor_do_not_each_bring_a_copy_of_it():
    table = torch.arange(4 * MiB, dtype=torch.int32).view(256, -1)
    rows = list(loader(Items(256, lambda i: table[i]), None))
    assert torch.equal(torch.stack(rows), table)
    assert len({row.untyped_storage().data_ptr() for row in rows}) == 2


def test_a_constant_in_every_batch_is_copied_twice_at_most():
    constant = cases.megabyte(1)
    batches = list(loader(Items(20, lambda i: constant), None, num_workers=1))
    assert len({batch.data_ptr() for batch in batches}) == 2


def test_a_dataset_of_ready_tensors_does_not_pile_up_in_shared_memory():
    memory.set_limit("shared", 8 * MiB)
    ready = [cases.megabyte(i) for i in range(30)]
    made = loader(Items(30, lambda i: ready[i][None]), None, num_workers=1, persistent_workers=True)
    assert [int(batch[0, 0]) for _ in range(3) for batch in made] == list(range(30)) * 3


def test_a_batch_is_shared_already_so_arrays_on_it_survive_share_memory():
    arrays = []
    for batch in loader(Items(12, cases.megabyte), 1):
        arrays.append(batch.numpy())
        assert batch.is_shared() and batch.share_memory_().data_ptr() == arrays[-1].ctypes.data
    assert [array[0, -1] for array in arrays] == list(range(12))
    assert not batch.clone().is_shared() and batch.clone().share_memory_().is_shared()


def test_an_array_stays_good_when_the_tensor_under_it_is_moved():
    def make(i):
        tensor = cases.megabyte(i)
        return cases.Box([tensor[:5], tensor, torch.zeros(1 << 18), tensor.numpy()])

    for i, batch in enumerate(loader(Items(6, make), None)):
        assert (batch.inside[3] == i).all()


def test_what_the_program_shares_keeps_its_meaning():
    counts, mine = torch.zeros(4).share_memory_(), memory.alloc("shared", 4).tensor(torch.float32)
    queue = multiprocessing.Queue()
    echo = torch.zeros(1)

    def make(i):
        counts[i] = 1
        if i == 0:
            queue.put(echo)
        return cases.Box((counts, mine, echo.clone()))

    batches = iter(loader(Items(8, lambda i: make(i % 4)), None, num_workers=1, prefetch_factor=1))
    shared, ours, _ = next(batches).inside
    assert not is_on_shared(shared) and ours.data_ptr() == mine.data_ptr()
    sent = queue.get(timeout=60)
    assert not is_on_shared(sent)
    sent.fill_(9)
    assert [batch.inside[2].item() for batch in batches][-1] == 9
    assert counts.tolist() == shared.tolist() == [1] * 4


def test_a_workers_error_is_torchs_and_the_loop_can_go_on():
    batches = iter(loader(Items(12, cases.fails)))
    next(batches)
    with pytest.raises(KeyError, match=r"(?s)DataLoader worker process 1.*no item 5"):
        next(batches)
    assert [batch[0, 0, 0, 0] for batch in batches] == [8]


def test_a_workers_death_is_torchs_error():
    child("""
        import torch, memory, loader_cases as cases, pytest
        from torch.utils.data import DataLoader
        memory.init()
        memory.install(loaders=True)
        batches = iter(DataLoader(cases.Items(400, cases.dies), 4, num_workers=2))
        with pytest.raises(RuntimeError, match=r"DataLoader worker \\(pid.*(Killed|unexpectedly)"):
            list(batches)
    """)


@pytest.mark.parametrize("dataset", ["Items(2, torch.tensor)", "Stream()"])
def test_a_worker_that_dies_with_any_lock_held_does_not_hang_the_loop(dataset):
    child(f"""
        import itertools, mmap, os, signal, sys, time, torch, memory
        from loader_cases import Items
        memory.init()
        memory.install(loaders=True)

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.arange(2))

        def die_at_fatal_lock(_):
            taken = itertools.count()
            def profile(frame, event, function):
                if (
                    event == "c_return"
                    and function.__qualname__ in ("SemLock.acquire", "SemLock.__enter__")
                    and next(taken) == fatal
                ):
                    died[fatal] = 1
                    time.sleep(0.1)
                    os.kill(os.getpid(), signal.SIGKILL)
            sys.setprofile(profile)

        died = mmap.mmap(-1, 100)
        for fatal in range(100):
            signal.alarm(60)
            torch.multiprocessing.set_start_method("fork", force=True)
            batches = torch.utils.data.DataLoader(
                {dataset}, None, num_workers=1, worker_init_fn=die_at_fatal_lock
            )
            try:
                assert list(batches) == [0, 1]
            except RuntimeError as error:
                assert died[fatal] and "DataLoader worker (pid" in str(error)
            if not died[fatal]:
                break
        assert 4 < fatal < 99
    """)


def test_a_worker_does_not_miss_the_signal_to_stop_while_the_loader_reads_it():
    event = multiprocessing.Event()
    done = _DoneEvent(event)
    assert not done.is_set()
    event.set()
    assert done.is_set()
    event._cond.acquire(), event._flag.acquire()  # half of Event.is_set()
    threading.Timer(0.05, lambda: (event._flag.release(), event._cond.release())).start()
    assert done.is_set()


def test_a_batch_that_cannot_be_pickled_is_an_error_and_holds_nothing():
    memory.set_limit("shared", 3 * MiB)
    dataset = Items(9, lambda i: cases.Box([cases.megabyte(i), (lambda: 0) if i < 8 else 0]))
    batches = iter(loader(dataset, None, num_workers=1))
    for _ in range(8):
        with pytest.raises(Exception, match=r"(?s)worker process 0.*lambda"):
            next(batches)
    assert [batch.inside[0][0] for batch in batches] == [8]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("collate", [None, torch.stack])
def test_no_room_is_an_out_of_memory_error_in_the_loop(collate, method):
    memory.set_limit("shared", MiB)
    options = {"collate_fn": collate, "multiprocessing_context": method, "num_workers": 1}
    batches = iter(loader(Items(4, cases.megabyte), **options))
    with pytest.raises(memory.OutOfMemoryError, match="shared out of memory"):
        next(batches)
    assert not list(batches)


def test_a_loop_left_early_leaves_only_what_it_kept():
    before = sum(shared_files())
    batches = iter(loader(Items(400, cases.megabyte), 8))
    kept = [next(batches) for _ in range(6)][-1]
    workers = multiprocessing.active_children()
    del batches
    assert [each.exitcode for each in workers] == [0, 0]
    assert eventually(lambda: sum(shared_files()) < before + 9 * MiB)
    assert kept.unique().tolist() == list(range(40, 48)) and allocated("shared") == 8 * MiB
    del kept
    assert eventually(lambda: sum(shared_files()) <= before)


def test_memory_follows_what_is_in_flight_when_sizes_vary_and_goes_back_when_idle():
    sizes = np.random.default_rng(0).integers(MiB, 10 * MiB, 300).tolist()
    dataset = Items(300, lambda i: torch.full((sizes[i],), i % 256, dtype=torch.uint8))
    before, peak = sum(shared_files()), 0
    made = loader(dataset, 1, persistent_workers=True)
    for i, batch in enumerate(made):
        assert batch[0, 0] == batch[0, -1] == i % 256
        peak = max(peak, sum(shared_files()) - before)
    del batch
    assert peak < 2 * (3 * 10 + 10) * MiB  # three batches a worker, and the pool's slack
    assert eventually(lambda: sum(shared_files()) < before + 17 * MiB, seconds=8)


def test_ten_thousand_kept_batches_need_few_descriptors():
    child("""
        import resource, torch, memory, loader_cases as cases
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        memory.init()
        memory.install(loaders=True)
        dataset = cases.Items(2000, lambda i: (torch.full((64,), i), i))
        torch.multiprocessing.set_start_method("fork")
        loader = torch.utils.data.DataLoader(dataset, 2, num_workers=2)
        kept = [batch for _ in range(10) for batch in loader]
        values, labels = (torch.cat(part) for part in zip(*kept))
        assert len(kept) == 10_000 and torch.equal(labels, torch.arange(2000).repeat(10))
        assert torch.equal(values, labels[:, None].expand(-1, 64))
    """)


@pytest.mark.parametrize("installed", [True, False])
def test_a_tiny_dev_shm_stops_torch_and_not_us(installed):
    code = f"""
        import os, memory, torch, loader_cases as cases
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        memory.init()
        memory.install(loaders={installed})
        loader = torch.utils.data.DataLoader(cases.Items(64, cases.megabyte), 8, num_workers=2)
        try:
            print(sum(int(batch[:, -1].sum()) for batch in loader))
        except RuntimeError:
            print("failed")
    """
    printed = in_own_mounts("mount -t tmpfs -o size=1m none /dev/shm", code)
    assert printed == (str(sum(range(64))) if installed else "failed")


@pytest.mark.parametrize(("flags", "place"), [([], "shared"), (["--no-loaders"], "cpu")])
def test_run_turns_it_on(tmp_path, flags, place):
    script = tmp_path / "train.py"
    script.write_text(
        "import memory, torch\n"
        "torch.multiprocessing.set_start_method('fork')\n"
        "print(memory.place_of(next(iter(torch.utils.data.DataLoader(range(4), num_workers=1)))))"
    )
    assert python("-m", "memory", "run", *flags, script).stdout.strip() == place


def test_transformers_trainer_reaches_the_same_weights(tmp_path):
    transformers = pytest.importorskip("transformers")

    ids = torch.randint(0, 50, (32, 16), generator=torch.Generator().manual_seed(0))
    dataset = Items(32, lambda i: {"input_ids": ids[i], "labels": ids[i]})
    places = set()

    def train():
        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        model.register_forward_pre_hook(
            lambda _, __, inputs: places.add(str(memory.place_of(inputs["input_ids"]))),
            with_kwargs=True,
        )
        arguments = transformers.TrainingArguments(
            tmp_path, num_train_epochs=2, dataloader_num_workers=2, use_cpu=True, save_strategy="no"
        )
        transformers.Trainer(model, arguments, train_dataset=dataset).train()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    ours = train()
    assert places == {"shared"}
    memory.uninstall()
    assert torch.equal(ours, train())


def test_a_later_fork_has_its_own_copy_of_an_array_and_shares_a_tensor():
    def epochs():
        ready = [(np.full(4096, 8.0), torch.full((4096,), 8.0)) for _ in range(2)]
        cache = list(loader(ready, None, collate_fn=lambda pair: pair))

        def dimmed(i):
            for each in cache[i]:
                each *= 0.5
            return [float(each.mean()) for each in cache[i]]

        return [list(loader(Items(2, dimmed), None)) for _ in range(3)]

    ours = epochs()
    memory.uninstall()
    assert ours == epochs() == [[[4, 4]] * 2, [[4, 2]] * 2, [[4, 1]] * 2]


@pytest.mark.parametrize("kind", ["arrays", "file_system"])
def test_kept_batches_cost_no_descriptor_where_torchs_cost_none(kind):
    child(
        f"""
        import resource, warnings, numpy, torch, memory
        from helpers import eventually, shared_files
        warnings.simplefilter("ignore")
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        memory.init()
        memory.install(loaders=True)
        torch.multiprocessing.set_sharing_strategy("file_system")
        data = numpy.arange(2048.0).reshape(4, 512)
        collate = numpy.stack if {kind!r} == "arrays" else None
        torch.multiprocessing.set_start_method("fork")
        loader = torch.utils.data.DataLoader(data, 2, num_workers=2, collate_fn=collate, timeout=60)
        kept = [batch for _ in range(40) for batch in loader]
        assert (numpy.concatenate(kept) == numpy.tile(data, (40, 1))).all()
        assert eventually(lambda: not shared_files())
    """
    )


def test_a_kept_batch_with_no_descriptor_is_still_forwarded_and_then_freed(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_system")
    before = len(shared_files())
    kept = list(loader(Items(2, cases.megabyte), 1))
    array = kept[0].numpy()
    assert eventually(lambda: len(shared_files()) <= before)
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_descriptor")
    again = list(loader(kept, None))
    ForkingPickler.loads(ForkingPickler.dumps(kept[0])).add_(5)
    assert [each[0, -1] for each in (*again, *kept, array)] == [0, 1, 5, 1, 0]
    del kept, again, array
    assert eventually(lambda: allocated("shared") == 0)


def test_under_named_files_a_forwarded_batch_outlives_its_sender(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_system")
    queue = multiprocessing.Queue()
    forward = lambda: [queue.put(batch) for batch in loader(torch.arange(6.0), 2)]  # noqa: E731
    (process := multiprocessing.get_context("fork").Process(target=forward)).start()
    process.join(60)
    assert [queue.get(timeout=60).tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]


def test_a_batch_grows_without_reaching_the_next():
    first, second = loader(Items(2, lambda i: torch.full((16,), i)), 1, num_workers=1)
    first.resize_(MiB)[16:] = 9
    assert (first[:16].tolist(), second.tolist()) == ([0] * 16, [[1] * 16])


@pytest.mark.skipif(os.geteuid() != 0, reason="calls chroot")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_worker_that_confines_itself_still_sends_arrays(tmp_path):
    data = np.arange(4096.0).reshape(4, -1)
    made = loader(data, 2, collate_fn=np.stack, worker_init_fn=lambda _: os.chroot(tmp_path))
    assert (np.concatenate(list(made)) == data).all()
