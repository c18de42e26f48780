"""The torch back end's own code, on stand-ins for the vendors that have no simulated driver."""

import gc
import os
from types import SimpleNamespace

import pytest
import torch
from helpers import MiB, allocated, child, filled, pattern, read, reserved
from stand_ins import CAPACITY, REAL, VENDORS, DeviceTensor, Driver

import device_contexts
import memory
from memory import Place
from memory.testing import check_backend

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="a real one is present")
with_streams = pytest.mark.parametrize("driver", ["amd", "intel"], indirect=True)
amd = pytest.mark.parametrize("driver", ["amd"], indirect=True)


@pytest.fixture(params=VENDORS)
def driver(request, monkeypatch):
    yield Driver(request.param, monkeypatch)
    memory.shutdown()
    gc.collect()


@pytest.fixture
def ctx(driver):
    memory.init()
    return device_contexts.get()


def true_in_a_forked_child(function):
    if not (pid := os.fork()):
        try:
            os._exit(not function())
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("strategy", ["torch", "pool", "direct"])
def test_it_conforms(driver, strategy):
    memory.init(strategy=strategy, sim_devices=1)
    check_backend(Place(driver.kind, len(driver.cards) - 1))
    memory.release()
    assert (any(driver.used), driver.pinned) == (False, {})


def test_the_summary(driver, ctx):
    expected = {
        "amd": "cuda:0: MI300X. Memory: 0.250 GiB. Architecture: gfx942. ROCm Toolkit: 9.9.",
        "intel": "xpu:0: Arc B580. Memory: 0.250 GiB. Architecture: xe_500400. Intel Toolkit: 9.9.",
        "apple": "mps:0: Apple M3. Memory: 0.250 GiB. Architecture: metal.",
    }
    assert ctx.summary().startswith(expected[driver.vendor])
    assert (ctx.info.vendor, ctx.device) == (driver.vendor, torch.device(driver.kind, 0))
    assert ctx.info.capability is None


@with_streams
def test_info_follows_a_switch_made_through_torch_and_survives_a_fork(driver, ctx):
    assert device_contexts.info().place is ctx.place
    getattr(torch, driver.kind).set_device(1)
    second = device_contexts.info()
    assert second.place is Place(driver.kind, 1)
    assert second.architecture in second.name
    assert true_in_a_forked_child(lambda: device_contexts.info() is second)


@with_streams
def test_counting_starts_no_driver_and_is_fresh(driver, monkeypatch):
    memory.init()
    assert len(device_contexts.places()) == 4
    assert device_contexts.current_place() is Place(driver.kind, 0)
    assert memory.stats(f"{driver.kind}:1").torch_allocated == memory.release() == 0
    monkeypatch.setenv("STAND_IN_VISIBLE_DEVICES", "0")
    assert len(device_contexts.places()) == 3
    with pytest.raises(memory.PlaceError):
        memory.alloc(f"{driver.kind}:1", 1)
    assert not driver.is_initialized()
    assert true_in_a_forked_child(lambda: read(filled(driver.kind, b"abc")) == b"abc")
    memory.init_devices([driver.kind])
    assert driver.is_initialized()


def test_blocks_share_torchs_cache_and_storage(driver, ctx):
    tensor = ctx.empty(MiB)[5:].detach()
    assert allocated(ctx.place) == driver.used[0] == MiB
    other = torch.empty(100, device=ctx.device)
    assert memory.stats(ctx.place).torch_allocated == MiB + other.nbytes
    del tensor
    assert (allocated(ctx.place), memory.usage(ctx.place).free) == (0, CAPACITY - MiB - 400)
    assert memory.release(ctx.place) == MiB


def test_each_vendors_refusal_becomes_ours(ctx):
    with pytest.raises(memory.OutOfMemoryError, match="Cause: the device"):
        ctx.empty(CAPACITY + 1)
    assert ctx.empty(CAPACITY).nbytes == CAPACITY


