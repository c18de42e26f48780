"""Tables that a framework fills, and handles on its own memory."""

import gc
import inspect
import mmap
import time

import numpy as np
import pytest
import torch
from helpers import ROOT, child, python, read

import device_contexts
import memory
from memory import Allocation, MemoryMethods
from memory.interface import slots

utils = memory.MemoryUtils.instance()
MAKERS = {
    "tensor": lambda n: torch.zeros(n, dtype=torch.uint8),
    "array": lambda n: np.zeros(n, np.uint8),
    "bytearray": bytearray,
    "larger": lambda n: bytearray(n + 100),
    "handle": lambda n: Allocation.wrap(bytearray(n)),
    "dlpack": lambda n: OnlyDLPack(torch.zeros(n, dtype=torch.uint8)),
}


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("where", ["cpu", "pinned"])
@pytest.mark.parametrize("kind", MAKERS)
def test_alloc_alone_serves_buffers_and_contexts(kind, where):
    utils.init(MemoryMethods(alloc=lambda place, nbytes: MAKERS[kind](nbytes)))
    buffer = memory.Buffer(where)
    first = buffer.alloc(4, torch.int32).fill_(7)
    buffer.resize(1000)
    assert (str(buffer.place), buffer.nbytes, first.tolist()) == (where, 1000, [7] * 4)
    assert read(buffer.to("cpu"))[:16] == first.numpy().tobytes()
    with device_contexts.get(where) as ctx:
        assert memory.place_of(ctx.empty((2, 3), torch.float32)) is ctx.place
        assert ctx.allocator.allocate(5).nbytes == 5
    with pytest.raises(memory.NotInitializedError, match="slot 'stat_current'"):
        memory.stat_current("allocated", where)


def test_the_example_is_short_and_loads_no_allocator_of_ours():
    example = ROOT / "examples/own_table.py"
    code = f"""
        import runpy, sys
        runpy.run_path({str(example)!r}, run_name="__main__")
        ours = ("memory.allocators", "memory._native.pool", "memory.bootstrap")
        print([name for name in sys.modules if name.startswith(ours)])
    """
    assert child(code) == "[7, 7, 7, 7] 1040\n0\n[]"
    assert len(example.read_text().splitlines()) < 60


def test_a_facade_alone_serves_alloc_and_release():
    class Facade:
        release = staticmethod(lambda: 5)
        allocate = staticmethod(bytearray)

        def get(self, place, stream=None):
            return self

    utils.init(MemoryMethods(allocator_facade=Facade))
    assert (memory.Buffer("cpu", 9).nbytes, memory.release("cpu")) == (9, 5)


def test_counters_follow_from_any_of_their_forms(cpu):
    standard = utils.methods
    for name in ("counter", "stats", "stat_current"):
        given = {name: getattr(standard, name), "reset_peak": standard.reset_peak}
        if name == "stat_current":
            given["stat_peak"] = standard.stat_peak
        usage = lambda place: memory.Usage(70, 100)  # noqa: E731
        utils.init(MemoryMethods(alloc=standard.alloc, usage=usage, **given))
        with memory.measure(cpu) as scope:
            memory.alloc(cpu, 30)
            held = memory.alloc(cpu, 10)
        assert (scope.peak, scope.delta, memory.counter("allocated", cpu).current) == (30, 10, 10)
        assert (memory.stat_peak("allocated", cpu), memory.headroom(cpu)) == (30, 70)
        held.free()
    utils.init(standard)


def test_a_slot_gets_the_same_arguments_however_the_call_was_spelled(cpu):
    calls = []

    def note(*args, **options):
        calls.append((len(args), sorted(options)))
        return bytearray(8)

    with utils.override(copy=note, alloc=note):
        memory.copy(1, 2), memory.copy(1, 2, nbytes=3), memory.copy(dst=1, src=2, stream=None)
        utils.copy(1, 2)
        memory.alloc(cpu, 1), memory.alloc(cpu, nbytes=1, tag="a"), memory.empty(cpu, 1)
    assert calls == [(3, ["dst_offset", "src_offset", "stream"])] * 4 + [(2, ["stream", "tag"])] * 3


def test_a_keyword_that_a_slot_leaves_out_cannot_be_set():
    utils.init(MemoryMethods(alloc=lambda place, nbytes: bytearray(nbytes)))
    with pytest.raises(memory.UnsupportedError, match="'alloc' takes no 'tag', which was 'kv'"):
        memory.alloc("cpu", 1, tag="kv")


@pytest.mark.parametrize("name", slots.WITH_KEYWORDS)
def test_a_slots_type_has_the_signature_of_its_plain_function(name):
    def described(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    passed_on = [each for each in described(getattr(memory, name)) if each[0] != "reclaim"]
    assert described(slots.WITH_KEYWORDS[name].__call__)[1:] == passed_on


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, "got NoneType"),
        (b"12345678", "read-only bytes"),
        (bytearray(3), "asked for 8 bytes, and gave <Allocation of 3"),
        (torch.zeros(4, 4).t(), "contiguous"),
    ],
)
def test_a_bad_result_of_alloc_is_named(result, text):
    utils.init(MemoryMethods(alloc=lambda place, nbytes: result))
    with pytest.raises(memory.Error, match=f"the slot 'alloc'.*{text}"):
        memory.alloc("cpu", 8)


