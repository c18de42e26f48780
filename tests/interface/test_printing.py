"""Records and handles in a terminal and in a notebook."""

import xml.etree.ElementTree

import pytest
from helpers import GiB, MiB

import device_contexts
import memory


def test_sizes_have_units_and_counts_do_not(sim):
    with memory.measure(sim) as measurement:
        block = memory.alloc(sim, 3 * MiB // 2, tag="kv")
    buffer = memory.Buffer("cpu", 2 * MiB, max_nbytes=GiB)
    buffer.resize(10)
    assert [repr(each) for each in (block, block.view(0, 5), buffer, measurement)] == [
        "<Allocation of 1.50 MiB on sim:0>",
        "<View of 5 bytes on sim:0>",
        "<Buffer of 10 bytes on cpu, holding 2.00 MiB, up to 1.00 GiB>",
        "<Measurement: peak 1.50 MiB, delta 1.50 MiB>",
    ]
    assert measurement.as_dict() == {"peak": 3 * MiB // 2, "delta": 3 * MiB // 2}
    assert repr(memory.usage(sim)) == "Usage(free=1022.00 MiB, total=1.00 GiB)"
    assert (
        repr(memory.tag_stats(sim)["kv"]) == "TagStats(current=1.50 MiB, peak=1.50 MiB, limit=None)"
    )
    lines = str(memory.stats(sim)).splitlines()
    assert {"    place=sim:0,", "    allocated=1.50 MiB,", "    allocations=1,"} <= set(lines)
    assert "total_memory=1.00 GiB" in repr(device_contexts.info(sim))
    buffer.free()
    assert repr(buffer) == "<Buffer of 10 bytes freed>"


def test_nothing_prints_as_an_address(sim):
    ctx = device_contexts.get()
    handles = [memory.counter("allocated", sim), memory.measure(sim), memory.tag("kv"), ctx]
    handles += [memory.record(), memory.install(), ctx.stream, ctx.allocator]
    handles += [device_contexts.DispatchStub("scale"), ctx.stream.record_event()]
    handles += [device_contexts.use(0), device_contexts.DeviceContextPool(), memory.MemoryUtils()]
    handles += [memory.allocator_facade(), memory.prometheus_collector()]
    assert [text for text in map(repr, handles) if " at 0x" in text] == []


def test_a_notebook_gets_tables_in_which_text_stays_text():
    hostile = "<script>&'"
    memory.init(job=True, sim_devices=[(hostile,)])
    with pytest.raises(MemoryError), memory.tag(hostile, limit=1):
        memory.alloc("cpu", 2048)
    job = memory.job_stats()
    ranks = device_contexts.RankStats({0: memory.stats("cpu")}, {0: job})
    shown = [
        (memory.last_oom(), {hostile, "2.00 KiB"}),
        (device_contexts.info(), {hostile, "1.00 GiB"}),
        (memory.usage("sim"), {"free", "1.00 GiB"}),
        (ranks, {"Stats", "JobStats", str(job.processes[0].pid)}),
    ]
    for record, cells in shown:
        assert cells <= set(xml.etree.ElementTree.fromstring(record._repr_html_()).itertext())
