"""Exports are ordinary tensors: they resize, alias one another, and save their own bytes."""

import copy
import gc
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from helpers import MiB, allocated, filled, pattern, read

import device_contexts
import memory


@pytest.fixture
def block(cpu):
    """It holds the floats 0 to 63."""
    return filled(cpu, np.arange(64, dtype=np.float32).tobytes())


def floats(block, start, end):
    return block.tensor(torch.float32, end - start, 4 * start)


def saved_for_backward(tensor):
    """Gives the call that runs a backward pass through it."""
    return (torch.ones_like(tensor, requires_grad=True) * tensor).sum().backward


def is_spoiled(backward):
    try:
        backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return True
    return False


def compile_afresh(function, backend):
    torch.compiler.reset()
    # Inductor takes CXX for a file's name, and under a sanitizer it has flags too.
    options = {"cpp.cxx": ("g++",)} if backend == "inductor" else None
    return torch.compile(function, backend=backend, options=options)


def stored(tensor):
    """The floats in the storage that torch.save writes for it."""
    torch.save(tensor, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(loaded, tensor)
    return torch.empty(0).set_(loaded.untyped_storage()).tolist()


GROWTHS = {
    "resize_": lambda x: x.resize_(1000),
    "resize_as_": lambda x: x.resize_as_(torch.empty(1000)),
    "out": lambda x: torch.arange(1000.0, out=x.resize_(0)),
    "storage": lambda x: x.set_(x.untyped_storage().resize_(4000), 0, (1000,)),
    "view": lambda x: x[:].resize_(1000),
}


@pytest.mark.parametrize("how", GROWTHS)
def test_an_export_grows_off_its_block_and_lets_go_of_it(place, how):
    ctx = device_contexts.get(place)
    x, neighbour = (torch.arange(16.0, out=ctx.empty(16, torch.float32)) for _ in range(2))
    grown = GROWTHS[how](x)
    assert (grown.shape, grown[:16].tolist()) == ((1000,), list(range(16)))
    grown.fill_(-1)
    assert (x[0], neighbour.tolist()) == (-1, list(range(16)))
    assert (allocated(place), str(memory.place_of(x))) == (64, "cpu")


def test_growth_reaches_no_other_export_of_its_block_and_takes_its_aliases_along(block):
    x, alias, neighbour = floats(block, 0, 8), floats(block, 4, 8), floats(block, 8, 16)
    x.resize_(16).fill_(-1)
    assert (alias.tolist(), neighbour.tolist()) == ([-1] * 4, list(range(8, 16)))
    assert floats(block, 0, 16).tolist() == list(range(16))


def test_an_empty_export_that_has_grown_is_torchs(sim):
    x = memory.alloc(sim, 0).tensor(torch.float32)
    assert memory.place_of(x) is sim
    assert str(memory.place_of(x.resize_(5))) == "cpu"


# In the order of their export. The first two overlap in part.
ORDERS = {
    "ascending": [(0, 16), (1, 17)],
    "descending": [(1, 17), (0, 16)],
    "under a wider one": [(1, 17), (0, 16), (0, 64)],
    "beside a neighbour": [(24, 40), (9, 25), (0, 10)],
}


@pytest.mark.parametrize("order", ORDERS)
def test_an_operator_refuses_a_partial_overlap(block, order):
    x, y, *_others = (floats(block, *each) for each in ORDERS[order])
    for dst, src in ((x, y), (y, x)):
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            dst.add_(src)
    assert floats(block, 0, 64).tolist() == list(range(64))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("ranges", [[(0, 4), (0, 8)], [(6, 10), (2, 8)], [(8, 9), (0, 2), (0, 16)]])
def test_compiled_code_sees_a_write_through_an_alias(block, ranges, backend):
    def step(first, *others):
        first.add_(100)
        return others[-1] * 2

    plain = torch.arange(64.0)
    expected = step(*(plain[start:end] for start, end in ranges))
    got = compile_afresh(step, backend)(*(floats(block, *each) for each in ranges))
    assert torch.equal(got, expected) and torch.equal(floats(block, 0, 64), plain)


HOLDERS = {
    "itself": lambda x: x,
    "view": lambda x: x.view(2, -1).T,
    "detached": lambda x: x.detach(),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "other dtype": lambda x: x.view(torch.int32).view(torch.float32),
}


@pytest.mark.parametrize("age", ["young", "old", "frozen"])
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("writes", [False, True])
def test_a_later_export_over_several_is_an_alias_of_each(block, holder, age, writes):
    parts = [HOLDERS[holder](floats(block, start, start + 8)) for start in (4, 16, 40)]
    before = [(each.data_ptr(), each.tolist()) for each in parts]
    backwards = [saved_for_backward(each) for each in parts]
    if age != "young":
        gc.collect() if age == "old" else gc.freeze()
    whole = floats(block, 0, 64)
    assert [(each.data_ptr(), each.tolist()) for each in parts] == before
    assert all(each.untyped_storage() is whole.untyped_storage() for each in parts)
    if writes:
        whole.zero_()
    assert [is_spoiled(each) for each in backwards] == [writes] * 3


@pytest.mark.parametrize("writes", [False, True])
def test_that_holds_for_views_that_only_autograd_has(block, writes):
    weights = [floats(block, start, start + 16).view(4, 4) for start in (0, 32)]
    x = torch.ones(4, 4, requires_grad=True)
    loss = torch.nn.functional.linear(torch.nn.functional.linear(x, weights[0]), weights[1]).sum()
    floats(block, 0, 64).mul_(2) if writes else floats(block, 0, 64).sum()
    assert is_spoiled(loss.backward) == writes


def test_a_join_never_hides_an_earlier_write(block):
    quiet, written = floats(block, 0, 8), floats(block, 8, 16).add_(1)
    backwards = saved_for_backward(quiet), saved_for_backward(written)
    written.add_(1)
    floats(block, 0, 16).add_(1)
    assert all(map(is_spoiled, backwards))


def test_exports_that_do_not_overlap_are_strangers(place):
    block = memory.alloc(place, 256)
    saved, other = floats(block, 0, 8), floats(block, 8, 16)
    backward = saved_for_backward(saved)
    other.zero_()
    memory.copy(block, bytes(32), dst_offset=32)
    torch.from_dlpack(block)
    other.zero_()
    assert not is_spoiled(backward)


@pytest.mark.parametrize("wide_comes", ["first", "between", "last"])
def test_they_are_strangers_again_once_what_joined_them_has_gone(block, wide_comes):
    wide = floats(block, 0, 64) if wide_comes == "first" else None
    saved = torch.nn.Parameter(floats(block, 0, 8))
    if wide_comes == "between":
        floats(block, 0, 64).sum()
    other = floats(block, 8, 16)
    wide = floats(block, 0, 64) if wide_comes == "last" else wide
    backward = saved_for_backward(saved)
    del wide
    other.add_(1)
    assert not is_spoiled(backward)
    saved.data.resize_(16).zero_()
    assert other.tolist() == list(range(9, 17))


def test_a_model_in_one_buffer_trains_as_an_ordinary_one(cpu):
    def train(pack):
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
        net, buffer = torch.nn.Sequential(*layers), memory.Buffer(cpu, 4096, max_nbytes=4096)
        if pack:
            state = enumerate(net.state_dict().items())
            packed = {k: buffer.tensor(v.dtype, v.shape, 256 * i).copy_(v) for i, (k, v) in state}
            net.load_state_dict(packed, assign=True)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(3):
            buffer.tensor(torch.uint8).sum()  # as a broadcast of all the weights would
            net(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
        return list(net.state_dict().values())

    assert all(map(torch.equal, train(True), train(False)))


def test_a_saved_tensor_brings_its_aliases_bytes_and_no_others(block):
    x, y, z = floats(block, 8, 12), floats(block, 4, 10), floats(block, 12, 16)
    assert (stored(x), stored(z)) == (list(range(4, 12)), list(range(12, 16)))
    loaded = pickle.loads(pickle.dumps(copy.deepcopy([x, y])))
    assert [each.tolist() for each in loaded] == [x.tolist(), y.tolist()]
    torch.save([x, y], file := io.BytesIO())
    first, second = torch.load(io.BytesIO(file.getvalue()))
    assert first.data_ptr() - second.data_ptr() == 16
    del y
    assert stored(x) == list(range(8, 12))


@pytest.mark.parametrize("through", [lambda x: x, copy.deepcopy, torch.nn.Parameter])
def test_a_workspace_saves_nothing_of_its_longer_predecessor(cpu, through):
    buffer = memory.Buffer(cpu)
    x = buffer.alloc(MiB, torch.float32).fill_(7)
    x = buffer.alloc(3, torch.float32).fill_(1)
    assert stored(through(x)) == [1] * 3


LAST_USES = {
    "nothing": lambda x: None,
    "array": lambda x: x.numpy().sum(),
    "growth": lambda x: x.resize_(MiB).shape,
    "sharing": lambda x: x.share_memory_().shape,
    "storage": lambda x: setattr(x.untyped_storage(), "mark", 1),
}


@pytest.mark.parametrize("use", LAST_USES)
@pytest.mark.parametrize("end", ["free", "drop", "growth"])
def test_a_workspaces_next_tensor_from_the_shim_has_no_trace_of_the_last(cpu, use, end):
    with memory.install():
        buffer = memory.Buffer(cpu, 4096)
        LAST_USES[use](buffer.alloc(1000))
        assert allocated() == 4096
        storage = (x := buffer.alloc(10)).untyped_storage()
        assert (storage.data_ptr(), storage.nbytes(), storage.resizable()) == (buffer.ptr, 10, True)
        assert not hasattr(storage, "mark")
        del x, storage
        buffer.alloc(100)
        assert buffer.tensor(torch.uint8, 8, 16).untyped_storage().nbytes() == 8
        buffer.alloc(100)
        if end == "growth":
            memory.set_limit(cpu, 8192)  # which has no room for both sizes
            buffer.resize(8192)
            buffer.alloc(100)
        if end == "free":
            buffer.free()
        else:
            del buffer
        assert allocated() == 0


def test_dtypes_of_any_alignment_share_a_storage(block):
    odd = block.tensor(torch.uint8, 9, offset=7)
    wide = block.tensor(torch.float64, 2, offset=8).fill_(0)
    assert wide.untyped_storage() is odd.untyped_storage()
    assert (odd.tolist()[1:], odd.data_ptr()) == ([0] * 8, block.ptr + 7)


def test_a_view_that_is_aligned_only_in_its_storage_refuses_a_join_and_stays(block):
    view = floats(block, 1, 5).view(torch.float64)
    before = view.tolist()
    with pytest.raises(memory.StateError, match="not aligned in the block"):
        floats(block, 0, 8)
    assert view.tolist() == before and floats(block, 2, 8).tolist() == list(range(2, 8))


def test_an_array_keeps_a_joined_storage_on_its_bytes(block):
    array = floats(block, 8, 16).numpy()
    whole = floats(block, 0, 64)
    assert not whole.untyped_storage().resizable()
    assert array.tolist() == list(range(8, 16))


def test_threads_compute_on_parts_while_another_joins_them(cpu):
    block, stop, wrong = memory.alloc(cpu, 4096), threading.Event(), []
    parts = [floats(block, 64 * i, 64 * i + 64).fill_(i) for i in range(1, 16)]

    def compute():
        while not stop.is_set():
            wrong.extend(i for i, x in enumerate(parts, 1) if not x[1:].view(9, 7).T.eq(i).all())

    (thread := threading.Thread(target=compute)).start()
    try:
        for _ in range(100):
            block.tensor(torch.float32)
    finally:
        stop.set()
        thread.join()
    assert wrong == []


def test_many_windows_leave_nothing_behind(cpu):
    block = filled(cpu, pattern(40_000))
    windows = [block.tensor(torch.uint8, 20, offset) for offset in range(0, 39_980, 10)]
    assert b"".join(read(each) for each in windows[::2]) == pattern(40_000)[:39_980]
    del block
    while windows:
        windows.pop(len(windows) // 2)
    assert allocated() == 0


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_follows_aliases_that_are_joined_and_split(block, backend):
    def step(first, second):
        first.add_(100)
        return second * 2

    plain, pair = torch.arange(64.0), (floats(block, 4, 8), floats(block, 6, 10))
    for _ in ("compiled", "from torch's cache"):
        compiled = compile_afresh(step, backend)
        for wider in (None, (0, 16), (0, 32), None):
            held = wider and floats(block, *wider)
            assert torch.equal(compiled(*pair), step(plain[4:8], plain[6:10]))
            assert read(block) == plain.numpy().tobytes()
            del held


def test_a_complex_view_of_a_view_refuses_a_join_and_keeps_its_gradient(block):
    x = floats(block, 4, 12)
    view = torch.view_as_complex(x[2:6].view(2, 2))
    with pytest.raises(memory.StateError, match="complex view of a view"):
        floats(block, 0, 16)
    assert floats(block, 4, 16).untyped_storage() is x.untyped_storage()
    x.mul_(weights := torch.ones(8, requires_grad=True))
    view.real.sum().backward()
    assert weights.grad.tolist() == [0, 0, 6, 0, 8, 0, 0, 0]


def test_a_complex_view_of_a_whole_export_follows_a_join(block):
    x = block.tensor(torch.float32, (2, 2), 16)
    view, whole = torch.view_as_complex(x), floats(block, 0, 16)
    x.mul_(weights := torch.ones(2, 2, requires_grad=True))
    view.real.sum().backward()
    assert weights.grad.tolist() == [[4, 0], [6, 0]]
    assert view.untyped_storage() is whole.untyped_storage()
