"""The same random program gives the same results and errors on our memory as on torch's own."""

import contextlib
import copy
import gc
import os
import random

import pytest
import torch
from helpers import allocated, child
from programs import OurBlock, Program, TorchBlock, bytes_of

import memory

SCALE = 20 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 1

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def on_torch(edges, choice):
    return TorchBlock(edges)


def on_ours(edges, choice):
    place = ("cpu", "cpu", "pinned", "sim:0")[choice % 4]
    make = memory.alloc if choice // 4 % 2 else memory.Buffer
    return OurBlock(edges, make(place, edges[-1]))


def compare(seed, slow_steps, **switches):
    expected = Program(seed, on_torch).run(60, slow_steps)
    with memory.install(**switches) if any(switches.values()) else contextlib.nullcontext():
        found = Program(seed, on_ours).run(60, slow_steps)
    for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        where = f"seed {seed}, after {[step for step, _, _ in expected[: at + 1]]}"
        assert ours[:2] == theirs[:2], where
        assert ours[2] == theirs[2], where
    return {(step, str(result).startswith("Error")) for step, result, _ in found}


@pytest.mark.parametrize("strategy", ["pool", "direct", "torch"])
def test_programs_of_exports_views_operators_resizes_and_saves(strategy):
    memory.init(sim_devices=1, strategy={"cpu": strategy})
    first = 10**6 * len(strategy)
    seen = set()
    for seed in range(first, first + 40 * SCALE):
        installed = strategy == "pool" and seed % 2 == 0
        seen |= compare(seed, 0, torch=installed, numpy=installed)
    steps = ("view", "in_place", "resize", "backward")
    assert seen >= {(step, failed) for step in steps for failed in (False, True)}
    gc.collect()
    assert [allocated(place) for place in ("pinned", "sim:0")] == [0, 0]


@pytest.mark.parametrize("seed", range(8 * SCALE))
def test_programs_with_forks_and_loader_epochs(sim, seed):
    compare(seed, 6, torch=seed % 2 == 0, numpy=seed % 2 == 0, loaders=True)


def test_programs_with_no_shim(tmp_path):
    code = f"""
        import warnings, torch, memory
        from interface import test_differential
        warnings.simplefilter("ignore")
        memory.init(sim_devices=1)
        for seed in range({30 * SCALE}):
            test_differential.compare(seed, 0, torch=False, numpy=False)
    """
    child(code, env={"CXX": "none", "DEVICE_MEMORY_CACHE_DIR": str(tmp_path)}, timeout=900)


def outcome(operator, *operands):
    try:
        operator(*operands)
    except RuntimeError as error:
        return str(error)[:40]
    return None


def reach(spans, start, end):
    """The range that is joined to this one by a chain of overlaps."""
    for _ in spans:
        for low, high in spans:
            if low < end and start < high:
                start, end = min(start, low), max(end, high)
    return start, end


@pytest.mark.parametrize("seed", range(40 * SCALE))
def test_exports_that_come_and_go_are_aliases_just_while_they_overlap(cpu, seed):
    """On torch's memory they are views of one tensor, which is too strict about versions and saves
    too much. So those two are compared with the ranges that are alive."""
    choices, whole = random.Random(seed), torch.arange(48.0)
    block = memory.alloc(cpu, whole.nbytes)
    memory.copy(block, whole)
    live = {}  # ours, by its range
    for step in range(80):
        start = choices.randrange(47)
        end = min(start + choices.choice([1, 2, 4, 8, 20]), 48)
        live.setdefault((start, end), block.tensor(torch.float32, end - start, 4 * start))
        while len(live) > choices.randint(2, 7):
            del live[choices.choice(list(live))]
        (a, b), (c, d) = choices.choices(list(live), k=2)
        count = min(b - a, d - c)

        weight = torch.ones(d - c, requires_grad=True)
        loss, kept = (weight * live[c, d]).sum(), whole[c:d].clone()
        operator = choices.choice([torch.Tensor.copy_, torch.Tensor.sub_])
        refused = outcome(operator, live[a, b][:count], live[c, d][:count])
        assert refused == outcome(operator, whole[a : a + count], whole[c : c + count]), step
        assert all(torch.equal(x, whole[low:high]) for (low, high), x in live.items()), step

        low, high = reach(live, c, d)
        spoiled = outcome(loss.backward)
        if spoiled:
            assert low <= a < high and not refused, step
        else:
            assert torch.equal(weight.grad, kept), step
        del loss
        saved = copy.deepcopy(live[c, d]).untyped_storage()
        assert torch.equal(bytes_of(saved).view(torch.float32), whole[low:high]), step
