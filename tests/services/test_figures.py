"""headroom, last_oom, as_dict and the Prometheus collector."""

import json

import numpy as np
import pytest
import torch
from helpers import GiB, MiB, together
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import device_contexts
import memory


def test_headroom_is_what_the_limit_and_the_open_tags_leave(place):
    memory.set_limit(place, "40MiB")
    memory.alloc(place, 30 * MiB)
    held = memory.alloc(place, 10 * MiB, tag="kv")
    assert memory.headroom(place) == 30 * MiB
    scope = memory.tag("kv", limit="16MiB")
    assert memory.headroom(place) == 30 * MiB
    with scope, memory.tag("layer"):
        assert memory.headroom(place) == 6 * MiB
        with pytest.raises(memory.OutOfMemoryError):
            memory.alloc(place, 6 * MiB + 1)
        more = memory.alloc(place, 6 * MiB)
        assert memory.headroom(place) == 0
    del held, more


@pytest.mark.parametrize("live", [0, 1000, 300 * MiB + 5])
def test_headroom_on_a_device_counts_the_cache_as_free_and_can_be_had(sim, live):
    held = memory.alloc(sim, live)
    memory.alloc(sim, 500 * MiB)
    room = memory.headroom(sim)
    assert GiB - held.nbytes - 2 * MiB < room <= GiB - held.nbytes
    with pytest.raises(memory.OutOfMemoryError):
        memory.alloc(sim, room + 2 * MiB)
    assert memory.alloc(sim, room).nbytes == room


def test_headroom_on_the_host_follows_what_is_free(cpu):
    assert memory.headroom(cpu) == pytest.approx(memory.usage(cpu).free, rel=0.2)


@pytest.mark.parametrize(
    "ask",
    [lambda n: memory.alloc("cpu", n), lambda n: torch.empty(n // 4), lambda n: np.empty(n // 8)],
)
def test_last_oom_serves_every_route_and_is_the_threads_own(cpu, ask):
    def refused(nbytes):
        with pytest.raises((MemoryError, torch.OutOfMemoryError)):
            ask(nbytes)
        return memory.last_oom().as_dict()

    held = memory.alloc(cpu, 1000)
    memory.set_limit(cpu, MiB), memory.install()
    common = {"place": "cpu", "allocated": held.nbytes, "cause": "limit"}
    assert refused(2 * MiB) == common | {"requested": 2 * MiB, "limit": MiB, "tag": None}
    with memory.tag("kv", limit=4000), memory.tag("inner"):
        assert refused(8000) == common | {"requested": 8000, "limit": 4000, "tag": "kv"}
    assert together(memory.last_oom) == [None]


def test_last_oom_names_the_device(sim):
    with pytest.raises(memory.OutOfMemoryError):
        memory.alloc(sim, 2 * GiB, tag="big")
    found = memory.last_oom()
    assert (found.place, found.cause, found.limit, found.tag) == (sim, "device", None, "big")


def test_records_become_plain_data(sim):
    held = memory.alloc(sim, 5, tag="t")
    stats = memory.stats(sim)
    records = [stats, memory.usage(sim), memory.tag_stats(sim)["t"], device_contexts.info(sim)]
    plain = [each.as_dict() for each in records]
    assert json.loads(json.dumps(plain)) == plain
    assert (plain[0]["place"], plain[0]["allocated"], plain[1]["total"]) == (
        "sim:0",
        held.nbytes,
        GiB,
    )
    assert plain[2] == {"current": 5, "peak": 5, "limit": None}
    assert device_contexts.RankStats({3: stats}).as_dict() == {"ranks": {3: plain[0]}, "jobs": {}}


def test_the_collector_gives_live_figures_and_keeps_names_as_text(sim):
    def scrape():
        families = text_string_to_metric_families(generate_latest(registry).decode())
        return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}

    registry, name = CollectorRegistry(), 'a"} 1\\n{é'
    registry.register(memory.prometheus_collector())
    held = memory.alloc(sim, 1234, tag=name)
    found = scrape()
    assert found["device_memory_allocated_bytes", "sim:0"] == held.nbytes
    assert found["device_memory_tag_current_bytes", name, "sim:0"] == held.nbytes
    assert found["device_memory_allocations_total", "sim:0"] == 1
    assert not [key for key in found if "job" in key[0] or "limit" in key[0]]
    memory.init(job_limit="100GiB")
    assert scrape()[("device_memory_job_limit_bytes",)] == 100 * GiB
