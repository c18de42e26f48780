import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from helpers import MiB, allocated, filled, pattern, python_frames, read

import device_contexts
import memory


@pytest.mark.parametrize("size", [-1, 2**63, 2**64 - 4, 2**64, True, 1.5, np.True_, "4", None])
def test_bad_sizes_raise_and_change_nothing(place, size):
    buffer = memory.Buffer(place, 8)
    memory.copy(buffer, b"12345678")
    for call in (
        lambda: memory.alloc(place, size),
        lambda: buffer.resize(size),
        lambda: buffer.alloc((size,)),
        lambda: buffer.view(size),
        lambda: buffer.tensor(torch.uint8, offset=size),
        lambda: memory.copy(buffer, b"a", dst_offset=size),
    ):
        with pytest.raises((memory.InvalidValueError, memory.InvalidTypeError)) as caught:
            call()
        assert repr(size) in str(caught.value)
    assert (allocated(place), read(buffer)) == (8, b"12345678")


def test_overflowing_shapes_and_wrapping_ranges_raise(cpu):
    buffer = memory.Buffer(cpu, 64)
    for call in (
        lambda: buffer.alloc((2**32, 2**32)),
        lambda: buffer.alloc((2**62,), torch.float32),
        lambda: buffer.view(2**63 - 1, 2**63 - 1),
        lambda: buffer.view(60, 5),
        lambda: buffer.tensor(torch.float32, (17,)),
        lambda: buffer.tensor(torch.float32, (1,), offset=2),
        lambda: buffer.view(1).tensor(torch.float32, (1,)),
        lambda: buffer.view(0, 7).tensor(torch.float32),
    ):
        with pytest.raises(memory.InvalidValueError):
            call()
    with pytest.raises(memory.InvalidTypeError, match="float32"):
        buffer.tensor(np.float32)
    assert allocated() == buffer.nbytes == 64


def test_numpy_integers_work(cpu):
    block = memory.alloc(cpu, np.int64(64))
    assert block.tensor(torch.int16, [np.int32(2), 3], np.uint8(4)).shape == (2, 3)


def test_empty_blocks_do_everything(place):
    stream = device_contexts.get("sim").new_stream()
    blocks = [memory.alloc(place, 0) for _ in range(50)] + [memory.Buffer(place)]
    for block in blocks:
        memory.copy(block, blocks[0])
        memory.copy(block, b"", stream=stream).synchronize()
        memory.record_stream(block, stream)
        assert block.tensor(torch.float32, (0, 3)).shape == (0, 3)
        assert torch.from_dlpack(block).numel() == len(bytes(block.view())) == 0
    for block in blocks[::2] + blocks[::-1]:
        block.free()
    assert (allocated(place), memory.stats(place).reserved) == (0, 0)


def test_a_freed_handle_raises(place):
    with memory.alloc(place, 8) as block:
        pass
    block.free()
    for use in (
        lambda: block.ptr,
        lambda: block.view(),
        lambda: block.tensor(torch.uint8),
        lambda: memory.copy(block, b"a"),
        lambda: np.from_dlpack(block),
    ):
        with pytest.raises(memory.FreedError):
            use()
    assert "freed" in repr(block)


HOLDERS = {
    "view": lambda b: b.view(),
    "tensor": lambda b: b.tensor(torch.uint8),
    "slice": lambda b: b.tensor(torch.int32)[:].view(torch.uint8).detach(),
    "storage": lambda b: b.tensor(torch.uint8).untyped_storage(),
    "tensor's array": lambda b: b.tensor(torch.uint8).numpy(),
    "ndarray": lambda b: np.ndarray(b.nbytes, np.uint8, buffer=b.view()),
    "memoryview": lambda b: memoryview(b.view()),
    "dlpack": np.from_dlpack,
    "capsule": lambda b: b.__dlpack__(),
}


@pytest.mark.parametrize("kind", HOLDERS)
@pytest.mark.parametrize("ending", ["free", "grow"])
def test_holders_keep_their_bytes_and_only_they_do(place, kind, ending):
    buffer, data, freed = memory.Buffer(place, 256), pattern(256), []
    memory.copy(buffer, data)
    buffer.on_free(lambda: freed.append(allocated(place)))
    holder = HOLDERS[kind](buffer)
    buffer.free() if ending == "free" else buffer.resize(512)
    filled(place, bytes(256))
    if kind == "capsule":
        holder = torch.from_dlpack(holder)
    assert bytes(holder.tolist() if hasattr(holder, "tolist") else holder) == data
    assert not freed
    del holder
    assert freed == [0 if ending == "free" else 512]


