import inspect
import pickle
import pydoc

import attrs
import pytest
import torch
from helpers import MiB, allocated, child, filled, read, together

import device_contexts
import memory
from memory import MemoryMethods, MemoryUtils, Place
from memory import alloc as imported_early
from memory.interface import functions

SLOTS = list(attrs.fields_dict(MemoryMethods))
utils = MemoryUtils.instance()


@pytest.mark.parametrize("name", [name for name in SLOTS if name in memory.__all__])
def test_calls_before_init_name_themselves_and_empty_slots_name_the_slot(name):
    function = getattr(memory, name)
    required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    with pytest.raises(memory.NotInitializedError, match=rf"{name}\(\).*memory\.init\(\)"):
        function(*required)
    utils.init(MemoryMethods())
    with pytest.raises(memory.NotInitializedError, match=f"slot '{name}'"):
        function(*required)


@pytest.mark.parametrize("call", ["get", "info", "places", "current_place"])
def test_cached_lookups_fail_again_after_shutdown(cpu, call):
    getattr(device_contexts, call)()
    memory.shutdown()
    with pytest.raises(memory.NotInitializedError, match=r"memory\.init\(\)"):
        getattr(device_contexts, call)()


def test_the_standard_table_is_full_and_frozen(cpu):
    assert MemoryUtils() is utils
    assert all(callable(getattr(utils.methods, name)) for name in SLOTS)
    assert utils.alloc("cpu", 5).nbytes == 5
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        utils.methods.alloc = None


def test_override_wraps_and_restores(cpu):
    sizes = []

    def spy(place, nbytes):
        sizes.append(nbytes)
        return before.alloc(place, nbytes)

    with pytest.raises(KeyError), utils.override(alloc=spy) as before:
        imported_early("cpu", 1)
        memory.Buffer("cpu", 2)
        raise KeyError
    imported_early("cpu", 3)
    assert sizes == [1, 2]


def test_override_reaches_cached_lookups_and_spares_contexts(cpu):
    context, info = device_contexts.get("cpu"), device_contexts.info("cpu")
    with utils.override(device_info=lambda place: attrs.evolve(info, name="Other")):
        assert device_contexts.info("cpu").name == device_contexts.info().name == "Other"
    assert device_contexts.info("cpu") == info
    assert device_contexts.get("cpu") is context


def test_override_does_not_undo_a_shutdown(cpu):
    with utils.override(usage=None):
        memory.shutdown()
    assert not utils.initialized


def test_bad_tables_are_refused(cpu):
    with pytest.raises(TypeError, match="'aloc'"), utils.override(aloc=print):
        pass
    with pytest.raises(TypeError, match=r"'alloc'.*got 3"):
        MemoryMethods(alloc=3)
    with pytest.raises(TypeError, match=r"got {}"):
        utils.init({})


def test_threads_that_init_at_once_share_one_table():
    tables = together(*[lambda: (memory.init(), utils.methods)[1]] * 8)
    assert {id(table) for table in tables} == {id(utils.methods)}


def test_later_options_apply_until_their_place_is_in_use():
    memory.init(sim_devices=1, limit={"pinned": "1MiB"})
    assert allocated() == 0  # looking is not use
    memory.init(strategy={"cpu": "direct"})
    block = memory.alloc("cpu", 100)
    assert memory.stats("cpu").reserved == 128
    memory.init()
    memory.init(strategy={"cpu": "direct"}, limit={"sim": "50%"}, sim_devices=3)
    assert (memory.get_limit("pinned"), memory.get_limit("sim:2")) == (MiB, 512 * MiB)
    with pytest.raises(memory.StateError, match="cpu is already in use"):
        memory.init(strategy="pool", sim_devices=1)
    assert len(device_contexts.places()) == 5
    assert allocated() == block.nbytes


def test_options_come_from_the_environment_and_arguments_win(monkeypatch):
    monkeypatch.setenv("DEVICE_MEMORY_LIMIT", "cpu=2 MiB, sim=1kb")
    monkeypatch.setenv("DEVICE_MEMORY_SIM_DEVICES", "2")
    memory.init(limit={"sim:1": 7})
    assert memory.is_initialized()
    assert [memory.get_limit(p) for p in ("cpu", "sim:0", "sim:1")] == [2 * MiB, 1000, 7]
    memory.shutdown()
    assert not memory.is_initialized()
    monkeypatch.setenv("DEVICE_MEMORY_IDLE_SECONDS", "soon")
    with pytest.raises(ValueError, match="DEVICE_MEMORY_IDLE_SECONDS='soon'"):
        memory.init()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stratgy": "pool"}, "'stratgy'"),
        ({"strategy": "fast"}, "'fast'"),
        ({"strategy": {"pinned": "torch"}}, "pool or direct, got 'torch'"),
        ({"limit": "8G"}, "'8G'"),
        ({"limit": "101%"}, "'101%'"),
        ({"idle_seconds": -1}, "-1"),
        ({"sim_devices": True}, "True"),
        ({"sim_devices": [{"nam": "x"}]}, "nam"),
        ({"huge_pages": True}, "auto, always, never, got True"),
        ({"debug": "maybe"}, "'maybe'"),
        ({"debug": True, "strategy": "direct"}, "'direct'"),
    ],
)
def test_bad_options_are_named(options, text):
    with pytest.raises(memory.Error, match=text):
        memory.init(**options)
    assert not utils.initialized