@with_streams
def test_scopes_over_torchs_figures_nest(ctx):
    torch.empty(8 * MiB, device=ctx.device)
    with memory.measure(ctx.place, "torch_allocated") as outer:
        torch.empty(2 * MiB, device=ctx.device)
        with memory.measure(ctx.place, "TORCH_ALLOCATED") as inner:
            kept = torch.empty(MiB // 4, device=ctx.device)
    assert (outer.peak, inner.peak, outer.delta) == (8 * MiB, MiB, kept.nbytes)


@pytest.mark.parametrize("driver", ["apple"], indirect=True)
def test_mps_says_what_it_lacks(driver):
    memory.init(strategy={"mps": "pool"})
    with pytest.raises(memory.InvalidValueError, match="must be torch, got 'pool'"):
        memory.alloc("mps", 1)
    memory.init(strategy={"mps": "torch"})
    for lacking in (
        lambda: memory.stat_peak("torch_allocated", "mps"),
        lambda: filled("mps", b"x").ptr,
    ):
        with pytest.raises(memory.UnsupportedError, match="mps"):
            lacking()
    assert not memory.device_info("pinned").page_locked


@with_streams
def test_torch_streams_map_to_ours_and_record_stream_is_forwarded(driver, ctx):
    side = ctx.new_stream(priority=-1)
    plain = torch.Stream(side.native.stream_id, 0, side.native.device_type)
    block, foreign = memory.alloc(ctx.place, 8, stream=plain), torch.empty(1, device=ctx.device)
    assert (side.priority, memory.in_same_stream(block, side)) == (-1, True)
    assert not memory.in_same_stream(block, ctx.stream.native)
    for each in (block, block.tensor(torch.uint8)[2:], foreign):
        memory.record_stream(each, ctx.stream)
    assert driver.recorded == [ctx.stream.native] * 3
    with getattr(torch, driver.kind).stream(side.native):
        assert ctx.current_stream() is side


@with_streams
@pytest.mark.parametrize("strategy", ["torch", "pool"])
def test_a_queued_copy_keeps_its_ends(driver, strategy):
    memory.init(strategy={driver.kind: strategy})
    ctx, data = device_contexts.get(), pattern(1000)
    side, target = ctx.new_stream(), memory.alloc(ctx.place, 1000)
    event = memory.copy(target, bytearray(data), stream=side)
    _overwriting = [bytearray(1000) for _ in range(10)]
    assert side.native.done < len(side.native.jobs)
    event.synchronize()
    assert read(target) == data


@amd
@pytest.mark.parametrize(
    ("code", "error"), [(2, memory.OutOfMemoryError), (304, MemoryError), (1, memory.BackendError)]
)
def test_a_failed_pin_is_never_handed_out(driver, ctx, code, error):
    driver.pin_error = code
    with pytest.raises(error):
        memory.alloc("pinned", 1)
    assert reserved("pinned") == 0
    driver.pin_error = 0
    with memory.alloc("pinned", 64 * MiB + 1) as block:
        assert driver.pinned == {block.ptr: 66 * MiB}
    assert (memory.release("pinned"), driver.pinned) == (66 * MiB, {})


@with_streams
def test_a_memory_query_that_raises_invents_no_figure(driver, ctx):
    def refuse(device):
        raise RuntimeError("the card does not say")

    getattr(torch, driver.kind).mem_get_info = refuse
    with pytest.raises(memory.UnsupportedError, match=r"unsupported on .*the card does not say"):
        memory.usage(ctx.place)
    with pytest.raises(memory.OutOfMemoryError, match=r"refused the request\. "):
        ctx.empty(CAPACITY + 1)


def test_a_torch_with_no_xpu_module(monkeypatch):
    monkeypatch.delattr(torch, "xpu")
    memory.init()
    assert device_contexts.get().empty(3).device.type == "cpu"
    with pytest.raises(memory.PlaceError, match="'xpu'"):
        memory.alloc("xpu", 1)


def test_the_stand_ins_refuse_what_torch_would(driver):
    module = getattr(torch, driver.kind)
    assert vars(module).keys() <= vars(REAL[driver.kind]).keys()
    with pytest.raises(TypeError):
        module.synchronize(0, 1)


def test_a_private_use_device_written_in_python():
    assert child("import private_use; private_use.main()") == "ok"


@amd
def test_a_queued_copy_leaves_torchs_own_tensors_to_torch(driver, ctx):
    side, staged = ctx.new_stream(), memory.alloc("pinned", 400)
    for make in (lambda: torch.empty(100, device=ctx.device), lambda: ctx.empty(400)):
        memory.copy(staged, make(), stream=side)
        assert (driver.used[0], driver.recorded.pop()) == (0, side.native)


@pytest.mark.parametrize("driver", ["apple"], indirect=True)
def test_supplied_tensors_with_no_address_cannot_share_a_storage(ctx):
    slab = torch.empty(100, device=ctx.device)
    memory.allocator_facade().set("mps", SimpleNamespace(allocate=lambda n: slab, release=int))
    memory.alloc("mps", 1)
    with pytest.raises(memory.InvalidValueError, match="shares its storage"):
        memory.alloc("mps", 1)


@with_streams
def test_virtual_memory_is_refused_by_name(driver, ctx):
    with pytest.raises(memory.UnsupportedError, match=f"{driver.kind}.*max_nbytes"):
        ctx.buffer(max_nbytes=MiB)


@with_streams
def test_a_copy_with_no_stream_and_a_dlpack_consumer_wait_for_the_blocks_stream(driver, ctx):
    side, data = ctx.new_stream(), filled("pinned", b"abc")
    block = memory.alloc(ctx.place, 3, stream=side)
    memory.copy(block, data, stream=side)
    assert read(block.tensor(torch.uint8)) == b"abc"
    memory.copy(block, data, stream=side)
    memory.get_backend(ctx.place)._exports.order_consumer(side, {})
    ctx.stream.synchronize()
    assert side.native.done == len(side.native.jobs)


@amd
@pytest.mark.parametrize("stream", [1, 2])
def test_rocm_has_none_of_cudas_special_dlpack_streams(ctx, stream):
    with pytest.raises(memory.InvalidValueError, match=f"no stream {stream}"):
        ctx.buffer(1).__dlpack__(stream=stream)


@with_streams
def test_a_context_keeps_its_work_in_a_capture(driver, ctx):
    with ctx.new_stream() as captured:
        driver.capturing = captured.native
        with ctx:
            assert ctx.current_stream() is captured
        assert memory.in_same_stream(ctx.buffer(3), captured)
        driver.capturing = None


@pytest.mark.parametrize("driver", ["apple"], indirect=True)
def test_a_handle_of_mps_is_never_taken_for_an_address(ctx):
    host = memory.alloc("cpu", 100).tensor(torch.uint8)
    assert memory.place_of(host.as_subclass(DeviceTensor)) is ctx.place  # the same number
    block = memory.alloc(ctx.place, 100)
    assert memory.in_same_stream(block.tensor(torch.uint8)[7:], ctx.stream)
    pointer = block.tensor(torch.uint8).data_ptr()
    assert pointer not in [segment["address"] for segment in memory.snapshot()["segments"]]
