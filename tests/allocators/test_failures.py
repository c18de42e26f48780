"""A failure at each back-end call in turn."""

import contextlib
import itertools

import pytest
import torch
from helpers import GiB, MiB, allocated, filled, pattern, read, reserved

import device_contexts
import memory
from memory.backends.sim import CALLS
from memory.testing import inject_failure

DATA = pattern(5 * MiB)


def scenario():
    ctx = device_contexts.get("sim:0")
    ctx.summary()
    memory.usage(ctx.place)
    side = ctx.new_stream()
    source = filled("pinned", DATA)
    source.tensor(torch.uint8)
    near, far = ctx.buffer(len(DATA)), memory.alloc("sim:1", len(DATA))
    memory.copy(near, source, stream=side)
    del source
    ctx.stream.wait_stream(side)
    memory.copy(far, near)
    near.resize(6 * MiB)
    memory.record_stream(near, side)
    cache = ctx.buffer(MiB, max_nbytes=GiB)
    cache.sleep()
    cache.wake()
    cache.resize(2 * MiB)
    result = read(far)
    del near, far, cache
    memory.release()
    return result


@pytest.mark.filterwarnings("ignore:.*failed to free")
@pytest.mark.parametrize("strategy", ["pool", "direct"])
@pytest.mark.parametrize("call", CALLS)
def test_counters_stay_exact_and_the_whole_device_usable(call, strategy):
    for after in itertools.count():
        memory.init(sim_devices=[{"capacity": "16MiB"}] * 2, strategy=strategy)
        with inject_failure(call, after=after) as injection, contextlib.suppress(memory.Error):
            assert scenario() == DATA
        assert scenario() == DATA
        for place in device_contexts.places():
            device_contexts.get(place).synchronize()
        memory.release()
        for place in device_contexts.places():
            assert allocated(place) == reserved(place) == 0
        assert memory.get_backend("sim").pinned == {}
        memory.alloc("sim:0", 16 * MiB), memory.alloc("sim:1", 16 * MiB)
        memory.shutdown()
        if not injection.fired or after == 40:  # a wait may query any number of times
            break
    assert after > 0


def test_a_segment_that_will_not_be_freed_stays_reserved_until_it_is(sim):
    memory.alloc(sim, 4 * MiB)
    with inject_failure("free", times=99), pytest.warns(RuntimeWarning, match="failed to free"):
        assert memory.release(sim) == 0
    assert memory.release(sim) == 4 * MiB


def test_other_errors_from_allocate_come_through_as_they_are(sim):
    with inject_failure("allocate", error=OSError("bus")), pytest.raises(OSError, match="bus"):
        memory.alloc(sim, 1)
    with pytest.raises(memory.InvalidValueError, match="'malloc'"), inject_failure("malloc"):
        pass