@pytest.mark.parametrize("ending", ["shutdown", "new table"])
def test_blocks_outlive_their_table(place, ending):
    block, counter = filled(place, b"kept" * 1000), memory.counter("reserved", place)
    tensor, close = block.tensor(torch.uint8), utils.methods.close
    if ending == "new table":
        utils.init(MemoryMethods())
    memory.shutdown()
    memory.init(sim_devices=1)
    filled(place, bytes(4000))
    assert read(block) == bytes(tensor.numpy()) == b"kept" * 1000
    close()
    del block, tensor
    assert counter.current == 0


def test_importing_and_init_load_nothing_heavy():
    assert (
        child("""
        import sys, memory, device_contexts
        behind = ("memory.allocators", "memory.backends", "memory._native.pool", "memory.bootstrap")
        assert not [name for name in sys.modules if name.startswith(behind)]
        memory.init()
        memory.copy(memory.alloc("cpu", 5), b"hello")
        device_contexts.get("cpu")
        print([name for name in ("torch", "numpy") if name in sys.modules])
    """)
        == "[]"
    )


@pytest.mark.parametrize(
    "text",
    ["cuda:0,1", "cuda:", "cuda:-1", "cuda:0x", "cuda:cuda:0", "cuda:999", "", "cpu:1", "tpu"],
)
def test_bad_places_are_shown(cpu, text):
    with pytest.raises(memory.PlaceError, match=repr(text)):
        memory.alloc(text, 1)


def test_places_are_interned_whatever_their_spelling():
    spellings = [" CUDA:0 ", "gpu:0", "hip:0", "ROCm:00", torch.device("cuda", 0)]
    assert {id(Place.of(each)) for each in spellings} == {id(Place("cuda", 0))}
    assert Place.of("cpu:0") is Place("cpu") is pickle.loads(pickle.dumps(Place("cpu")))
    assert (Place.of("cuda").index, str(Place("cuda", 1))) == (None, "cuda:1")
    with pytest.raises(AttributeError):
        Place("cpu").kind = "cuda"


@pytest.mark.parametrize("value", [0, None, ["cpu"], b"cpu"])
def test_places_of_the_wrong_type_are_shown(cpu, value):
    with pytest.raises(memory.InvalidTypeError, match="a place is"):
        memory.alloc(value, 1)


def test_an_absent_device_lists_those_present(sim):
    with pytest.raises(memory.PlaceError, match=r"'sim:2'.*cpu, pinned, sim:0, sim:1"):
        memory.alloc("sim:2", 1)


def test_the_collector_can_take_a_library_that_was_shut_down():
    code = """
        import gc, memory
        for _ in range(3):
            memory.init(sim_devices=1)
            cycle = [memory.alloc(place, 1) for place in ("cpu", "pinned", "sim")]
            cycle.append(cycle)
            # Once cleared by the collector, a pool would close itself in a freed ledger.
            assert not any(type(each).__name__ == "Pool" for each in gc.get_objects())
            memory.shutdown()
            del cycle
            gc.collect(), gc.collect()
        print(sum(type(each).__name__ == "Arena" for each in gc.get_objects()))
    """
    assert child(code, env={"PYTHONMALLOC": "debug"}) == "0"


def test_each_slot_has_a_plain_function_that_states_its_signature():
    assert set(SLOTS) - set(vars(functions)) == {"configure", "close"}  # init's and shutdown's


@pytest.mark.parametrize("function", [memory.alloc, memory.copy, memory.stat_current])
def test_the_hot_functions_pass_for_plain_ones(function):
    assert pickle.loads(pickle.dumps(function)) is function
    page = "".join(pydoc.render_doc(function, renderer=pydoc.plaintext).split())
    expected = f"{function.__name__}{inspect.signature(function)}".replace(" ", "")
    assert expected.replace("'", "") in page.replace("'", "")  # Python 3.14 shows no quotes
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) missing 1 required"):
        function("cpu")


def test_a_later_limit_option_replaces_one_that_was_set(sim):
    memory.set_limit(sim, 100)
    memory.init(limit={"sim": None})
    assert memory.get_limit(sim) is None