def test_only_views_export_buffers(cpu):
    block = memory.alloc(cpu, 8)
    with pytest.raises(TypeError):
        memoryview(block)
    assert not hasattr(block.view(), "free")
    assert not hasattr(block.view(), "__cuda_array_interface__")
    assert block.view(2).view(3, 1).ptr == block.ptr + 5
    for call in (memory.Allocation, memory.View, lambda: pickle.dumps(block)):
        with pytest.raises(memory.InvalidTypeError):
            call()


def test_exports_of_any_type_share_the_bytes(cpu):
    block = filled(cpu, bytes(range(19)))
    assert block.tensor(torch.int16, (2, 2), 2).tolist() == [[0x0302, 0x0504], [0x0706, 0x0908]]
    assert block.view(16).tensor(torch.uint8).tolist() == [16, 17, 18]
    assert block.tensor(torch.int32, (), 4).item() == 0x07060504
    block = memory.alloc(cpu, 16)
    block.tensor(torch.int64).fill_(-1)
    assert block.tensor(torch.int16, offset=8).tolist() == [-1] * 4


def test_blocks_of_one_segment_are_strangers_to_autograd_and_save(cpu):
    saved, other = (memory.alloc(cpu, 64).tensor(torch.float32).fill_(3) for _ in range(2))
    weight = torch.ones(16, requires_grad=True)
    loss = (weight * saved).sum()
    other.fill_(5)
    loss.backward()
    assert weight.grad.tolist() == [3] * 16
    torch.save(saved, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file).untyped_storage().nbytes() == 64


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda b: memory.copy(b, bytes(16)),
        lambda b: memory.copy(b.view(4), bytes(4)),
        lambda b: memory.copy(b.tensor(torch.uint8), bytes(4)),
        lambda b: b.tensor(torch.int16).zero_(),
        lambda b: b.view(8).tensor(torch.float32).zero_(),
        lambda b: b.alloc(4, torch.float32).zero_(),
    ],
)
def test_overwriting_a_saved_tensor_fails_backward(place, overwrite):
    buffer = memory.Buffer(place, 16)
    loss = (torch.ones(4, requires_grad=True) * buffer.tensor(torch.float32)).sum()
    overwrite(buffer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("spoil", ["requires_grad_", "share_memory_", "t_", "inference"])
def test_the_next_export_is_plain(place, spoil):
    buffer = memory.Buffer(place, 24)
    with torch.inference_mode(spoil == "inference"):
        first = buffer.alloc((2, 3), torch.float32)
        other = buffer.tensor(torch.int8, (5,))
    if spoil != "inference":
        getattr(first, spoil)()
    second = buffer.alloc((2, 3), torch.float32)
    assert second is not first
    assert (second.shape, second.data_ptr()) == ((2, 3), buffer.ptr)
    for tensor in (second, other):
        assert not (tensor.requires_grad or tensor.is_inference())
        tensor.add_(1)
    assert second.is_shared() == (place.kind in ("shared", "disk"))


@pytest.mark.parametrize(
    "export",
    [lambda b: b.alloc((2, 5), torch.float32), lambda b: b.view(4000).tensor(torch.float32, 10)],
)
def test_a_saved_or_pickled_tensor_holds_its_own_bytes_alone(place, export):
    buffer = memory.Buffer(place, 4 * MiB)
    buffer.tensor(torch.uint8).fill_(ord("S"))
    tensor = export(buffer).fill_(3)
    torch.save(tensor, file := io.BytesIO())
    for stored in (file.getvalue(), pickle.dumps(tensor)):
        assert len(stored) < 3000 and b"SSSS" not in stored
    file.seek(0)
    assert torch.equal(torch.load(file), tensor)
    assert copy.deepcopy(tensor).untyped_storage().nbytes() == 40


def test_sharing_an_export_moves_its_aliases_and_leaves_the_others_on_the_block(place):
    block = filled(place, bytes(64))
    shared, alias, other = (block.tensor(torch.uint8, 16, offset) for offset in (0, 8, 32))
    shared.share_memory_().fill_(5)
    assert (alias.data_ptr() - shared.data_ptr(), alias[0]) == (8, 5)
    assert (other.data_ptr(), block.tensor(torch.int32).data_ptr()) == (block.ptr + 32, block.ptr)
    assert (shared.data_ptr() == block.ptr) == (place.kind in ("shared", "disk"))


@pytest.mark.parametrize(
    "held", [lambda b: b, lambda b: b.view(), lambda b: (b.tensor(None), b)[1]]
)
@pytest.mark.parametrize("make", [memory.alloc, memory.Buffer])
def test_a_callback_that_leads_to_its_own_block_is_collected(place, make, held):
    log = []

    class Owner:
        def __init__(self):
            block = make(place, 100)
            self.held, self.name = held(block), "intact"
            block.on_free(self.freed)

        def freed(self):
            log.append((self.name, allocated(place)))

    owner = Owner()
    gc.collect()
    assert (log, read(owner.held)[:0]) == ([], b"")
    del owner
    gc.collect()
    assert log == [("intact", 0)]


def test_a_collected_owners_callback_still_waits_for_a_tensor(cpu):
    log, cycle = [], [filled(cpu, b"abc")]
    cycle[0].on_free(lambda cycle=cycle: log.append(len(cycle)))
    tensor = cycle[0].tensor(torch.uint8)
    del cycle
    gc.collect()
    assert (log, read(tensor)) == ([], b"abc")
    del tensor
    assert (log, allocated()) == ([1], 0)


def test_a_buffer_reallocates_only_to_grow(place):
    buffer = memory.Buffer(place)
    assert buffer.alloc((10, 10), torch.float32).shape == (10, 10)
    ptr = buffer.ptr
    small = buffer.alloc(7)
    assert (small.dtype, small.data_ptr()) == (torch.uint8, ptr)
    assert (buffer.nbytes, buffer.capacity, memory.stats(place).allocations) == (7, 400, 1)
    buffer.alloc(401)
    del small
    assert allocated(place) == buffer.capacity == 401


def test_resize_and_reserve_keep_contents_even_when_they_fail(place):
    buffer, data = memory.Buffer(place, 100), pattern(100)
    memory.copy(buffer, data)
    buffer.reserve(1000)
    assert (read(buffer), buffer.capacity) == (data, 1000)
    buffer.resize(MiB)
    buffer.resize(50)
    memory.set_limit(place, 2 * MiB)
    for grow in (buffer.resize, buffer.alloc):
        with pytest.raises(memory.OutOfMemoryError):
            grow(2 * MiB + 1)
    assert (read(buffer), buffer.capacity) == (data[:50], MiB)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))]
)
def test_buffers_are_copied_by_value(place, clone):
    buffer = memory.Buffer(place, 5, tag="t")
    memory.copy(buffer, b"hello")
    other, moved = clone(buffer), buffer.to("sim:1")
    memory.copy(buffer, b"WORLD")
    assert (read(other), other.place, read(moved)) == (b"hello", place, b"hello")
    assert memory.tag_stats(place)["t"].current == 10


def test_a_buffer_in_a_cycle_with_its_tensor_is_collected(place):
    cycle = [memory.Buffer(place)]
    cycle += [cycle[0].alloc(10), cycle]
    del cycle
    gc.collect()
    assert allocated(place) == 0


def test_place_of_sees_through_tensors_and_arrays(place):
    tensor = memory.alloc(place, 64).tensor(torch.float32, (4, 4))
    assert {memory.place_of(x) for x in (tensor, tensor.T[1:], tensor.numpy()[::2])} == {place}
    assert {str(memory.place_of(x)) for x in (torch.ones(1), np.ones(1), b"")} == {"cpu"}


def test_exports_and_contexts_run_no_python(cpu):
    ctx, buffer = device_contexts.get(cpu), memory.Buffer(cpu, 1000)
    shapes = iter([(n, 2) for n in range(1, 100)])
    assert python_frames(lambda: ctx.empty(next(shapes), torch.int32)) == []
    assert python_frames(lambda: buffer.alloc(next(shapes), torch.int16)) == []


def test_a_storage_from_the_shim_can_make_a_new_one(cpu):
    assert memory.alloc(cpu, 8).tensor(None).untyped_storage().new().nbytes() == 0
