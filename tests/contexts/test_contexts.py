import attrs
import numpy as np
import pytest
import torch
from helpers import GiB, MiB, allocated, child, together

import device_contexts
import memory
from device_contexts import DeviceContextPool, current_place, info, set_current, use
from memory import Place

UNLIKE = [("NVIDIA H100", "sm_90", "80GiB"), ("AMD Instinct MI300X", "gfx942", "192GiB")]


def test_a_context_gives_tensors_buffers_and_allocators(place):
    ctx = device_contexts.get(place)
    assert ctx is device_contexts.get(str(place))
    assert (ctx.place, ctx.device, ctx.info.place) == (place, torch.device("cpu"), place)
    tensor, buffer, block = ctx.empty((3, 4), torch.int16), ctx.buffer(6), ctx.allocator.allocate(2)
    assert (tensor.shape, tensor.dtype) == ((3, 4), torch.int16)
    assert [memory.place_of(x) for x in (tensor, buffer, block)] == [place] * 3
    assert allocated(place) == 32
    assert ctx.host_allocator.allocate(1).place is Place("cpu")
    assert ctx.pinned_allocator.allocate(1).place is Place("pinned")


def test_empty_cache_gives_back_its_own_place(sim):
    memory.alloc(sim, 4 * MiB), memory.alloc("cpu", 2 * MiB)
    assert device_contexts.get(sim).empty_cache() == 4 * MiB
    assert memory.release() == 2 * MiB


def test_a_cell_builds_once_whatever_the_threads(sim):
    cells, calls = {}, []
    memory.emplace_device_contexts(cells, ["cpu", "sim:1"], lambda p: calls.append(p) or object())
    cell = cells[Place("sim", 1)]
    assert (cell.built, calls) == (False, [])
    assert len(set(together(*[cell.get] * 8))) == 1
    assert [parts.place for parts in calls] == [Place("sim", 1)]
    memory.emplace_device_contexts(cells, ["sim:1"], print)
    assert cells[Place("sim", 1)] is cell


def test_a_failed_build_is_tried_again_and_a_circular_one_refused(cpu):
    cells, divisors = {}, [1, 0]
    memory.emplace_device_contexts(cells, [cpu], lambda parts: 1 / divisors.pop())
    with pytest.raises(ZeroDivisionError):
        cells[cpu].get()
    assert cells[cpu].get() == 1
    cells.clear()
    memory.emplace_device_contexts(cells, [cpu], lambda parts: cells[cpu].get())
    with pytest.raises(memory.StateError, match="that it is making"):
        cells[cpu].get()


def test_a_bad_place_emplaces_nothing(sim):
    cells = {}
    with pytest.raises(memory.PlaceError, match="sim:7"):
        memory.emplace_device_contexts(cells, ["cpu", "sim:7"], print)
    with pytest.raises(memory.InvalidTypeError, match="'cpu'"):
        memory.emplace_device_contexts(cells, "cpu", print)
    assert cells == {}


@pytest.mark.parametrize("options", [{}, {"own_stream": True}, {"stream_priority": -1}])
def test_the_stream_is_the_default_one_unless_asked(sim, options):
    shared = device_contexts.get(sim)
    with shared.new_stream():
        ctx = DeviceContextPool([sim], **options).get(sim)
    assert (ctx.stream is shared.stream) == (not options)
    assert ctx.stream.priority == options.get("stream_priority", 0)
    assert memory.in_same_stream(ctx.empty(8), ctx.stream)


@pytest.mark.parametrize(("places", "text"), [(["sim:0"], "has sim:0, and"), ([], "no place")])
def test_a_pool_serves_only_its_places(sim, places, text):
    with pytest.raises(memory.PlaceError, match=text):
        DeviceContextPool(places).get("sim:1")


def test_get_changes_nothing_and_guards_put_all_back(sim):
    first, second = device_contexts.get(), DeviceContextPool(own_stream=True).get("sim:1")
    default = second.current_stream()
    assert first.place is current_place() is sim
    with use("sim:1"):
        assert device_contexts.get().place is device_contexts.get("sim").place is second.place
        assert second.current_stream() is default
    with pytest.raises(KeyError), second:
        assert (current_place(), second.current_stream()) == (second.place, second.stream)
        assert memory.alloc("sim", 1).place is second.place
        with use("cpu"):
            assert device_contexts.get().place is Place("cpu")
        raise KeyError
    assert (current_place(), second.current_stream()) == (sim, default)


def test_places_and_the_default_without_an_accelerator():
    code = """
        import memory, device_contexts
        memory.init()
        print(*device_contexts.places(), device_contexts.get().place)
    """
    assert child(code, env={"CUDA_VISIBLE_DEVICES": ""}) == "cpu pinned cpu"


def test_info_follows_each_threads_current_device():
    memory.init(sim_devices=UNLIKE)

    def ask(*indices):
        return [set_current(f"sim:{i}") or info().architecture for i in indices]

    assert ask(0, 1, 0) == ["sm_90", "gfx942", "sm_90"]
    first, second = together(lambda: ask(*[0] * 500), lambda: ask(*[1] * 500))
    assert (set(first), set(second)) == ({"sm_90"}, {"gfx942"})
    assert (info("sim").capability, info("sim:1").capability) == ((9, 0), None)
    with use("sim:1"):
        assert (info("sim").vendor, info().total_memory) == ("amd", 192 * GiB)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        info().name = "other"


