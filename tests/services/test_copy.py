import array
import itertools

import numpy as np
import pytest
import torch
from helpers import MiB, allocated, child, filled, pattern, read

import device_contexts
import memory

MAKERS = {
    "tensor": lambda n: torch.zeros(n // 4, dtype=torch.float32),
    "complex tensor": lambda n: torch.zeros(n // 8, dtype=torch.complex64),
    "parameter": lambda n: torch.nn.Parameter(torch.zeros(2, n // 8), requires_grad=False),
    "array": lambda n: np.zeros((2, n // 4), np.int16),
    "dates": lambda n: np.zeros(n // 8, "datetime64[s]"),
    "records": lambda n: np.zeros(n // 8, [("One", "f8")]),
    "array.array": lambda n: array.array("b", bytes(n)),
    "bytearray": bytearray,
    **{p: lambda n, p=p: memory.alloc(p, n) for p in ("cpu", "pinned", "sim:0", "sim:1")},
    "sim tensor": lambda n: memory.alloc("sim:1", n + 8).tensor(torch.int64)[1:],
}


@pytest.mark.parametrize("queued", [False, True])
def test_every_pair_of_ends(sim, queued):
    for seed, (first, second) in enumerate(itertools.product(MAKERS.values(), repeat=2)):
        src, dst, data, out = first(64), second(64), pattern(64, seed), bytearray(64)
        memory.copy(src, data)
        devices = [p for p in map(memory.place_of, (src, dst)) if not p.is_host] or [sim]
        stream = device_contexts.get(devices[-1]).new_stream() if queued else None
        event = memory.copy(dst, src, stream=stream)
        assert (event is not None) == queued
        if queued:
            event.synchronize()
        memory.copy(out, dst)
        assert out == data


@pytest.mark.parametrize("nbytes", [100, 9 * MiB + 1])
@pytest.mark.parametrize("shift", [-33, 0, 1, 33])
@pytest.mark.parametrize("wrapped", [False, True])
def test_overlap_behaves_as_memmove(place, nbytes, shift, wrapped):
    data = pattern(nbytes)
    block, expected = filled(place, data), bytearray(data)
    to, start, count = max(shift, 0), max(-shift, 0), nbytes - abs(shift)
    expected[to : to + count] = data[start : start + count]
    dst, src = (block.tensor(torch.uint8), np.asarray(block.view())) if wrapped else (block, block)
    memory.copy(dst, src, count, dst_offset=to, src_offset=start)
    assert read(block) == expected


def test_bounds_are_checked(cpu):
    dst = filled(cpu, b"....")
    for arguments, options, text in [
        ((b"12345",), {}, "5 bytes at offset 0 do not fit in dst, which has 4"),
        ((b"12", 3), {}, "do not fit in src"),
        ((b"12",), {"src_offset": 3}, "offset 3"),
        ((b"12",), {"dst_offset": 3}, "offset 3"),
        ((b"12", 2**63 - 1), {"src_offset": 2**63 - 1}, "do not fit"),
    ]:
        with pytest.raises(memory.InvalidValueError, match=text):
            memory.copy(dst, *arguments, **options)
    memory.copy(dst, b"abc", src_offset=1, dst_offset=1)
    assert read(dst) == b".bc."


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: torch.ones(4, 4).T, "contiguous"),
        (lambda: torch.ones(1).expand(4), "contiguous"),
        (lambda: np.ones((4, 4)).T, "contiguous"),
        (lambda: memoryview(bytearray(8))[::2], "contiguous"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugate"),
        (lambda: torch.ones(2)._neg_view(), "negative"),
        (lambda: torch.ones(2, 2).to_sparse(), "dense"),
        (lambda: torch.ones(2, device="meta"), "no memory"),
        (lambda: np.array([None, None]), "Python objects"),
        (lambda: [1, 2], "got list"),
    ],
)
def test_unsafe_ends_are_refused(cpu, make, text):
    with pytest.raises(memory.Error, match=text):
        memory.copy(bytearray(256), make())
    with pytest.raises(memory.Error, match=text):
        memory.copy(make(), b"x")


def test_destinations_must_be_writable(cpu):
    with pytest.raises(memory.InvalidValueError, match="read-only bytes"):
        memory.copy(b"abcd", b"x")
    weight = torch.ones(1, requires_grad=True)
    with pytest.raises(memory.InvalidValueError, match="requires grad"):
        memory.copy(weight, bytes(4))
    memory.copy(target := torch.zeros(1), weight)
    assert (target.item(), target._version) == (1, 1)


def test_a_large_copy_ignores_torch_modes(cpu):
    src, dst = filled(cpu, pattern(2 * MiB)), memory.alloc(cpu, 2 * MiB)
    with torch._subclasses.FakeTensorMode(), torch.device("meta"):
        memory.copy(dst, src)
    assert read(dst) == pattern(2 * MiB)


def test_a_large_copy_works_in_a_child_that_first_imports_the_library_after_its_fork():
    code = """
        import os, signal, torch
        torch.set_num_threads(2)
        torch.ones(1 << 24).mul_(2).sum()
        if not os.fork():
            signal.alarm(30)
            import memory
            memory.init()
            memory.copy(target := bytearray(8 << 20), b"\\7" * (8 << 20))
            os._exit(target[-1])
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert child(code, env={"PYTHONWARNINGS": "ignore"}) == "7"


def test_a_large_copy_works_in_a_child_forked_after_openmp_ran():
    assert (
        child(
            """
        import os, torch, memory
        memory.init()
        a, b = torch.ones(1 << 22), torch.zeros(1 << 22)
        if not (pid := os.fork()):
            memory.copy(b, a)
            os._exit(int(b[-1]) + 6)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """,
            env={"PYTHONWARNINGS": "ignore"},
        )
        == "7"
    )


def test_staging_uses_two_chunks_and_overlaps_them(sim):
    data = pattern(22 * MiB)
    src, dst = filled("sim:0", data), memory.alloc("sim:1", len(data))
    reader, writer = (device_contexts.get(p).stream for p in ("sim:0", "sim:1"))
    writer.pause()
    done = reader._done
    event = memory.copy(dst, src, stream=writer)
    reader._wait_for(done + 2)  # the second chunk is read before the first is written
    assert not event.query()
    writer.resume()
    event.synchronize()
    assert read(dst) == data
    assert (memory.stat_peak("allocated", "pinned"), allocated("pinned")) == (8 * MiB, 0)


def test_a_stream_of_a_third_device_is_refused(sim):
    with pytest.raises(memory.PlaceError, match="cannot run on sim:1"):
        memory.copy(memory.alloc(sim, 1), b"x", stream=device_contexts.get("sim:1").stream)
    with pytest.raises(memory.InvalidTypeError, match="got 0"):
        memory.copy(bytearray(1), b"x", stream=0)


@pytest.mark.parametrize("stream", [torch.Stream("cpu"), torch.cpu.current_stream()])
def test_torch_streams_are_accepted(cpu, stream):
    assert memory.copy(out := bytearray(1), b"x", stream=stream).query()
    assert out == b"x"


def test_a_tensor_that_a_failed_resize_left_too_large_is_refused(cpu):
    tensor = memory.Buffer(cpu).alloc(16)
    tensor.numpy()  # after which torch resizes no tensor
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(4096)
    with pytest.raises(memory.InvalidValueError, match="its block of 16 bytes"):
        memory.copy(tensor, bytes(4096))


@pytest.mark.parametrize("alias", [lambda block: memoryview(block.view()), torch.from_dlpack])
def test_autograd_hears_of_a_copy_into_any_alias(cpu, alias):
    block = memory.alloc(cpu, 4)
    loss = torch.ones(1, requires_grad=True) * block.tensor(torch.float32)
    memory.copy(alias(block), bytes(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
