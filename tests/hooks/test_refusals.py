"""A refusal by any route is its caller's usual error, pickles, and crosses from a worker."""

import concurrent.futures
import multiprocessing
import pickle
import sys

import numpy as np
import pytest
import torch
from helpers import MiB, together
from torch.utils.data import DataLoader

import memory

ROUTES = {
    "alloc": (lambda: memory.alloc("cpu", 16 * MiB), memory.OutOfMemoryError),
    "tensor": (lambda: torch.ones(16 * MiB), torch.OutOfMemoryError),
    "storage": (lambda: torch.UntypedStorage(16 * MiB), torch.OutOfMemoryError),
    "array": (lambda: np.ones(16 * MiB), memory.OutOfMemoryError),
    "zeros": (lambda: np.zeros(16 * MiB), memory.OutOfMemoryError),
    "ufunc": (lambda: np.broadcast_to(1, 16 * MiB) + 1, MemoryError),
    "resize": (lambda: np.empty(1).resize(16 * MiB, refcheck=False), MemoryError),
}


def ask(route):
    ROUTES[route][0]()


def forking_loader(sample, collate):
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    return DataLoader([sample], batch_size=None, collate_fn=collate, **options)


@pytest.fixture(autouse=True)
def limited():
    memory.init(limit={"cpu": "8MiB"})
    memory.install()


@pytest.mark.parametrize("route", ROUTES)
def test_inside_an_except_block_and_through_pickle(route):
    try:
        try:
            raise KeyError
        except KeyError:
            ask(route)
    except ROUTES[route][1] as error:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), type(error.__context__)) == (type(error), KeyError)
    assert ("a limit of 8.00 MiB" in str(copy)) == (route != "resize")  # NumPy's stays plain
    assert memory.last_oom().limit == 8 * MiB


@pytest.mark.parametrize("route", ROUTES)
def test_from_a_pools_worker(route):
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        assert isinstance(pool.submit(ask, route).exception(60), ROUTES[route][1])


@pytest.mark.parametrize("loaders", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_from_a_loaders_worker(route, loaders):
    memory.install(loaders=loaders)
    batches = iter(forking_loader(route, ask))
    with pytest.raises(
        ROUTES[route][1], match=None if route == "resize" else "cpu out of memory"
    ) as caught:
        next(batches)
    ours = route not in ("tensor", "storage", "resize")
    assert getattr(caught.value, "cause", None) == ("limit" if ours else None)
    assert not list(batches)


def test_a_workers_other_errors_stay_as_they_are():
    batches = iter(forking_loader(0, lambda n: 1 // n))
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        next(batches)
    assert not list(batches)


def test_an_arrays_error_is_numpys_and_ours_on_any_thread():
    memory.uninstall()
    with pytest.raises(MemoryError) as plain:
        np.empty(2**60, np.uint8)
    members = dict(vars(plain.type))
    memory.install()
    (error,) = together(lambda: ask("array"), expected=MemoryError)
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, plain.type) and isinstance(each, memory.OutOfMemoryError)
        assert (each.shape, each.cause) == ((16 * MiB,), "limit")
        assert "NumPy: Unable to allocate 128. MiB" in str(each)
    assert vars(plain.type) == members and not isinstance(plain.value, memory.Error)


def test_no_profile_function_is_left_or_replaced():
    calls = []
    sys.setprofile(profile := lambda *_: calls.append(1))
    try:
        with pytest.raises(MemoryError):
            ask("array")
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
    assert memory.last_oom().requested == 128 * MiB
    for _ in range(2):  # the second would not be explained if the first had left its watch on
        with pytest.raises(memory.OutOfMemoryError):
            ask("array")


@pytest.mark.parametrize("route", ["tensor", "array"])
def test_it_says_that_a_collection_may_help(route):
    cycle = [torch.ones(10)]
    cycle.append(cycle)
    with pytest.raises(ROUTES[route][1], match=r"reference cycles, gc.collect\(\) may help"):
        ask(route)
