import copy
import gc
import multiprocessing
import pickle
import tracemalloc
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from helpers import MiB, allocated
from hypothesis import given, settings
from hypothesis import strategies as st

import memory


def rows(count):
    return ({"id": n, "text": "x" * (n % 700)} for n in range(count))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.text() | st.integers(0, 700_000).map(bytes), max_size=12), st.data())
def test_it_reads_as_a_list_does(items, data):
    memory.init()
    shared = memory.SharedList(iter(items))
    assert (len(shared), list(shared), list(reversed(shared))) == (len(items), items, items[::-1])
    part = data.draw(st.slices(len(items) + 2))
    assert shared[part] == items[part]
    assert [shared[np.int64(-1 - n)] for n in range(len(items))] == items[::-1]


def test_items_are_copies_and_nothing_can_be_changed(cpu):
    shared = memory.SharedList([row := [1], row])
    shared[0].append(2)
    assert (list(shared), [1] in shared, isinstance(shared, Sequence)) == ([[1], [1]], True, True)
    assert shared[torch.tensor(1)] == [1]
    with pytest.raises(TypeError):
        shared[0] = 1
    with pytest.raises(IndexError, match=r"-3 .* 2 items"):
        shared[-3]
    with pytest.raises(TypeError, match="got 'a'"):
        shared["a"]


def test_it_is_built_without_holding_both_forms(cpu):
    memory.SharedList()
    tracemalloc.start()
    try:
        shared = memory.SharedList(bytes(1000) + str(n).encode() for n in range(40_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * MiB
    assert 40e6 < shared.nbytes == allocated("shared") == memory.stat_peak("allocated", "shared")
    assert shared.nbytes < 1.03 * 40e6
    del shared
    assert allocated("shared") == 0


def test_a_row_of_a_tensor_does_not_bring_its_table(cpu):
    table = torch.arange(200_000.0).view(200, 1000)
    shared = memory.SharedList({"row": row} for row in table)
    assert shared.nbytes < 1.2 * table.nbytes
    assert torch.equal(shared[7]["row"], table[7])


def test_tensors_come_back_as_they_were(cpu):
    tensors = [
        torch.arange(6).to(torch.uint16),
        torch.tensor(1.5).to(torch.float8_e4m3fn),
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(3, 3, requires_grad=True)[1].detach().requires_grad_(),
        torch.ones(0, 2),
    ]
    for got, was in zip(memory.SharedList(tensors), tensors, strict=True):
        assert (got.dtype, got.stride(), got.tolist()) == (was.dtype, was.stride(), was.tolist())
        assert got.requires_grad == was.requires_grad
        got.detach().untyped_storage().resize_(4096)


def test_bad_input_is_named_and_leaves_nothing(cpu):
    with pytest.raises(memory.InvalidTypeError, match="item 5000, a function"):
        memory.SharedList([*rows(5000), lambda: 0])
    with pytest.raises(ZeroDivisionError):
        memory.SharedList(bytes(MiB) * (1 // n) for n in (1, 1, 0))
    gc.collect()
    assert allocated("shared") == 0
    with pytest.raises(memory.InvalidTypeError, match="iterable, got 3"):
        memory.SharedList(3)
    with pytest.raises(memory.InvalidValueError, match=r"host place.*'sim'"):
        memory.SharedList([], "sim")
    memory.shutdown()
    with pytest.raises(memory.NotInitializedError):
        memory.SharedList([])


@pytest.mark.parametrize("place", ["shared", "disk"])
@pytest.mark.parametrize("way", ["fork", "spawn", "forkserver"])
def test_it_is_a_dataset_that_workers_get_by_reference(cpu, way, place):
    shared = memory.SharedList(rows(9000), place)
    message = multiprocessing.reduction.ForkingPickler.dumps(shared)
    assert len(message) < 2000 < shared.nbytes / 1000
    assert pickle.loads(message)[8999] == shared[8999]
    loader = torch.utils.data.DataLoader(shared, 3000, num_workers=1, multiprocessing_context=way)
    assert [int(batch["id"].sum()) for batch in loader] == [4498500, 13498500, 22498500]


class Named(memory.SharedList):
    def __getitem__(self, index):
        return self.name, super().__getitem__(index)


def test_pickle_stores_its_items_and_a_copy_takes_no_memory(cpu):
    shared = Named(range(3), "disk")
    shared.name = ["a"]
    before = allocated("disk")
    twin = copy.deepcopy(shared)
    assert (allocated("disk"), twin.name is shared.name, twin[1]) == (before, False, (["a"], 1))
    stored = pickle.dumps(shared)
    del shared, twin
    loaded = pickle.loads(stored)
    assert (list(loaded)[2], str(loaded.place)) == ((["a"], 2), "disk")
    with pytest.raises(memory.FormatError, match="format 2"):
        loaded.__setstate__({"version": 2})