def test_info_is_cached_for_any_number_of_devices_and_free_memory_is_not():
    memory.init(sim_devices=[{"name": f"card {i}"} for i in range(40)])
    first = [info(f"sim:{i}") for i in range(40)]
    assert [each.name for each in first] == [f"card {i}" for i in range(40)]
    assert all(info(each.place) is each for each in first)
    before = memory.usage("sim:39").free
    with memory.alloc("sim:39", 4 * MiB):
        assert memory.usage("sim:39").free == before - 4 * MiB


def test_info_forgets_the_devices_of_an_earlier_init():
    for device in UNLIKE:
        memory.init(sim_devices=[device])
        assert info().name == info("sim:0").name == device[0]
        memory.shutdown()


def test_info_and_contexts_work_after_a_fork():
    code = f"""
        import os, memory, device_contexts as dc
        memory.init(sim_devices={UNLIKE})
        dc.info(), dc.get().stream.launch(int), dc.get().synchronize()
        if os.fork() == 0:
            dc.set_current("sim:1")
            dc.get("sim:0").stream.launch(print, dc.info().architecture)
            dc.get("sim:0").synchronize()
        else:
            os.wait()
            print(dc.info().architecture)
    """
    assert child(code, env={"PYTHONWARNINGS": "ignore"}).split() == ["gfx942", "sm_90"]


@pytest.mark.parametrize("place", [None, "sim", Place("sim")], ids=repr)
def test_info_does_not_break_a_compiled_graph_or_go_stale_in_it(place):
    memory.init(sim_devices=UNLIKE)
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="eager")
    def scaled(x):
        return x * info(place).warp_size + (info("sim:1").architecture == "gfx942")

    assert scaled(torch.ones(1)).item() == 33
    for switch in (use("sim:1"), device_contexts.get("sim:1").stream):
        with switch:
            assert scaled(torch.ones(1)).item() == 65
        assert scaled(torch.ones(1)).item() == 33


def test_compiled_info_follows_a_switch_made_through_torch(cpu, monkeypatch):
    current = [0]
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current[0], raising=False)
    template = info("cpu")
    compiled = torch.compile(lambda x: x + info("cuda").warp_size, fullgraph=True, backend="eager")
    with memory.MemoryUtils.instance().override(
        current_place=lambda place: Place("cuda", current[0]),
        device_info=lambda place: attrs.evolve(template, place=place, warp_size=place.index),
    ):
        for current[0] in (0, 1, 0):
            assert compiled(torch.zeros(1)).item() == current[0]


@pytest.mark.parametrize(
    ("name", "architecture", "start"),
    [
        ("NVIDIA H100", "sm_90", "NVIDIA H100. Memory: 1.000 GiB. Compute capability: 9.0."),
        ("", "sm_86", "NVIDIA sm_86 GPU."),
        ("", "gfx1151", "AMD gfx1151 GPU."),
        (" AMD Radeon(TM) graphics. ", "gfx1151", "AMD gfx1151 GPU."),
        ("AMD Radeon Graphics (radeonsi)", "gfx1100", "AMD gfx1100 GPU."),
        ("AMD Radeon RX 7900 XTX", "gfx1100", "AMD Radeon RX 7900 XTX."),
        ("", "sim", "SIM device."),
    ],
)
def test_the_summary_always_has_a_useful_name(name, architecture, start):
    memory.init(sim_devices=[(name, architecture)])
    assert device_contexts.get().summary().startswith(f"sim:0: {start}")


def test_an_int_is_an_index_of_the_current_accelerators_kind(sim):
    assert device_contexts.get(1) is device_contexts.get("sim:1")
    assert device_contexts.get(np.argmax([0, 1])) is device_contexts.get(1)
    assert device_contexts.info(1).place is device_contexts.DeviceContextPool().get(1).place
    with device_contexts.use("cpu"), device_contexts.use(1) as place:
        assert str(place) == "sim:1"
    for bad, error in ((2, memory.PlaceError), (-1, memory.PlaceError), (True, TypeError)):
        with pytest.raises(error, match=str(bad)):
            device_contexts.get(bad)
    memory.shutdown(), memory.init()
    assert device_contexts.get(0).place is device_contexts.current_place()


def test_freest_goes_by_headroom(sim):
    assert device_contexts.freest() is sim
    with memory.alloc(sim, 2**26):
        assert str(device_contexts.freest()) == "sim:1"
        memory.set_limit("sim:1", 2**20)
        assert device_contexts.freest("sim") is sim
    assert str(device_contexts.freest("cpu")) == "cpu"
    with pytest.raises(memory.PlaceError, match="no 'mps:0'"):
        device_contexts.freest("mps")


def test_a_stream_says_what_it_cannot_do(sim):
    host, simulated = device_contexts.get("cpu").stream, device_contexts.get(sim).stream
    for call in (lambda: simulated.ptr, simulated.__cuda_stream__, host.pause, host.resume):
        with pytest.raises(memory.UnsupportedError, match=r"sim:0|cpu"):
            call()