def test_memory_on_another_device_is_refused(sim):
    with utils.override(alloc=lambda place, nbytes: before.alloc("sim:1", nbytes)) as before:
        assert memory.alloc("sim", 1).nbytes == 1
        for wanted in ("sim:0", "cpu"):
            with pytest.raises(memory.InvalidValueError, match=f"asked for {wanted}, .* on sim:1"):
                memory.alloc(wanted, 1)


def test_on_free_comes_after_the_last_export_and_can_close_the_source():
    source = mmap.mmap(-1, 4096)
    block = Allocation.wrap(source, on_free=source.close)  # with no table
    tensor = block.tensor(torch.int32).fill_(3)
    block.free()
    assert (source[0], source.closed) == (3, False)
    del tensor
    assert source.closed


@pytest.mark.parametrize("from_alloc", [False, True])
def test_on_free_waits_for_streams(sim, from_alloc):
    stream, freed = device_contexts.get(sim).new_stream(), []
    target, make = (
        memory.alloc(sim, 4),
        lambda *_, **__: Allocation.wrap(bytearray(4), on_free=lambda: freed.append(1)),
    )
    stream.pause()
    if from_alloc:
        stream.launch(int)
        with utils.override(alloc=make):
            memory.alloc("cpu", 4, stream=stream)
    else:
        memory.copy(target, make(), stream=stream)
    gc.collect()
    assert freed == []
    stream.resume()
    stream.synchronize()
    assert freed == [1]


def test_a_part_of_our_own_block_has_a_life_of_its_own(place):
    arena, freed = memory.alloc(place, 1024), []
    whole = arena.tensor(torch.uint8).zero_()
    part = Allocation.wrap(arena.view(256, 4), on_free=lambda: freed.append(1))
    memory.copy(part, b"abcd")
    assert (part.place, part.tensor(torch.uint8).tolist()) == (place, list(b"abcd"))
    assert (memory.place_of(whole[900:]), read(arena)[256:260]) == (place, b"abcd")
    del part
    memory.release()
    assert freed == [1]


def test_resizing_a_wrapped_tensor_leaves_the_handles_bytes_alive():
    code = """
        import torch, memory
        tensor = torch.full((1 << 26,), 5, dtype=torch.uint8)
        block = memory.Allocation.wrap(tensor)
        tensor.resize_(1 << 27)
        print(block.tensor(torch.uint8).max().item())
    """
    assert child(code) == "5"


def test_mypy_catches_a_wrong_slot(tmp_path):
    lines = [
        "import memory",
        "def good(place: memory.PlaceLike, nbytes: int, **_: object) -> bytearray:"
        " return bytearray()",
        "def text(place: memory.PlaceLike, nbytes: int, **_: object) -> str: return ''",
        "memory.MemoryMethods(alloc=good, release=lambda place: 0)",
        "memory.MemoryMethods(alloc=text)",
        "memory.MemoryMethods(stat_current=lambda place: 0)",
        "memory.MemoryUtils.instance().override(usage=lambda place: 5)",
        "memory.MemoryUtils.instance().override(aloc=good)",
    ]
    (file := tmp_path / "slots.py").write_text("\n".join(lines))
    result = python("-m", "mypy", file, cwd=ROOT, timeout=900)
    found = {int(line.split(":")[1]) for line in result.stdout.splitlines() if ": error:" in line}
    assert found == {5, 6, 7, 8}, result.stdout


@pytest.mark.parametrize("source", [lambda a: a.view(8, 8), lambda a: a.tensor(torch.uint8)[8:16]])
def test_a_wrapped_part_of_a_block_has_the_blocks_handle(sim, source):
    block = memory.alloc(sim, 64)
    assert Allocation.wrap(source(block)).span() == block.view(8, 8).span()


@pytest.mark.parametrize("place", ["sim", "pinned"])
def test_a_wrapped_block_comes_after_the_copies_queued_into_it(sim, place):
    block, side = memory.alloc(place, 4), device_contexts.get(sim).new_stream()
    memory.copy(block, b"old!")
    side.launch(time.sleep, 0.2)
    memory.copy(block, b"new!", stream=side)
    assert read(Allocation.wrap(block)) == b"new!"


def test_a_spans_memory_holds_the_block_and_its_parts_stay_inside(cpu):
    span = memory.alloc(cpu, 8).span()
    for start, nbytes in ((-1, 2), (7, 2), (4, -1)):
        with pytest.raises(memory.InvalidValueError, match=f"no {nbytes} from {start}"):
            span.part(start, nbytes)
    view = span.part(4, 4).memory()
    del span
    view[:] = b"held"
    assert memory.stat_current("allocated", cpu) == 8
    del view
    assert memory.stat_current("allocated", cpu) == 0


def test_options_for_a_table_that_cannot_take_them_are_named():
    utils.init(MemoryMethods(alloc=lambda place, nbytes: bytearray(nbytes)))
    with pytest.raises(
        memory.NotInitializedError, match="cannot apply limit: a framework has filled"
    ):
        memory.init(limit="1GiB")
